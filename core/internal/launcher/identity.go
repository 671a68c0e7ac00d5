package launcher

import (
	"cmp"
	"strconv"
	"strings"
)

// longestValue bounds each value of an identity, which a rank sends when it joins.
const longestValue = 100

// Identity returns the variables that tell this process's job from others, for a rank of a communicator. Each has one value
// on all ranks that one launch started. It returns none unless that launch numbered the whole communicator, because a program
// may rightly join ranks of several jobs.
func Identity(getenv func(string) string, rank, size int) map[string]string {
	place, err := Find(getenv)
	if err != nil || place.Rank != rank || place.Size != size {
		return nil
	}
	names := slurmIdentity(getenv, size)
	if getenv("TORCHELASTIC_RUN_ID") != "" { // it lasts through restarts, but is "none" unless the user chose one
		names = append(names, "TORCHELASTIC_RUN_ID", "MASTER_PORT")
	}
	if getenv("OMPI_COMM_WORLD_SIZE") == strconv.Itoa(size) {
		names = append(names, "PMIX_NAMESPACE")
	}
	identity := map[string]string{}
	for _, name := range names {
		if value := getenv(name); value != "" {
			identity[name] = strings.ToValidUTF8(value[:min(len(value), longestValue)], "?")
		}
	}
	return identity
}

// slurmIdentity names the Slurm variables that identify the job. It names none if Slurm's job is too small to hold all ranks.
func slurmIdentity(getenv func(string) string, size int) []string {
	if getenv("SLURM_HET_SIZE") != "" { // each component has a job id of its own
		return []string{"SLURM_JOB_ID_HET_GROUP_0"}
	}
	has, needs := cmp.Or(getenv("SLURM_STEP_NUM_TASKS"), getenv("SLURM_NTASKS"), getenv("SLURM_JOB_NUM_NODES")), size
	if getenv("TORCHELASTIC_RUN_ID") != "" { // Slurm starts one torchrun on each node
		has = getenv("SLURM_JOB_NUM_NODES")
		needs, _ = strconv.Atoi(getenv("GROUP_WORLD_SIZE"))
	}
	count, err := strconv.Atoi(has)
	switch {
	case err == nil && count < needs:
		return nil
	case getenv("SLURM_STEP_NUM_TASKS") == strconv.Itoa(size) && getenv("TORCHELASTIC_RUN_ID") == "":
		return []string{"SLURM_JOB_ID", "SLURM_STEP_ID"}
	default:
		return []string{"SLURM_JOB_ID"}
	}
}
