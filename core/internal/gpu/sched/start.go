package sched

import (
	"cmp"
	"slices"
	"unsafe"

	"goccl/core/internal/call"
	"goccl/core/internal/config"
	"goccl/core/internal/gpu/conn"
	"goccl/core/internal/gpu/device"
	"goccl/core/internal/gpu/kernels"
	"goccl/core/internal/gpu/rounds"
	"goccl/core/internal/host"
	"goccl/core/internal/reduce"
)

// start is the exchange at a communicator's first collective.
type start struct {
	task  *host.Task // nil until this rank knows its paths; set with Mu too
	infos []rankInfo
}

// rankInfo is what a rank tells the others. It holds no pointer.
type rankInfo struct {
	gpu             [16]byte
	multiprocessors int32
	sleeps, spins   bool // it knows that it shares its GPU; its kernels spin even if it does

	// These are about the other ranks of its host.
	slowest    conn.Path
	farthest   config.Level
	wholeLines bool
	allNVLink  bool
	inHost     uint64 // a bit for each of the first, by its index, with which it shares host memory
	places     [kernels.MaxVersions]uint16
	orders     uint8 // in which it has such a place

	minChannels, maxChannels int32
	banned                   [call.EndKind]uint8 // protocols
	inPlace, noPXN           bool
	flagBits                 uint8
}

// Start waits for every rank's first collective.
func (c *Comm) Start() (ready bool, err error) {
	d := c.Device()
	err = d.Do(false, func() (err error) {
		if c.terms == nil {
			err = c.advanceStart(d)
		}
		ready = c.terms != nil
		return err
	})
	return ready, err
}

func (c *Comm) advanceStart(d *device.Device) error {
	if c.tail == 0 {
		if err := c.open(d); err != nil {
			return err
		}
	}
	if c.start.task == nil {
		pairs, err := c.pairs()
		if pairs == nil {
			return err
		}
		c.publish(c.describeSelf(pairs))
	}
	if !c.start.task.Done() {
		return c.Err()
	}
	if ready, err := c.runs.Ready(d); !ready || c.start.task.Err() != nil {
		return cmp.Or(c.start.task.Err(), err)
	}
	c.adopt(newTerms(c.start.infos, &c.config))
	return nil
}

func (c *Comm) open(d *device.Device) (err error) {
	if err := c.connections.OpenFor(c); err != nil {
		return err
	}
	var durations device.Pinned
	if len(c.connections.Neighbours()) < c.Size {
		if durations, err = c.TakePinned(int(unsafe.Sizeof(kernels.Durations{}))); err != nil {
			return err
		}
	}
	c.mu.Lock()
	c.status, c.durations = c.connections.Status, durations
	c.mu.Unlock()
	if c.runs, err = c.connections.Pool.Take(d, int(unsafe.Sizeof(kernels.Runs{}))); err != nil {
		return err
	}
	wake, err := c.TakePinned(int(unsafe.Sizeof(kernels.Wake{})))
	if err != nil {
		return err
	}
	c.paced = rounds.Wake{Wake: device.At[kernels.Wake](wake), Addr: wake.Addr, Comm: c.Comm}
	c.tail, err = d.NewEvent()
	return err
}

// pairs returns nil until the paths to all ranks of this host are chosen.
func (c *Comm) pairs() (pairs []*conn.Pair, err error) {
	neighbours := c.connections.Neighbours()
	for _, rank := range neighbours {
		c.connections.Pair(rank) // begins it
	}
	if err := c.connections.Advance(); err != nil {
		return nil, err
	}
	for _, rank := range neighbours {
		pairs = append(pairs, c.connections.Pair(rank))
	}
	if slices.Contains(pairs, nil) {
		return nil, nil
	}
	return pairs, nil
}

func (c *Comm) describeSelf(pairs []*conn.Pair) rankInfo {
	o, d := &c.config.Options, c.Device()
	own := rankInfo{
		gpu: d.UUID, multiprocessors: int32(d.Multiprocessors), sleeps: c.connections.Waiting() != rounds.InKernel, spins: c.connections.Spins,
		wholeLines: true, allNVLink: true, minChannels: int32(o.MinChannels), maxChannels: int32(o.MaxChannels),
		inPlace: o.InPlace, noPXN: o.NoPXN, flagBits: uint8(o.FlagBits),
	}
	for kind := range call.EndKind {
		own.banned[kind] = o.Proto.Banned(kind.String())
	}
	for i, p := range pairs {
		own.slowest, own.wholeLines = max(own.slowest, p.Path), own.wholeLines && p.Path == conn.Peer && p.WholeLines
		own.allNVLink = own.allNVLink && p.Path == conn.Peer && p.Level <= config.NVL
		if p.Path == conn.Peer {
			own.farthest = max(own.farthest, p.Level)
		} else if p.Path == conn.Host && i < 64 {
			own.inHost |= 1 << i
		}
	}
	index := slices.IndexFunc(pairs, func(p *conn.Pair) bool { return p.Rank == c.Rank })
	for i, order := range c.findOrders(pairs, own.allNVLink) {
		own.places[i], own.orders = uint16(slices.Index(order, index)), uint8(i+1)
	}
	return own
}

// findOrders returns ways through this host's GPUs over their best links: rings, or chains if the way goes on to other hosts.
func (c *Comm) findOrders(pairs []*conn.Pair, allNVLink bool) [][]int {
	var infos []conn.GPU
	for _, p := range pairs {
		infos = append(infos, p.GPU)
	}
	gpus := conn.Topology(c.connections.TopologyFile, infos, func(int, int) bool { return allNVLink })
	if len(pairs) == c.Size {
		return gpus.Rings(true, kernels.MaxVersions)
	}
	chains := gpus.Chains(true)
	return chains[:min(len(chains), kernels.MaxVersions)]
}

// publish begins an all-gather on the host, which goes on in the background.
func (c *Comm) publish(own rankInfo) {
	infos := make([]rankInfo, c.Size)
	infos[c.Rank] = own
	bytes := int(unsafe.Sizeof(own))
	task := &host.Task{Call: call.Call{
		Signature: call.Signature{Kind: call.AllGather, Type: reduce.Uint8, Count: int64(bytes), CUDA: true},
		In:        call.Side{First: call.Block{Addr: unsafe.Pointer(&infos[c.Rank]), Count: bytes}},
		Out:       call.Side{First: call.Block{Addr: unsafe.Pointer(&infos[0]), Count: bytes}},
	}}
	task.Bind(c.config.Host)
	host.Start([]*host.Task{task})
	c.Mu.Lock()
	defer c.Mu.Unlock()
	c.start = start{task, infos}
}

// Starting lists the ranks for which Start still waits. It needs Mu.
func (c *Comm) Starting() []int {
	if c.start.task == nil {
		return c.connections.Unsettled()
	}
	if waiting := c.config.Host.Waiting(nil); len(waiting) > 0 {
		return waiting[0].Peers
	}
	return nil
}

func (c *Comm) adopt(t *terms) {
	c.terms, c.tuning = t, c.Log.Named("TUNING")
	c.decisions, c.programs = map[call.Signature]decision{}, map[programKey]*program{}
	for rank := range t.infos {
		c.connections.NoteGPU(rank, t.infos[rank].gpu)
		if t.infos[rank].gpu != c.Device().UUID && c.HasControlBlock() {
			c.NearRanks &^= 1 << rank
		}
	}
	t.inPlace = t.inPlace && c.HasControlBlock()
	c.OffersBuffers.Store(t.inPlace)
	c.arguments.setUp(c)
	for i := 0; c.Rank == 0 && i < len(t.orders); i++ {
		c.Log.Named("GRAPH").Sugar().Infof("ring %d: %d", i, t.orders[i])
	}
}
