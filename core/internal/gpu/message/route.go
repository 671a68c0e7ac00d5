package message

import (
	"goccl/core/internal/gpu/conn"
	"goccl/core/internal/gpu/kernels"
	"goccl/internal/align"
)

const mostLanes = 64

// direction is a peer, and which way messages go.
type direction struct {
	peer  int
	sends bool
}

// route is what the messages in one direction share. Comm.mu guards it.
type route struct {
	direction
	tags     tagTable
	finished uint64 // the runs of retired messages

	// These change with the device's lock too.
	connection *kernels.Connection // nil until it exists
	path       conn.Path
	geometry   kernels.Geometry

	gpuIsKnown bool // the peer's; only the device's lock guards this
}

// routeTo needs Comm.mu.
func (c *Comm) routeTo(dir direction) *route {
	r := c.routes[dir]
	if r == nil {
		r = &route{direction: dir, tags: tagTable{inUse: map[int32]*tagUse{}}}
		c.routes[dir] = r
	}
	return r
}

// findConnection reports whether a route's exists, and otherwise begins to make it. It needs a Session.
func (c *Comm) findConnection(r *route) bool {
	if r.connection != nil {
		return true
	}
	path, chosen := c.connections.PathTo(r.peer)
	if !chosen {
		return false
	}
	g := geometryOf(path, c.Size)
	g = g.Covering(c.connections.Cluster.InFlightBetween(c.Rank, r.peer), g.SlotBytes)
	connection := c.connections.Connection(conn.Key{Peer: r.peer, Sends: r.sends, Geometry: g})
	c.mu.Lock()
	defer c.mu.Unlock()
	r.connection, r.path, r.geometry = connection, path, g
	return connection != nil
}

// knowsGPU reports whether the connections' way of waiting takes the peer's GPU into account. It needs a Session.
func (c *Comm) knowsGPU(r *route) bool {
	r.gpuIsKnown = r.gpuIsKnown || c.connections.KnowsGPU(r.peer)
	return r.gpuIsKnown
}

// geometryOf gives a path enough lanes to fill it. Very many ranks get fewer, since a rank may have a connection to each.
func geometryOf(path conn.Path, ranks int) kernels.Geometry {
	g := kernels.Geometry{Lanes: 16, Depth: 2, SlotBytes: 64 << 10, ForMessages: true}
	if path == conn.Peer {
		g.Lanes, g.SlotBytes = mostLanes, 32<<10
	} else if ranks > 64 {
		g.Lanes = 8
	}
	return g
}

// cut says how a message that is not small is spread over a connection. Both ends get the same answer.
func cut(bytes uint64, path conn.Path, g kernels.Geometry) (lanes, tileBytes uint64) {
	// A lane costs as much as a whole slot's copy. So beyond a few, which cut a lone message's latency, each gets a full one.
	const few, leastTile = 8, 4 << 10
	lanes = min(align.Units(bytes, uint64(g.SlotBytes)), uint64(g.Lanes))
	if path != conn.Proxy { // There each tile costs a system call.
		lanes = max(lanes, min(align.Units(bytes, leastTile), few))
	}
	tiles := lanes * align.Units(bytes, lanes*uint64(g.SlotBytes))
	return lanes, align.Up(align.Units(bytes, tiles), 128)
}
