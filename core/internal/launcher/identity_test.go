package launcher

import (
	"maps"
	"slices"
	"strings"
	"testing"
)

func TestAJobIsIdentifiedOnlyByWhatAllItsRanksShare(t *testing.T) {
	const (
		byHand   = "RANK=1 WORLD_SIZE=4 SLURM_JOB_ID=7 "
		srun     = "SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=4 SLURM_JOB_ID=7 SLURM_STEP_ID=0 "
		torchrun = byHand + "TORCHELASTIC_RUN_ID=none MASTER_PORT=5 GROUP_WORLD_SIZE=2 SLURM_STEP_NUM_TASKS=1 SLURM_STEP_ID=3 "
	)
	for text, want := range map[string]string{
		"SLURM_JOB_ID=7":                     "",
		"RANK=0 WORLD_SIZE=4 SLURM_JOB_ID=7": "",
		"RANK=1 WORLD_SIZE=2 SLURM_JOB_ID=7": "",
		byHand:                               "SLURM_JOB_ID",
		byHand + "SLURM_NTASKS=2":            "",
		byHand + "SLURM_JOB_NUM_NODES=1":     "",
		srun:                                 "SLURM_JOB_ID SLURM_STEP_ID",
		srun + "SLURM_HET_SIZE=2 SLURM_JOB_ID_HET_GROUP_0=6":             "SLURM_JOB_ID_HET_GROUP_0",
		torchrun + "SLURM_JOB_NUM_NODES=2":                               "MASTER_PORT SLURM_JOB_ID TORCHELASTIC_RUN_ID",
		torchrun + "SLURM_JOB_NUM_NODES=1":                               "MASTER_PORT TORCHELASTIC_RUN_ID",
		"OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=4 PMIX_NAMESPACE=a": "PMIX_NAMESPACE",
	} {
		env := map[string]string{}
		for entry := range strings.FieldsSeq(text) {
			name, value, _ := strings.Cut(entry, "=")
			env[name] = value
		}
		identity := Identity(func(name string) string { return env[name] }, 1, 4)
		if got := strings.Join(slices.Sorted(maps.Keys(identity)), " "); got != want {
			t.Errorf("%s: got %q, want %q", text, got, want)
		}
	}
}
