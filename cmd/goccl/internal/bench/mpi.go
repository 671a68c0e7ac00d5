package bench

import (
	"context"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"github.com/pkg/errors"
)

// findMPIs looks where `make peers` installs them, then on PATH, and keeps the first of each kind.
func findMPIs(ctx context.Context) map[string]implementation {
	var places []string
	if home, err := os.UserHomeDir(); err == nil {
		places = []string{filepath.Join(home, ".cache/goccl/mpich"), filepath.Join(home, ".cache/goccl/openmpi")}
	}
	found := map[string]implementation{}
	for _, place := range append(places, "mpirun", "mpirun.mpich", "mpirun.openmpi") {
		if mpi, err := mpiAt(ctx, place); err == nil && found[mpi.name].name == "" {
			found[mpi.name] = mpi
		}
	}
	return found
}

// mpiAt takes an installation's prefix, or its mpirun.
func mpiAt(ctx context.Context, place string) (implementation, error) {
	if info, err := os.Stat(place); err == nil && info.IsDir() {
		place = filepath.Join(place, "bin", "mpirun")
	}
	mpirun, err := exec.LookPath(place)
	if err != nil {
		return implementation{}, errors.WithStack(err)
	}
	ctx, cancel := context.WithTimeout(ctx, 30*time.Second)
	defer cancel()
	version, err := exec.CommandContext(ctx, mpirun, "--version").Output()
	switch text := string(version); {
	case err != nil:
		return implementation{}, errors.Wrapf(err, "%s --version", mpirun)
	case strings.Contains(text, "HYDRA"):
		return implementation{name: mpich, abi: mpich, mpirun: mpirun,
			library: libraryBeside(mpirun, "libmpich.so.12", "libmpi.so.12")}, nil
	case strings.Contains(text, "Open MPI"), strings.Contains(text, "OpenRTE"):
		return implementation{name: openMPI, abi: openMPI, mpirun: mpirun,
			library: libraryBeside(mpirun, "libmpi.so.40")}, nil
	}
	return implementation{}, errors.Errorf("%s is neither MPICH's nor Open MPI's", mpirun)
}

// libraryBeside looks under mpirun's prefix. Failing that, it leaves the last name to the dynamic loader.
func libraryBeside(mpirun string, names ...string) string {
	if resolved, err := filepath.EvalSymlinks(mpirun); err == nil {
		mpirun = resolved
	}
	multiarch, _ := filepath.Glob("/usr/lib/*-linux-gnu")
	directories := []string{"lib", "lib64"}
	for _, directory := range multiarch {
		directories = append(directories, strings.TrimPrefix(directory, "/usr/"))
	}
	for _, directory := range directories {
		for _, name := range names {
			if path := filepath.Join(filepath.Dir(mpirun), "..", directory, name); exists(path) {
				return path
			}
		}
	}
	return names[len(names)-1]
}

// mpiLaunch keeps MPI on shared memory, or on TCP. It leaves binding to the coordinator, which binds every implementation alike.
func mpiLaunch(c implementation, program string, ranks int, scratch string, overTCP bool) launchSpec {
	l := launchSpec{argv: []string{c.mpirun, "-n", strconv.Itoa(ranks), "--bind-to", "none"}, startsAllRanks: true}
	if c.abi == mpich {
		l.argv = append(l.argv, "-launcher", "fork", "-hosts", "127.0.0.1", "-localhost", "127.0.0.1", program)
		l.env = []string{"UCX_TLS=self,sm", "FI_PROVIDER=shm,tcp,sockets", "FI_TCP_IFACE=lo", "FI_SOCKETS_IFACE=lo"}
		if oversubscribed(ranks) {
			// The first serves its ch3 device. The others serve ch4, which otherwise spins for its whole time slice.
			l.env = append(l.env, "MPIR_CVAR_POLLS_BEFORE_YIELD=1", "MPIR_CVAR_CH4_PROGRESS_THROTTLE=1",
				"MPIR_CVAR_CH4_PROGRESS_THROTTLE_NO_PROGRESS_COUNT=1")
		}
		return l
	}
	l.argv = append(l.argv, "--oversubscribe", "--allow-run-as-root", program)
	l.env = []string{
		"OMPI_MCA_pml=ob1", "OMPI_MCA_btl=self,vader",
		"OMPI_MCA_mpi_yield_when_idle=" + strconv.FormatBool(oversubscribed(ranks)),
		"OMPI_MCA_orte_tmpdir_base=" + scratch, "PRTE_MCA_prte_tmpdir_base=" + scratch,
	}
	if overTCP {
		l.env = append(l.env, "OMPI_MCA_btl=self,tcp", "OMPI_MCA_btl_tcp_if_include=lo")
	}
	return l
}
