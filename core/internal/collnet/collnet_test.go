package collnet

import (
	"bufio"
	"bytes"
	"net"
	"slices"
	"testing"

	"github.com/pkg/errors"

	"goccl/core/internal/config"
	"goccl/core/internal/plan"
	"goccl/core/internal/reduce"
	"goccl/internal/codec"
	"goccl/internal/handshake"
	"goccl/transport"
)

func TestSharesFollowTheSpeeds(t *testing.T) {
	cycle := sharesOf([]float64{100, 0, 50, 91, 25})
	for start := range len(cycle) - 22 {
		for server, want := range []int{8, 0, 4, 8, 2} {
			others := slices.DeleteFunc(slices.Clone(cycle[start:start+22]), func(s int) bool { return s == server })
			if got := 22 - len(others); got < want-1 || got > want+1 || want == 0 && got > 0 {
				t.Fatalf("server %d has %d of the 22 tiles from %d", server, got, start)
			}
		}
	}
}

// startServer returns how to dial it.
func startServer(t *testing.T) (dial func(hello) (*conn, error)) {
	socket, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	s, listener := NewServer(new(config.Settings), true), handshake.NewListener(socket)
	t.Cleanup(func() { _ = listener.Close() })
	go listener.Serve(func(c *handshake.Conn) { s.Serve(t.Context(), c) })
	return func(h hello) (*conn, error) {
		c, err := s.dial(t.Context(), socket.Addr().String(), h)
		if err == nil {
			t.Cleanup(c.close)
		}
		return c, err
	}
}

func TestAServerAdmitsJobsWhileItsMemoryLasts(t *testing.T) {
	dial := startServer(t)
	large := terms{Members: 64, Ranks: 64, Window: 128, TileBytes: transport.SlotSize}
	for _, c := range []struct {
		hello
		want error
	}{
		{hello{Session: sessionID{1}, terms: large}, nil},
		{hello{Session: sessionID{1}, Member: 1, terms: large}, nil},
		{hello{Session: sessionID{1}, Member: 1, terms: large}, invalid},
		{hello{Session: sessionID{1}, Member: 64, terms: large}, invalid},
		{hello{Session: sessionID{2}, terms: large}, full},
		{hello{Session: sessionID{3}, terms: terms{Members: 8, Ranks: 8, Window: 32, TileBytes: 1 << 16}}, nil},
	} {
		if _, err := dial(c.hello); !errors.Is(err, c.want) {
			t.Errorf("%+v: got %v, want %v", c.hello, err, c.want)
		}
	}
}

func TestAMemberThatExceedsItsWindowEndsItsSession(t *testing.T) {
	c, err := startServer(t)(hello{terms: terms{Members: 2, Ranks: 2, Window: 2, TileBytes: 4}})
	for index := uint64(0); err == nil && index < 3; index++ {
		err = c.writeFrame(pack(&frame{head{position: position{Index: index}, Type: reduce.Int32, Count: 1}, make([]byte, 4)}, new(codec.Policy)))
	}
	for h := (head{Kind: heartbeatFrame}); h.Kind != endFrame; h, err = c.readHead() {
		if err != nil || h.Kind != heartbeatFrame {
			t.Fatal(h, err)
		}
	}
}

// A frame that is accepted can be summed without reading past its payload.
func FuzzFrame(f *testing.F) {
	var valid bytes.Buffer
	c := &conn{out: bufio.NewWriter(&valid)}
	_ = c.writeFrame(pack(&frame{head{Type: reduce.BFloat16, Count: 500, Partial: true}, make([]byte, 2000)}, &codec.Policy{Mode: codec.On}))
	f.Add(valid.Bytes())
	f.Fuzz(func(t *testing.T, data []byte) {
		c := &conn{stream: bytes.NewReader(data)}
		h, err := c.readHead()
		if err != nil {
			return
		}
		if got, err := c.readPayload(h); err == nil && (len(got.payload) != h.bytes() || len(sum([]*frame{got, got}, 2)) != 2) {
			t.Errorf("%+v came with %d bytes", h, len(got.payload))
		}
	})
}

func TestALargeJobFitsAnIdleServer(t *testing.T) {
	for _, hosts := range []int{2, 64, 128, 1024} {
		cluster := plan.Cluster{Hosts: make([]int32, hosts)}
		for rank := range cluster.Hosts {
			cluster.Hosts[rank] = int32(rank)
		}
		for _, lanes := range []int{plan.Lanes, plan.ReducerChannels} {
			servers := plan.Reducers{Count: config.MostReducers, Speed: 1e10}.On(lanes)
			depth, tileBytes := plan.NewPlanner(cluster, plan.Rules{}).WithReducers(servers).ReducerWindow()
			if got := (terms{Members: uint32(hosts), Window: uint32(depth * lanes), TileBytes: uint32(tileBytes)}).memory(); got > MemoryLimit/2 {
				t.Errorf("%d hosts on %d lanes need %d MiB for each kind of memory", hosts, lanes, got>>20)
			}
		}
	}
}
