package control

import (
	"fmt"
	"io"
	"math"
	"net"
	"net/netip"
	"sync"
	"testing"
	"time"

	"goccl/core/internal/control/wire"
	"goccl/core/internal/fault"
	"goccl/internal/handshake"
	"goccl/internal/netif"
)

// proxy stands for the network in front of a port on loopback.
type proxy struct {
	net.Listener
	target string
	delay  time.Duration // in each direction

	mu         sync.Mutex
	firstLimit int64 // the first connection breaks once its dialer has sent so many bytes
	dialers    []net.Conn
	targets    []net.Conn
}

func startProxy(t *testing.T, target string, delay time.Duration, firstLimit int64) *proxy {
	t.Helper()
	l, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	p := &proxy{Listener: l, target: target, delay: delay, firstLimit: firstLimit}
	go func() {
		for conn, err := l.Accept(); err == nil; conn, err = l.Accept() {
			go p.carry(conn)
		}
	}()
	t.Cleanup(func() {
		_ = l.Close()
		p.mu.Lock()
		defer p.mu.Unlock()
		for _, conn := range append(p.dialers, p.targets...) {
			_ = conn.Close()
		}
	})
	return p
}

func (p *proxy) carry(dialer net.Conn) {
	target, err := net.Dial("tcp", p.target)
	if err != nil {
		_ = dialer.Close()
		return
	}
	p.mu.Lock()
	p.dialers, p.targets = append(p.dialers, dialer), append(p.targets, target)
	allowed := &io.LimitedReader{R: dialer, N: p.firstLimit}
	p.firstLimit = math.MaxInt64
	p.mu.Unlock()
	go func() {
		_ = p.copyLate(dialer, target)
		_ = dialer.Close()
	}()
	err = p.copyLate(target, allowed)
	_ = dialer.Close()
	if err == io.EOF { //nolint:errorlint // Read does not wrap it
		_ = target.Close()
	}
}

// copyLate returns the error that ended the reading.
func (p *proxy) copyLate(to io.Writer, from io.Reader) (err error) {
	type packet struct {
		data []byte
		due  time.Time
	}
	packets := make(chan packet, 64)
	go func() {
		defer close(packets)
		for err == nil {
			data := make([]byte, 4096)
			var n int
			n, err = from.Read(data)
			packets <- packet{data[:n], time.Now().Add(p.delay)}
		}
	}()
	for next := range packets {
		time.Sleep(time.Until(next.due))
		_, _ = to.Write(next.data) // if that fails, so does the other direction's read
	}
	return err
}

// breakAll ends the connections for their dialers. The listener learns of it only if bothEnds is set.
func (p *proxy) breakAll(bothEnds bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for i, conn := range p.dialers {
		if bothEnds {
			_ = p.targets[i].Close()
		}
		_ = conn.Close()
	}
}

// behindProxy makes an id whose rendezvous is reached only through a proxy.
func behindProxy(t *testing.T, host *process, delay time.Duration, firstLimit int64) (ID, *proxy) {
	t.Helper()
	id := mustID(t, host)
	t.Cleanup(func() { abandon(host) })
	at := id.endpoint()
	p := startProxy(t, fmt.Sprint("127.0.0.1:", at.Port), delay, firstLimit)
	front := netip.MustParseAddrPort(p.Addr().String())
	at.Address = netif.MakeAddress(netif.NetworkID{99}, front.Port(), front.Addr())
	return makeID(plainVersion, id.random(), at), p
}

// A handshake over this distance takes longer than a listener waits for a stranger.
const oneWay = 140 * time.Millisecond

func TestARushOfDistantRanksJoins(t *testing.T) {
	id, _ := behindProxy(t, &process{}, oneWay, math.MaxInt64)
	location, homes := &process{}, make([]*process, 2*handshake.MaxUnauthenticated)
	for rank := range homes {
		homes[rank] = location
	}
	leaveAll(formWith(t, id, homes...))
}

func TestARushOfJobsMeetsAtAServer(t *testing.T) {
	const jobs = 250
	l, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	server := Serve(handshake.NewListener(l), testSettings)
	defer server.Stop()
	front, homes := startProxy(t, l.Addr().String(), oneWay, math.MaxInt64), processes(2)
	each(2*jobs, func(i int) {
		id, _ := ServedID(front.Addr().String(), fmt.Sprint("job ", i/2))
		g, err := homes[i%2].join(t.Context(), id, params(i%2, 2))
		if err != nil {
			t.Error(err)
			return
		}
		g.Leave([]byte("bye"))
	})
	if tally := server.Stats(); tally.Formed != jobs || tally.Failed != 0 {
		t.Errorf("%+v", tally)
	}
}

// The limits fall in the greeting, the proof, HTTP/2's preface and the request's headers.
func TestAConnectionThatBreaksBeforeTheClaimIsMadeAgain(t *testing.T) {
	for limit := int64(0); limit <= 200; limit += 8 {
		id, _ := behindProxy(t, &process{}, 0, limit)
		leaveAll(formWith(t, id, &process{}))
	}
}

func claimOf(host *process, id ID, rank uint32) (claim *wire.Claim) {
	inspect(host, func(n *node) { claim = n.jobs[id.random().Name()].rendezvous.claims[rank] })
	return claim
}

func TestARankThatConnectsAgainKeepsItsClaim(t *testing.T) {
	t.Run("unnoticed by the rendezvous", func(t *testing.T) { breakAfterTheClaim(t, false) })
	t.Run("noticed", func(t *testing.T) { breakAfterTheClaim(t, true) })
}

func breakAfterTheClaim(t *testing.T, bothEnds bool) {
	host := &process{}
	id, network := behindProxy(t, host, 0, math.MaxInt64)
	each(2, func(rank int) {
		if rank == 1 {
			awaitClaims(t, host, id, 1)
			network.breakAll(bothEnds)
			if !eventually(func() bool { return claimOf(host, id, 0).GetAttempt() > 0 }) {
				t.Error("rank 0 did not connect again")
			}
			if bothEnds { // the end of the wait for the old connection must do no harm
				awaitClaims(t, host, id, 1)
			}
		}
		g, err := new(process).join(t.Context(), id, params(rank, 2))
		if err != nil {
			t.Error(err)
			return
		}
		g.Leave([]byte("bye"))
	})
}

func TestARendezvousWithNoAddressFailsAtOnce(t *testing.T) {
	_, err := new(process).join(t.Context(), makeID(plainVersion, handshake.Secret{1}, endpoint{}), params(0, 2))
	wantError(t, err, fault.System, "offers no address")
}

// A rank that gave up on us during a network split, and went on in a smaller group, looks like this once the network is back.
func TestARankWhoseProcessStillAnswersHasNotExited(t *testing.T) {
	noLeaks(t)
	homes := processes(2)
	members, successor := form(t, homes...), form(t, homes[0])
	inspect(homes[0], func(n *node) {
		g := members[0].Group
		g.closed = true
		delete(g.job.groups, g.rank)
		n.release(g.job)
		for _, p := range n.peers {
			if p.link != nil {
				p.link.close()
			}
		}
	})
	members[1].expect(t, "failed 0", "still running")
	members[1].forbid(t, "exited")
	leaveAll(append(successor, members[1]))
}
