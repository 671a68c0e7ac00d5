package fabric

import (
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"
	"unsafe"

	"github.com/pkg/errors"
	"golang.org/x/sys/unix"

	"goccl/internal/handshake"
	"goccl/transport"
	"goccl/transport/linktest"
)

// missing skips a test that needs libfabric, except in CI, which installs it.
func missing(t testing.TB, why any) {
	if os.Getenv("CI") != "" {
		t.Fatal(why)
	}
	t.Skip(why)
}

func onLoopback(t testing.TB) Options {
	o := Options{Requested: true, NoRDMA: true}
	if err := o.Sockets.Interfaces.Parse("=lo"); err != nil {
		t.Fatal(err)
	}
	return o
}

// testAdapters are the RDMA adapters that endpoints take in turn. If there are none, endpoints are on loopback.
var (
	testAdapters = strings.Fields(os.Getenv("GOCCL_TEST_ADAPTERS"))
	opened       int
)

func open(t *testing.T, doorbell transport.Doorbell) transport.Network {
	o := onLoopback(t)
	if len(testAdapters) > 0 {
		o = Options{Requested: true, Adapters: "=" + testAdapters[opened%len(testAdapters)]}
		opened++
	}
	n := New(doorbell, o)
	err := n.Start(2)
	if errors.Is(err, ErrAbsent) && len(testAdapters) == 0 {
		missing(t, err)
	} else if os.Geteuid() != 0 && (errors.Is(err, unix.ENOMEM) || errors.Is(err, unix.EPERM)) {
		t.Skip("the usual limit on locked memory has room for only one endpoint: ", err)
	} else if err != nil {
		t.Fatal(err)
	}
	return n
}

// libfabric reads FI_PROVIDER once, so each provider has a process of its own.
func TestConformance(t *testing.T) {
	if provider := os.Getenv("GOCCL_TEST_PROVIDER"); provider != "" {
		if got := linktest.NewEndpoint(t, open).Network.(*Network).offer.provider; !strings.HasPrefix(got, provider) {
			t.Fatalf("the provider is %s", got)
		}
		linktest.RunNetwork(t, open)
		return
	}
	linktest.NewEndpoint(t, open)
	for _, provider := range []string{"tcp", "sockets"} {
		t.Run(provider, func(t *testing.T) {
			child := exec.Command(os.Args[0], "-test.run=^TestConformance$")
			child.Env = append(os.Environ(), "FI_PROVIDER="+provider, "GOCCL_TEST_PROVIDER="+provider)
			if output, err := child.CombinedOutput(); err != nil {
				t.Errorf("%v\n%s", err, output)
			}
		})
	}
}

func TestDeclarationsMatchTheHeaders(t *testing.T) {
	output, err := exec.Command("cc", "-fsyntax-only", "testdata/abi.c").CombinedOutput()
	if strings.Contains(string(output), "rdma/fi_cm.h: No such file") {
		missing(t, "libfabric's headers are not installed")
	} else if err != nil {
		t.Errorf("%v\n%s", err, output)
	}
}

func TestChoiceOfAdapter(t *testing.T) {
	offers := []offer{
		{"shm", "shm"}, {"tcp;ofi_rxm", "lo"}, {"verbs;ofi_rxm", "mlx5_0"}, {"verbs;ofi_rxm", "mlx5_10"},
		{"verbs;ofi_rxm", "mlx5_1"}, {"efa", "rdmap16s27-rdm"},
	}
	for _, c := range []struct {
		Options
		want int
	}{
		{Options{}, 2}, {Options{Adapters: "mlx5_1"}, 3}, {Options{Adapters: "=mlx5_1:1,mlx5_7:2"}, 4},
		{Options{Adapters: "^mlx5"}, 5}, {Options{Adapters: "=rdmap16s27"}, 5}, {Options{Adapters: "hfi"}, -1},
		{Options{Nearby: "mlx5_1,mlx5_0"}, 4}, {Options{Nearby: "mlx5_7,rdmap16s27"}, 5}, {Options{Nearby: "mlx5_7"}, 2},
		{Options{Nearby: "mlx5_1,mlx5_10,mlx5_0", Adapters: "^=mlx5_1"}, 3},
		{Options{NoRDMA: true}, -1}, {onLoopback(t), 1},
	} {
		if got, err := c.choose(offers); got != c.want || err != nil {
			t.Errorf("%+v: got %d, %v; want %d", c.Options, got, err, c.want)
		}
	}
}

func TestOtherProvidersMustBeAskedFor(t *testing.T) {
	for provider, unasked := range map[string]bool{
		"verbs;ofi_rxm": true, "efa": true, "verbs;ofi_rxd": false, "verbs": false, "cxi": false, "opx": false, "psm3": false,
		"psm2": false, "tcp;ofi_rxm": false, "sockets": false, "udp;ofi_rxd": false,
	} {
		for _, o := range []Options{{}, {Requested: true}} {
			if got, err := o.choose([]offer{{provider, "device0"}}); (got == 0) != (unasked || o.Requested) || err != nil {
				t.Errorf("%s, asked for %t: got %d, %v", provider, o.Requested, got, err)
			}
		}
	}
}

func TestEveryBufferIsFoundFromItsContext(t *testing.T) {
	var s slab
	s.add(make([]byte, regionSize))
	s.add(make([]byte, regionSize))
	for id := -1; id >= -2*regionBuffers; id-- {
		slot := s.slot(id)
		if got, ok := s.owner(unsafe.Add(slot.Addr, -contextSize-prefixSize)); got != slot || !ok {
			t.Fatalf("buffer %d is taken for %d", id, got.ID)
		}
	}
}

// Nothing that a stranger sends is data, or earns a token.
func FuzzArrival(f *testing.F) {
	peer := endpointID{2}
	secret := handshake.Secret{1}
	hello := helloPayload{from: peer, secret: secret.Name(), proof: prove(handshake.Secret{9}, frameHello, peer, endpointID{}, token{})}
	for _, p := range []prefix{{kind: frameHello}, {kind: frameHelloReply}, {kind: frameData}, {kind: frameAck}, {kind: frameFIN}} {
		p.length = uint32(helloSize)
		f.Add(slices.Concat(unsafe.Slice((*byte)(unsafe.Pointer(&p)), prefixSize),
			unsafe.Slice((*byte)(unsafe.Pointer(&hello)), helloSize)))
	}
	f.Fuzz(func(t *testing.T, message []byte) {
		n := new(Network)
		n.Admit(secret)
		l := &link{network: n, peer: peer, secrets: []handshake.Name{secret.Name()}}
		n.links = map[endpointID]*link{peer: l}
		slot := transport.NewHeapSlot(transport.SlotSize)
		defer transport.FreeHeapSlot(slot)
		length := copy(unsafe.Slice((*byte)(unsafe.Pointer(prefixOf(slot))), largeSize), message)
		if _, data := n.handleArrival(slot, length, nil); data || l.issued != (token{}) || l.held != (token{}) || l.closing.begun {
			t.Error("it was believed")
		}
	})
}
