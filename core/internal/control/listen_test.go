package control

import (
	"io"
	"net"
	"os"
	"strconv"
	"testing"
	"time"

	"github.com/pkg/errors"

	"goccl/core/internal/control/wire"
	"goccl/internal/handshake"
	"goccl/internal/netif"
)

func connectTo(t *testing.T, r route) net.Conn {
	t.Helper()
	conn, err := net.Dial(r.network, r.address)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = conn.Close() })
	_ = conn.SetDeadline(time.Now().Add(handshake.Timeout / 2)) // so that a hang-up is not just the server's timeout
	return conn
}

func wantHangUp(t *testing.T, conn net.Conn) {
	t.Helper()
	if reply, err := io.ReadAll(conn); len(reply) > 0 || errors.Is(err, os.ErrDeadlineExceeded) {
		t.Errorf("got %q, %v; want a hang-up", reply, err)
	}
}

func TestProbesAreHarmless(t *testing.T) {
	noLeaks(t)
	homes := overTCP(2, "127.0.0.1")
	id := mustID(t, homes[0])
	var newest []net.Conn
	for _, from := range []netif.Address{id.endpoint().Address, {Network: netif.NetworkID{99}}} {
		r := id.endpoint().routes(from)[0]
		probe := connectTo(t, r)
		if _, err := io.WriteString(probe, "GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n"); err != nil {
			t.Fatal(err)
		}
		wantHangUp(t, probe)
		if err := handshake.Dial(connectTo(t, r), handshake.Secret{1}); !errors.Is(err, handshake.ErrRefused) {
			t.Errorf("another job's secret: %v", err)
		}
		silent := make([]net.Conn, handshake.MaxUnauthenticated+5)
		for i := range silent {
			silent[i] = connectTo(t, r)
		}
		wantHangUp(t, silent[0])
		newest = append(newest, silent[len(silent)-1])
	}
	leaveAll(formWith(t, id, homes...))
	for _, conn := range newest {
		wantHangUp(t, conn)
	}
}

func TestUnixSocketsCheckTheUser(t *testing.T) {
	noLeaks(t)
	host := &process{}
	at := mustID(t, host).endpoint()
	defer abandon(host)
	conn := connectTo(t, at.routes(at.Address)[0])
	if err := handshake.CheckUser(conn, os.Geteuid()); err != nil {
		t.Error(err)
	}
	if err := handshake.CheckUser(conn, os.Geteuid()+1); !errors.Is(err, handshake.ErrOtherUser) {
		t.Errorf("got %v", err)
	}
}

func TestAnyAddressThatAnswersWillDo(t *testing.T) {
	noLeaks(t)
	host := &process{}
	id := mustID(t, host)
	defer abandon(host)
	silent, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer silent.Close()
	port, own := strconv.Itoa(int(id.endpoint().Port)), id.endpoint().node.socket()
	for _, good := range []string{"127.0.0.1", "::1"} {
		if l, err := net.Listen("tcp", net.JoinHostPort(good, "0")); err != nil {
			t.Logf("this machine has no %s", good)
			continue
		} else if err := l.Close(); err != nil {
			t.Fatal(err)
		}
		routes := []route{
			{network: "tcp", address: silent.Addr().String()},
			{network: "unix", address: own + "-closed"},
			{network: "tcp", address: net.JoinHostPort(good, port)},
		}
		c, err := host.nodes[options{}].dial(t.Context(), routes, dialing{secret: id.random()})
		if err != nil {
			t.Fatal(err)
		}
		c.close()
	}
}

// A link serves every communicator of two processes, though it proved the secret of only one.
func TestALinkNeedsEachCommunicatorsSecret(t *testing.T) {
	noLeaks(t)
	homes := processes(2)
	members := form(t, homes...)
	g := members[1].Group
	update := &wire.LogUpdate{Events: []*wire.Event{{Kind: wire.Event_FAILED, Rank: 1}}}
	if !eventually(func() (posted bool) {
		inspect(homes[1], func(n *node) {
			l := n.linkTo(g.endpoint(0).node, 0)
			posted = l != nil
			if !posted {
				return
			}
			wrongSecret, wrongWay := prove(handshake.Secret{1}, l.ourToken), prove(g.job.secret, l.theirToken)
			absent := &wire.Frame_Absent{Absent: true}
			for _, proof := range [][]byte{nil, wrongSecret, wrongWay} {
				l.post(nil, &wire.Frame{Job: g.job.name[:], Proof: proof, From: 1, Body: &wire.Frame_Update{Update: update}})
				l.post(nil, &wire.Frame{Job: g.job.name[:], Proof: proof, From: 1, Body: absent})
			}
			l.post(nil, &wire.Frame{Job: []byte("short")})
			l.post(g.job, &wire.Frame{From: 7, Body: &wire.Frame_Update{Update: update}})
		})
		return posted
	}) {
		t.Fatal("no link")
	}
	if _, err := g.Ask(t.Context(), 0, nil); err != nil { // follows those frames
		t.Fatal(err)
	}
	eventually(func() (checked bool) {
		inspect(homes[0], func(*node) { checked = len(members[0].verifying) == 0 })
		return checked
	})
	g.Leave([]byte("bye"))
	if members[0].expect(t, "left 1") != 0 {
		t.Errorf("heard %q", members[0].read())
	}
	leaveAll(members)
}

// A rank that had its table but never formed its group is found out, though its process lives and cannot sign for it.
func TestAnAbsenceWithoutProofIsChecked(t *testing.T) {
	noLeaks(t)
	homes := processes(2)
	world := form(t, homes...)
	id := mustID(t, homes[0])
	each(2, func(rank int) {
		p, heard := params(rank, 2), &transcript{}
		p.Handler = heard
		if rank == 1 {
			v := &joiner{Params: p, node: homes[1].nodes[options{}], job: &job{secret: id.random()},
				Rendezvous: &Rendezvous{at: id.endpoint()}}
			v.budget = patience
			if _, err := v.fetchMembers(t.Context()); err != nil {
				t.Error(err)
			}
		} else if g, err := homes[0].join(t.Context(), id, p); err != nil {
			t.Error(err)
		} else {
			defer g.Leave([]byte("bye"))
			if !eventually(func() bool { return heard.find("failed 1", "as the communicator formed") == 0 }) {
				t.Errorf("heard %q", heard.read())
			}
		}
	})
	leaveAll(world)
}
