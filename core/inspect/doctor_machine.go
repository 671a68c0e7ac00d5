package inspect

import (
	"context"
	"crypto/rand"
	"os"
	"os/exec"
	"strings"
	"time"

	"github.com/pkg/errors"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"goccl/core"
	"goccl/core/internal/config"
	"goccl/core/internal/topo"
	"goccl/internal/clock"
	"goccl/internal/handshake"
	"goccl/transport/fabric"
	"goccl/transport/shm"
)

// examineMachine checks this machine. It also returns the value of each setting, or nil if the settings cannot be read.
func examineMachine(ctx context.Context, python string) (f findings, texts map[string]string) {
	f.note("goccl", "version %s", core.Version)
	settings, err := config.Load()
	for err != nil { // go on without the bad value, so that the other ranks do not wait in vain
		f.problem("settings", "Correct it or unset it.", "%s", reason(err))
		if !unsetRefused(err) {
			break
		}
		settings, err = config.Load()
	}
	for _, n := range settings.Notes {
		if n.Warning {
			f.problem("settings", "Correct it or remove it.", "%s", n.Text)
		}
	}
	if _, err := topo.Discover(settings.TopologyFile, nil); err != nil {
		f.problem("topology", "Correct the file, or unset NCCL_TOPO_FILE.", "%s", reason(err))
	}
	f.examineGPUs(ctx, &settings)
	f.checkInterfaces(&settings)
	if endpoint, err := shm.Open(func() {}); err != nil {
		f.problem("shared memory", sandboxRemedy, "%v", err)
	} else {
		f.checkSharedMemory(ctx, endpoint)
		f.checkFabric(endpoint, &settings)
		endpoint.Close()
	}
	f.checkTorch(ctx, python)
	return f, settings.Texts
}

// unsetRefused removes from the environment the setting whose value config.Load refused, and reports whether it was there.
func unsetRefused(err error) bool {
	var refused *config.ValueError
	if !errors.As(err, &refused) {
		return false
	}
	if _, set := os.LookupEnv(refused.Name); !set {
		return false
	}
	return os.Unsetenv(refused.Name) == nil
}

func (f *findings) checkInterfaces(settings *config.Settings) {
	offers := settings.Sockets.Offers()
	for _, offer := range offers {
		f.note("interfaces", "%s %v%s", offer.Name, offer.IPs, atSpeed(offer.Speed))
	}
	if err := settings.Sockets.Check(); err != nil {
		f.problem("interfaces", "Unset NCCL_SOCKET_IFNAME and NCCL_SOCKET_FAMILY, or name an interface that `ip address` shows.",
			"no interface that is up matches %q", settings.Texts["NCCL_SOCKET_IFNAME"]+settings.Texts["NCCL_SOCKET_FAMILY"])
	} else if offers == nil {
		f.note("interfaces", "only loopback, so jobs must stay on this host")
	}
	if l, _, err := settings.Sockets.Listen(); err != nil {
		f.problem("interfaces", "Widen GOCCL_PORT_RANGE: a process needs two ports.", "cannot listen: %v", err)
	} else {
		_ = l.Close()
	}
	const enough = 1024
	if limit := new(unix.Rlimit); unix.Getrlimit(unix.RLIMIT_NOFILE, limit) == nil && limit.Max < enough {
		f.problem("limits", "Raise `ulimit -Hn`.", "a process may open only %d files", limit.Max)
	}
}

const sandboxRemedy = "Let the sandbox allow memfd_create and Unix sockets, and raise `ulimit -n` if it is low."

// checkSharedMemory links two endpoints, as two ranks would.
func (f *findings) checkSharedMemory(ctx context.Context, a *shm.Endpoint) {
	if err := a.CannotShare(); err != nil {
		f.problem("shared memory", "Raise `ulimit -f`.", "ranks of this host would fall back to TCP: %v", err)
		return
	}
	if err := linkToNewEndpoint(ctx, a); err != nil {
		f.problem("shared memory", sandboxRemedy, "%v", err)
		return
	}
	f.note("shared memory", "works")
}

func linkToNewEndpoint(ctx context.Context, a *shm.Endpoint) error {
	ctx, cancel := clock.WithTimeout(ctx, handshake.Timeout)
	defer cancel()
	b, err := shm.Open(func() {})
	if err != nil {
		return err
	}
	defer b.Close()
	secret := handshake.Secret([]byte(rand.Text() + rand.Text()))
	defer a.Admit(secret, 0)()
	defer b.Admit(secret, 0)()
	var ends errgroup.Group
	for _, pair := range [][2]*shm.Endpoint{{a, b}, {b, a}} {
		ends.Go(func() error {
			_, err := pair[0].Connect(ctx, pair[1].Address(), secret)
			return err
		})
	}
	return ends.Wait()
}

func (f *findings) checkFabric(endpoint *shm.Endpoint, settings *config.Settings) {
	if settings.Net == config.SocketNet || settings.TLS == handshake.EncryptAll {
		f.note("libfabric", "not used, because of NCCL_NET or GOCCL_TLS")
		return
	}
	demanded := settings.Net == config.FabricNet
	network := fabric.New(endpoint.Doorbell(), fabric.Options{Adapters: settings.Adapters, Sockets: settings.Sockets,
		Requested: demanded, NoRDMA: settings.NoRDMA, Timeout: time.Second})
	defer network.Close()
	err := network.Start(1)
	adapters := topo.Probe("/sys", nil).Devices(topo.NIC)
	switch {
	case err == nil && network.MayUseTCP() && settings.TLS != handshake.EncryptNone:
		f.problem("libfabric", "Unset NCCL_NET, or set GOCCL_TLS=0 to send tensors unencrypted.",
			"jobs between hosts would fall back to TCP: %v is not known to be RDMA, and cannot be encrypted", network)
	case err == nil:
		f.note("libfabric", "%v%s", network, atSpeed(network.Speed()))
	case !errors.Is(err, fabric.ErrAbsent):
		f.problem("libfabric", "Raise `ulimit -l` to unlimited if that is the cause, or set NCCL_NET=Socket.", "%v", err)
	case demanded || !settings.NoRDMA && len(adapters) > 0 && adapters[0].RDMA():
		f.problem("libfabric", "Install libfabric with the provider for your adapters, and check NCCL_IB_HCA; or set NCCL_NET=Socket.",
			"jobs would fall back to TCP: %v", err)
	default:
		f.note("libfabric", "no RDMA here, so hosts talk over TCP")
	}
}

// torchProbe prints the step that it is at, and exits with the cause if that fails.
const torchProbe = `
import importlib.util, sys
if not importlib.util.find_spec("torch"):
    print("none")
    sys.exit()
try:
    print("torch", flush=True)
    import torch, torch.distributed as dist
    print("package", flush=True)
    import goccl
    print("backend", flush=True)
    dist.init_process_group("goccl", store=dist.HashStore(), rank=0, world_size=1)
    dist.all_reduce(torch.ones(1))
    dist.destroy_process_group()
    print("torch", torch.__version__, "runs the backend of goccl", goccl.__version__)
except Exception as error:
    print(str(error)[:2000], file=sys.stderr)
    sys.exit(1)
`

// torchRemedies is by the step at which torchProbe failed.
var torchRemedies = map[string]string{
	"torch":   "Install torch again.",
	"package": "Install goccl with that interpreter's pip.",
	"backend": "It needs torch 2.11 or later, g++, Python's headers, and a writable GOCCL_CACHE_DIR.",
}

func (f *findings) checkTorch(ctx context.Context, python string) {
	command := exec.CommandContext(ctx, python, "-W", "ignore", "-c", torchProbe)
	var stderr strings.Builder
	command.Stderr = &stderr
	output, err := command.Output()
	lines := strings.Split(strings.TrimSpace(string(output)), "\n")
	step := lines[len(lines)-1]
	switch remedy := torchRemedies[step]; {
	case errors.Is(err, exec.ErrNotFound) && python == "python3", step == "none":
		f.note("torch", "%s has none", python)
	case err == nil:
		f.note("torch", "%s", step)
	case remedy == "":
		f.problem("torch", "Name a working interpreter with --python.", "%s: %v", python, err)
	default:
		f.problem("torch", remedy, "%s: %s", python, strings.TrimSpace(stderr.String()))
	}
}
