package core

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"goccl/core/internal/collnet"
	"goccl/internal/handshake"
)

// reducingServer runs in this process.
type reducingServer struct {
	*collnet.Server
	address string
	kill    func()
	reset   atomic.Pointer[context.CancelFunc] // ends its present connections
}

func startReducingServer(t *testing.T, reduces bool) *reducingServer {
	socket, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	settings, listener := defaultSettings(t), handshake.NewListener(socket)
	life, end := context.WithCancel(ctx)
	s := &reducingServer{Server: collnet.NewServer(&settings, reduces), address: socket.Addr().String()}
	s.kill = func() {
		_ = listener.Close()
		end()
	}
	s.reset.Store(&end)
	t.Cleanup(s.kill)
	go func() {
		for period := life; ; {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			if period == life || period.Err() != nil {
				next, reset := context.WithCancel(life)
				period = next //nolint:fatcontext // each derives from life
				s.reset.Store(&reset)
			}
			go s.Serve(period, conn.(*handshake.Conn))
		}
	}()
	return s
}

func (s *reducingServer) summed() uint64 {
	_, bytes := s.Stats()
	return bytes
}

// useReducers forces every all-reduce of later communicators through new servers.
func useReducers(t *testing.T, count int) (servers []*reducingServer) {
	var addresses []string
	for range count {
		s := startReducingServer(t, true)
		servers, addresses = append(servers, s), append(addresses, s.address)
	}
	t.Setenv("GOCCL_REDUCERS", strings.Join(addresses, ", "))
	t.Setenv("NCCL_ALGO", "allreduce:CollNetDirect")
	return servers
}

// randomAllReduce has any type and operator.
func randomAllReduce(rng *rand.Rand, ranks int) *trial {
	for {
		if tr := randomTrial(rng, ranks, 3<<20); tr.kind == AllReduce {
			return tr
		}
	}
}

func TestReducingServersMatchTheModel(t *testing.T) {
	servers := useReducers(t, 2)
	for where, hosts := range placements {
		t.Run(where, func(t *testing.T) {
			t.Setenv("GOCCL_COMPRESSION", []string{"on", "off"}[len(hosts)%2])
			place(t, func(rank int) int { return hosts[rank] })
			before := servers[0].summed() + servers[1].summed()
			comms, rng := connect(t, len(hosts)), rand.New(rand.NewPCG(3, uint64(len(hosts))))
			for range 14 {
				each(t, comms, randomAllReduce(rng, len(hosts)).do)
			}
			each(t, comms, (*Comm).Destroy)
			if servers[0].summed()+servers[1].summed() == before {
				t.Error("the servers have summed nothing")
			}
		})
	}
	for _, s := range servers {
		for deadline := time.Now().Add(10 * time.Second); ; time.Sleep(time.Millisecond) {
			if communicators, _ := s.Stats(); communicators == 0 {
				break
			} else if time.Now().After(deadline) {
				t.Fatal("a server keeps a session")
			}
		}
	}
}

// sumInPlace fails if an input is added twice, or a result is taken for an input.
func sumInPlace(c *Comm, count int) error {
	data := make([]int32, count)
	for i := range data {
		data[i] = int32(i + 1<<c.Rank())
	}
	if err := c.Do(ctx, sum(Slice(data))); err != nil {
		return err
	}
	for i, got := range data {
		if got != int32(c.Size()*i+1<<c.Size()-1) {
			return fmt.Errorf("element %d is %d", i, got)
		}
	}
	return nil
}

func TestCallsOutliveEveryServer(t *testing.T) {
	servers := useReducers(t, 3)
	place(t, func(rank int) int { return rank / 2 })
	comms, rng := connect(t, 5), rand.New(rand.NewPCG(1, 1))
	during := func(fault func()) {
		hit := make(chan struct{})
		time.AfterFunc(time.Duration(rng.IntN(20_000))*time.Microsecond, func() {
			fault()
			close(hit)
		})
		each(t, comms, func(c *Comm) error { return errors.Join(sumInPlace(c, 1<<20), sumInPlace(c, 5)) })
		<-hit
	}
	for len(servers) > 0 {
		for range 4 {
			during(func() { (*servers[0].reset.Load())() })
		}
		before := servers[0].summed()
		during(func() {})
		if servers[0].summed() == before {
			t.Errorf("one of %d servers is not used after its resets", len(servers))
		}
		during(servers[0].kill)
		servers = servers[1:]
	}
	during(func() {})
	each(t, comms, (*Comm).Destroy)
}

func TestAnIdleJobKeepsItsServersThroughManyResets(t *testing.T) {
	server := useReducers(t, 1)[0]
	place(t, alone)
	comms := connect(t, 2)
	each(t, comms, func(c *Comm) error { return sumInPlace(c, 1000) })
	for range 6 {
		(*server.reset.Load())()
		time.Sleep(250 * time.Millisecond)
	}
	before := server.summed()
	each(t, comms, func(c *Comm) error { return sumInPlace(c, 1000) })
	if server.summed() == before {
		t.Error("the server is no longer used")
	}
}

func TestRanksThatDisagreeThroughAServer(t *testing.T) {
	useReducers(t, 1)
	place(t, alone)
	comms := connect(t, 3)
	for _, err := range parallel(3, func(rank int) error { return comms[rank].Do(ctx, sum(floats(1000+rank/2))) }) {
		wantError(t, err, ErrMismatch, "the count", "count=1000", "count=1001")
	}
}

func TestARankThatLeftIsNamedThroughAServer(t *testing.T) {
	useReducers(t, 1)
	place(t, alone)
	comms := connect(t, 3)
	each(t, comms, func(c *Comm) error { return sumInPlace(c, 1000) })
	time.AfterFunc(50*time.Millisecond, func() { _ = comms[2].Destroy() })
	for _, err := range parallel(2, func(rank int) error { return sumInPlace(comms[rank], 1000) }) {
		wantError(t, err, ErrRankLost, "rank 2")
	}
}

func TestServersThatWillNotServeAreLeftOut(t *testing.T) {
	t.Setenv("GOCCL_TOKEN", "one")
	stranger := useReducers(t, 1)[0]
	t.Setenv("GOCCL_TOKEN", "another")
	plain, gone := startReducingServer(t, false), startReducingServer(t, true)
	gone.kill()
	t.Setenv("GOCCL_REDUCERS", strings.Join([]string{stranger.address, plain.address, gone.address}, ","))
	place(t, alone)
	each(t, connect(t, 2), func(c *Comm) error { return sumInPlace(c, 100_000) })
	if slices.Max([]uint64{stranger.summed(), plain.summed()}) > 0 {
		t.Error("one has summed something")
	}
}

func TestCUDACallsUseReducingServersAndOutliveThem(t *testing.T) {
	for _, hosts := range [][]int{{0, 1, 2}, {0, 0, 1, 1, 2}} {
		t.Run(fmt.Sprint(hosts), func(t *testing.T) {
			servers := useReducers(t, 2)
			gpuRanks, rng := connectGPURanks(t, hosts...), rand.New(rand.NewPCG(4, uint64(len(hosts))))
			for i := range 12 {
				if i == 6 || i == 9 {
					time.AfterFunc(time.Duration(rng.IntN(20))*time.Millisecond, servers[i%2].kill)
				}
				sizedTrial(rng, AllReduce, len(hosts), rng.IntN(6<<20>>(i%3*5))).onGPUs(t, gpuRanks, i)
			}
			if servers[0].summed() == 0 || servers[1].summed() == 0 {
				t.Error("a server has summed nothing")
			}
		})
	}
}

func TestCUDACallsThatFailThroughAServer(t *testing.T) {
	useReducers(t, 1)
	gpuRanks := warmed(t, connectGPURanks(t, 0, 1), 1000)
	for _, err := range parallel(2, func(rank int) error {
		c := gpuRanks[rank]
		_, buffer := c.ints(1000+rank, 1)
		_ = c.Comm.Do(ctx, c.on(sum(buffer)))
		return c.heldFailure()
	}) {
		wantError(t, err, ErrMismatch, "count=1000", "count=1001")
	}

	gpuRanks = warmed(t, connectGPURanks(t, 0, 1), 1000)
	c := gpuRanks[0]
	_, buffer := c.ints(1000, 1)
	if err := errors.Join(c.Comm.Do(ctx, c.on(sum(buffer))), gpuRanks[1].Destroy()); err != nil {
		t.Fatal(err)
	}
	wantError(t, c.heldFailure(), ErrRankLost, "rank 1")
}
