package launcher

import (
	"cmp"
	"fmt"
	"net"
	"os"
	"regexp"
	"strconv"
	"strings"
	"syscall"

	"github.com/pkg/errors"
)

// Place is a process's place in a job.
type Place struct {
	Rank, Size int
	Job        string // set if all ranks are on this host: it tells their job from the others there
	Address    string // set otherwise, if the launcher says enough: a host:port at which rank 0 can listen
}

// launchers has each launcher's variables: a process's rank, the number of ranks, the number on this host, and a name for the
// job. Slurm names a job with two numbers instead. It comes last, since torchrun or mpirun may run inside a Slurm job.
var launchers = []struct{ rank, size, onHost, job string }{
	{"RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_PORT"},
	{"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "PMIX_NAMESPACE"},
	{"PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS", "PMI_PORT"},
	{"SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_TASKS_PER_NODE", ""},
}

// firstNode matches the start of a list such as "gpu[07-09,12],login".
var firstNode = regexp.MustCompile(`^([^\[,]*)(?:\[(\d+)[^\]]*\]([^\[,]*))?`)

// Find reads this process's place from its environment. With no launcher, the process is the only rank of its job.
func Find(getenv func(string) string) (Place, error) {
	number := func(name string) (int, bool) {
		value, err := strconv.Atoi(strings.Trim(getenv(name), " \t\r\n\"'"))
		return value, err == nil
	}
	for _, names := range launchers {
		rank, hasRank := number(names.rank)
		size, hasSize := number(names.size)
		switch {
		case getenv(names.rank) == "" || getenv(names.size) == "":
			continue
		case !hasRank || !hasSize || rank < 0 || rank >= size:
			return Place{}, errors.Errorf("%s=%q and %s=%q are not a rank and a number of ranks",
				names.rank, getenv(names.rank), names.size, getenv(names.size))
		case size == 1 && getenv(names.onHost) == "": // a container's defaults must not hide the real launcher
			continue
		}
		p := Place{Rank: rank, Size: size}
		slurmJob, _ := number("SLURM_JOB_ID")
		slurmStep, inStep := number("SLURM_STEP_ID")
		node := firstNode.FindStringSubmatch(getenv("SLURM_STEP_NODELIST"))
		port, hasPort := number("MASTER_PORT")
		onHost, _ := number(names.onHost)
		slurmTasks, _ := number("SLURM_STEP_NUM_TASKS")
		slurmTasksOnHost, _ := number("SLURM_STEP_TASKS_PER_NODE") // a plain number only if the step has one node
		switch {
		case onHost == size:
			// MPICH's launcher names no job, but one proxy serves all ranks on a host.
			proxy := os.Getppid()
			if fd, ok := number("PMI_FD"); ok {
				if maker, err := syscall.GetsockoptUcred(fd, syscall.SOL_SOCKET, syscall.SO_PEERCRED); err == nil {
					proxy = int(maker.Pid)
				}
			}
			job := fmt.Sprint(slurmJob, ".", slurmStep)
			if names.job != "" {
				job = getenv(names.job)
			}
			p.Job = cmp.Or(job, fmt.Sprint("process ", proxy))
		case onHost == 0 && slurmTasks == size && slurmTasksOnHost == size:
			// srun --mpi=pmi2, and scripts that copy Slurm's variables to RANK and WORLD_SIZE, do not count a host's ranks.
			p.Job = fmt.Sprint(slurmJob, ".", slurmStep, " ", getenv("MASTER_PORT"))
		case hasPort && getenv("MASTER_ADDR") != "": // torchrun's store has that port itself
			p.Address = net.JoinHostPort(getenv("MASTER_ADDR"), strconv.Itoa(port+1))
		case inStep && node[0] != "" && getenv("SLURM_PROCID") == getenv(names.rank):
			p.Address = net.JoinHostPort(node[1]+node[2]+node[3], strconv.Itoa(20000+(31*slurmJob+slurmStep)%10000))
		}
		return p, nil
	}
	return Place{Size: 1}, nil
}
