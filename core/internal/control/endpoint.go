package control

import (
	"context"
	"encoding/hex"
	"net"
	"os"
	"slices"
	"strconv"

	"github.com/pkg/errors"

	"goccl/internal/netif"
)

// nodeID is random. A process gets a new one each time that it starts serving.
type nodeID [12]byte

func (id nodeID) socket() string { return "@goccl-control-" + hex.EncodeToString(id[:]) }

// endpoint says how to reach a node. It is comparable, so that communicators can share one copy.
type endpoint struct {
	node nodeID
	netif.Address
}

// marshal keeps as many addresses as fit in limit bytes.
func (e endpoint) marshal(limit int) []byte {
	return slices.Concat(e.node[:], e.Marshal(limit-len(e.node)))
}

func parseEndpoint(b []byte) (e endpoint, ok bool) {
	if len(b) < len(e.node) {
		return e, false
	}
	e.node = nodeID(b)
	e.Address, ok = netif.ParseAddress(b[len(e.node):])
	return e, ok
}

// route is a pair of arguments for net.Dial.
type route struct {
	network, address string
	remote           netif.Route // valid if it is one of an endpoint's, on another network
	otherUser        string      // the TCP address to use if the Unix socket turns out to be another user's
}

func (r route) dial(ctx context.Context) (net.Conn, error) {
	if r.remote.IsValid() {
		return r.remote.Dial(ctx)
	}
	conn, err := new(net.Dialer).DialContext(ctx, r.network, r.address)
	return conn, errors.WithStack(err)
}

// routes lists the ways to e. Inside one network that is the Unix socket alone, whatever NCCL_HOSTID says.
func (e endpoint) routes(from netif.Address) (routes []route) {
	if from.Network == e.Network {
		return []route{{network: "unix", address: e.node.socket(), otherUser: "127.0.0.1:" + strconv.Itoa(int(e.Port))}}
	}
	for _, to := range e.Routes(from) {
		routes = append(routes, route{network: "tcp", address: to.String(), remote: to})
	}
	return routes
}

func hostName() string {
	if name, err := os.Hostname(); err == nil {
		return name
	}
	return "unknown"
}
