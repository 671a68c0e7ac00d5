package launcher

import (
	"strings"
	"testing"
)

func TestLaunchers(t *testing.T) {
	const slurm = "SLURM_PROCID=3 SLURM_STEP_NUM_TASKS=8 SLURM_JOB_ID=100 SLURM_STEP_ID=2 SLURM_STEP_TASKS_PER_NODE="
	for text, want := range map[string]Place{
		"RANK=1":                {Size: 1},
		"RANK=1 WORLD_SIZE=two": {},
		"RANK=0 WORLD_SIZE=1 PMI_RANK=1 PMI_SIZE='2'":                                                    {1, 2, "", ""},
		"RANK=1 WORLD_SIZE=2 LOCAL_WORLD_SIZE=2 MASTER_PORT=7 " + slurm + "8":                            {1, 2, "7", ""},
		"RANK=1 WORLD_SIZE=4 LOCAL_WORLD_SIZE=2 MASTER_PORT=7 MASTER_ADDR=fd::1":                         {1, 4, "", "[fd::1]:8"},
		"OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_LOCAL_SIZE=2 PMIX_NAMESPACE=prte": {0, 2, "prte", ""},
		"PMI_RANK=5 PMI_SIZE=6 MPI_LOCALNRANKS=3":                                                        {5, 6, "", ""},
		// srun --mpi=pmi2, on one node and on two; and a script that copies Slurm's variables.
		"PMI_RANK=3 PMI_SIZE=8 PMI_FD=11 SLURM_STEP_NODELIST=a " + slurm + "8":       {3, 8, "100.2 ", ""},
		"PMI_RANK=3 PMI_SIZE=8 PMI_FD=11 SLURM_STEP_NODELIST=a,b " + slurm + "4(x2)": {3, 8, "", "a:23102"},
		"RANK=3 WORLD_SIZE=8 MASTER_ADDR=a MASTER_PORT=7 " + slurm + "8":             {3, 8, "100.2 7", ""},
		"RANK=3 WORLD_SIZE=16 MASTER_ADDR=a MASTER_PORT=7 " + slurm + "8":            {3, 16, "", "a:8"},
		slurm + "8": {3, 8, "100.2", ""},
		slurm + "4(x2) SLURM_STEP_NODELIST=gpu[07-09,12]-ib,login": {3, 8, "", "gpu07-ib:23102"},
		slurm + "4(x2) SLURM_STEP_NODELIST=a,b":                    {3, 8, "", "a:23102"},
	} {
		env := map[string]string{}
		for entry := range strings.FieldsSeq(text) {
			name, value, _ := strings.Cut(entry, "=")
			env[name] = value
		}
		if got, err := Find(func(name string) string { return env[name] }); got != want || (err != nil) != (want.Size == 0) {
			t.Errorf("%s: got %+v", text, got)
		}
	}
}
