package bench

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"

	"github.com/pkg/errors"
)

// The interfaces through which an implementation is called. Those of the MPIs also serve as their names.
const (
	ncclABI  = "nccl"
	torchABI = "torch"
	mpich    = "mpich"
	openMPI  = "openmpi"
)

// An implementation is goccl, or a library that goccl is compared with. The flags and the report call those peers.
type implementation struct {
	name     string // unique in a run
	abi      string
	library  string // a path, or torch's name for the backend
	mpirun   string
	settings [][2]string // environment variables to set while its ranks join
	shared   bool        // its buffers are in goccl's shared memory
}

func (c implementation) isMPI() bool  { return c.mpirun != "" }
func (c implementation) isGloo() bool { return c.abi == torchABI && c.library == "gloo" }

// adapt returns the problem in a form that the implementation can run, or false if there is none. A type that it lacks
// is replaced by float32, with the same number of bytes.
func (c implementation) adapt(p problem, cuda bool) (problem, bool) {
	e := p.element
	lacks := c.isMPI() && e.isFloat() && e.width < 4 ||
		c.isGloo() && (e.isFloat() && e.width == 1 || e.name == "uint32" || e.name == "uint64")
	if lacks {
		if p.blockBytes()%float32Element.width != 0 {
			return p, false
		}
		p.element, p.count = float32Element, p.blockBytes()/float32Element.width
	}
	p.resultFirst = c.isMPI()
	if c.abi != torchABI || c.library != "goccl" {
		p.bits = 0
	}
	switch {
	case c.isMPI():
		return p, p.count <= math.MaxInt32
	case c.isGloo() && p.op.name == "send_recv":
		return p, !cuda && p.ranks > 1
	}
	return p, true
}

// chooseImplementations lists goccl, then its peers.
func chooseImplementations(ctx context.Context, o Options, cuda bool) ([]implementation, error) {
	subject := implementation{name: "goccl", abi: torchABI, library: "goccl"}
	if o.API == "c" {
		library, err := o.installed("libnccl.so.2")
		if err != nil {
			return nil, err
		}
		subject = implementation{name: "goccl", abi: ncclABI, library: library}
	}
	peers, err := namedPeers(ctx, o, cuda)
	if err != nil {
		return nil, err
	}
	for _, place := range o.MPIs {
		mpi, err := mpiAt(ctx, place)
		if err != nil {
			return nil, errors.Wrap(err, "--mpi")
		}
		peers = append(peers, mpi)
	}
	for _, path := range o.Libraries {
		if exists(path) && !strings.Contains(path, "/") {
			path = "./" + path // dlopen would search for a bare name
		}
		name, _, _ := strings.Cut(filepath.Base(path), ".so")
		peers = append(peers, implementation{name: name, abi: ncclABI, library: path})
	}
	if o.SharedMemory {
		ordinary := subject
		ordinary.name, subject.shared = "ordinary memory", true
		peers = append(peers, ordinary)
	}
	for _, text := range o.Variants {
		variant := subject
		variant.name = strings.Join(strings.Fields(text), " ")
		for _, setting := range strings.Fields(text) {
			name, value, _ := strings.Cut(setting, "=")
			variant.settings = append(variant.settings, [2]string{name, value})
			if name == "" || value == "" {
				return nil, errors.Errorf("--also %q: want settings such as NCCL_ALGO=ring, with spaces between them", text)
			}
		}
		peers = append(peers, variant)
	}
	all := []implementation{subject}
	for _, peer := range peers {
		if peer.isMPI() && cuda {
			return nil, errors.Errorf("%s is timed only with --device cpu", peer.name)
		}
		if peer.isMPI() && o.Hosts > 1 && (peer.abi != openMPI || o.SimulatesNetwork()) {
			return nil, errors.Errorf("%s cannot be timed with these --hosts: only Open MPI can, and only on loopback", peer.name)
		}
		taken := func(c implementation) bool { return c.name == peer.name }
		for name, n := peer.name, 2; slices.ContainsFunc(all, taken); n++ {
			peer.name = fmt.Sprintf("%s#%d", name, n)
		}
		all = append(all, peer)
	}
	return all, nil
}

// namedPeers follows --peers. Its default is the peers that are called the way goccl is.
func namedPeers(ctx context.Context, o Options, cuda bool) ([]implementation, error) {
	names, optional := o.Peers, false
	switch {
	case len(names) > 0:
	case o.API == "torch" && cuda:
		names = []string{"gloo", "nccl"}
	case o.API == "torch" || o.SimulatesNetwork():
		names = []string{"gloo"}
	case !cuda && len(o.MPIs) == 0 && o.Hosts > 1:
		names, optional = []string{openMPI}, true
	case !cuda && len(o.MPIs) == 0:
		names, optional = []string{mpich, openMPI}, true
	}
	var peers []implementation
	var mpis map[string]implementation
	for _, name := range distinct(names, canonical) {
		switch name := canonical(name); name {
		case "none":
		case "gloo", "nccl":
			if name == "nccl" && !cuda {
				return nil, errors.New("--peers nccl needs --device cuda")
			}
			peers = append(peers, implementation{name: name, abi: torchABI, library: name})
		case mpich, openMPI:
			if mpis == nil {
				mpis = findMPIs(ctx)
			}
			if mpi, ok := mpis[name]; ok {
				peers = append(peers, mpi)
			} else if !optional {
				return nil, errors.Errorf("found no %s: run `make peers`, or name its mpirun with --mpi", name)
			}
		default:
			return nil, errors.Errorf("--peers %q: want mpich, openmpi, gloo, nccl or none", name)
		}
	}
	return peers, nil
}

// installed finds one of goccl's own files.
func (o Options) installed(name string) (string, error) {
	for _, directory := range []string{".", "../lib"} {
		if path := filepath.Join(o.Directory, directory, name); exists(path) {
			return path, nil
		}
	}
	return "", errors.Errorf("%s is in neither %s nor ../lib: run `make build`", name, o.Directory)
}

// DefaultPython is the interpreter for a command that lies in the given directory.
func DefaultPython(directory string) string {
	if venv := filepath.Join(directory, "../../.venv/bin/python"); exists(venv) {
		return cmp.Or(os.Getenv("GOCCL_PYTHON"), venv)
	}
	return cmp.Or(os.Getenv("GOCCL_PYTHON"), "python3")
}

func (o Options) interpreter() (string, error) {
	path, err := exec.LookPath(cmp.Or(o.Python, DefaultPython(o.Directory)))
	return path, errors.Wrap(err, "name an interpreter that has torch and goccl with --python")
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}
