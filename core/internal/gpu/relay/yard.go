package relay

// The first call that fits the rails (rail.go) sets them up, on its own goroutine. If any rank has a doubt, no call uses them.

import (
	"cmp"
	"encoding/binary"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"unsafe"

	"go.uber.org/zap"

	"goccl/core/internal/call"
	"goccl/core/internal/config"
	"goccl/core/internal/cuda"
	"goccl/core/internal/fault"
	"goccl/core/internal/gpu/device"
	"goccl/core/internal/gpu/sched"
	hostplan "goccl/core/internal/plan"
	"goccl/core/internal/reduce"
	"goccl/internal/clock"
)

// service is what the rails carry. The least of all ranks' holds.
type service int32

const (
	notSetUp service = iota
	noService
	withoutPXN
	fullService
)

func (s service) takes(kind call.Kind) bool {
	return s == fullService || s == withoutPXN && kind != call.AllToAll
}

// yard is the memory in which a host's GPUs share data out. The device's mu guards it; arenas and chains never
// change once service is set.
type yard struct {
	service atomic.Int32
	own     *arena
	arenas  []cuda.Ptr       // by place in the host
	chains  [][]uint8        // by rail
	mapped  []device.Mapping // those of other processes
	visited []*arena         // those of this one
}

func (y *yard) serves() service { return service(y.service.Load()) }

// arena stays allocated while another rank of this process may read it. Another process keeps it alive by its mapping.
type arena struct {
	addr     cuda.Ptr
	visitors int // openArenas guards this
}

// openArenas is how ranks of this process find each other's.
var openArenas = struct {
	sync.Mutex
	at map[cuda.Ptr]*arena
}{at: map[cuda.Ptr]*arena{}}

// berth is what a rank tells the others of its host.
type berth struct {
	sched.PeerInfo
	arena  cuda.Ptr // zero if it has none
	handle cuda.Handle
	chains sched.Chains // the first rank's hold, since topology files may differ
}

const probeBytes = 4 << 10

// pattern is what a rank's arena starts with.
func pattern(rank int) (bytes []byte) {
	for word := range probeBytes / 4 {
		bytes = binary.LittleEndian.AppendUint32(bytes, sched.Pattern(rank, 0, word))
	}
	return bytes
}

// opening is the setting up of the rails, by one rank.
type opening struct {
	*transfer
	*yard
	berths       []berth
	first, place int // the first rank of its host, and its own distance from that
	offer        service
}

func (t *transfer) openRails() error {
	c, each := t.comm, t.comm.RanksInARow
	o := opening{transfer: t, yard: &c.relay.yard, berths: make([]berth, each), place: c.Rank % each, offer: fullService}
	o.first, o.berths[o.place].PeerInfo = c.Rank-o.place, sched.PeerInfo{Options: c.Peers.Options, GPU: t.device.Properties()}
	if err := t.meet(hostplan.Everyone); err != nil {
		return err
	}
	for _, step := range []func() error{o.survey, o.allocate, o.test} {
		if err := o.shareBerths(); err != nil {
			return err
		} else if o.offer == noService {
			continue
		}
		if err := step(); err != nil && c.Err() == nil {
			c.Log.Warn("each GPU will send its own data to host memory: " + fault.From(err).Message)
			o.offer = noService
		}
	}
	side := call.Side{First: call.Block{Addr: unsafe.Pointer(&o.offer), Count: 1}}
	if err := t.confer(hostplan.Everyone, call.Signature{Kind: call.AllReduce, Type: reduce.Int32, Op: reduce.Min}, side, side); err != nil {
		return err
	}
	for rail := range each {
		o.chains = append(o.chains, o.berths[0].chains[rail][:each])
	}
	o.service.Store(int32(o.offer))
	if o.offer > noService {
		c.Log.Info("large CUDA calls go by rail", zap.Int("rails", each), zap.Bool("PXN", o.offer == fullService))
		c.Log.Named("GRAPH").Info(fmt.Sprintf("chain of rail %d, from rank %d: %v", o.place, o.first, o.chains[o.place]))
	}
	return nil
}

func (o *opening) shareBerths() error {
	from := func(place int) call.Side {
		return call.Side{First: call.Block{Addr: unsafe.Pointer(&o.berths[place]), Count: int(unsafe.Sizeof(berth{}))}}
	}
	return o.confer(hostplan.Host, call.Signature{Kind: call.AllGather, Type: reduce.Uint8}, from(o.place), from(0))
}

func (o *opening) survey() error {
	var gpus [][16]byte
	for i := range o.berths {
		gpus = append(gpus, o.berths[i].GPU.UUID)
	}
	return o.inSession(func() error { return o.berths[o.place].QueryPeerAccess(o.device.Context, gpus) })
}

// allocate leaves the pattern in a new arena. A host without peer access is nothing to warn of.
func (o *opening) allocate() error {
	c, d, own := o.comm, o.device, &o.berths[o.place]
	var facts []sched.PeerInfo
	for i := range o.berths {
		facts = append(facts, o.berths[i].PeerInfo)
	}
	farthest, chains, err := sched.Rails(c.Peers.TopologyFile, facts, o.first)
	own.chains = chains
	if err != nil {
		c.Log.Named("GRAPH").Info("no rails: " + err.Error())
		o.offer = noService
		return nil
	} else if farthest > config.NVL || c.NoPXN {
		o.offer = withoutPXN
	}
	probe := o.buffers[1] // An all-to-all's first part may still be leaving the other.
	copy(probe.Memory, pattern(c.Rank))
	return o.onGPU(func() error {
		addr, err := d.Alloc(c.arenaBytes())
		if err != nil {
			return err
		}
		openArenas.Lock()
		o.own = &arena{addr: addr}
		openArenas.at[addr] = o.own
		openArenas.Unlock()
		if own.handle, err = d.Export(addr); err != nil {
			return err
		}
		own.arena = addr
		return cmp.Or(c.gate.Allocate(d), d.Copy(d.Side, addr, probe.Addr, probeBytes))
	})
}

// test has a kernel read every arena of the host.
func (o *opening) test() error {
	c, d, probe := o.comm, o.device, o.buffers[1]
	if slices.ContainsFunc(o.berths, func(b berth) bool { return b.arena == 0 }) { // That rank has said why.
		o.offer = noService
		return nil
	}
	var want []byte
	err := o.onGPU(func() error {
		var moves []move
		copies := o.own.addr + probeBytes
		for place := range o.berths {
			addr, err := o.reach(place)
			if err != nil {
				return fault.Wrap(fault.CUDA, err, "rank %d cannot map the memory of rank %d", c.Rank, o.first+place)
			}
			moves = append(moves, copying(probeBytes, addr, copies+cuda.Ptr(len(want))))
			o.arenas, want = append(o.arenas, addr), append(want, pattern(o.first+place)...)
		}
		return cmp.Or(c.launchMoves(d, d.Side, nil, moves), d.Copy(d.Side, probe.Addr, copies, len(want)))
	})
	if err == nil && !slices.Equal(probe.Memory[:len(want)], want) {
		return sched.WrongData(c.Rank)
	}
	return err
}

func (o *opening) reach(place int) (cuda.Ptr, error) {
	b := &o.berths[place]
	if place == o.place {
		return b.arena, nil
	}
	local := o.comm.Local(o.first + place)
	mapping, err := device.Map(o.device.Context, device.PeerMemory{Local: local, Base: b.arena, GPU: b.GPU.UUID, Handle: b.handle})
	if err != nil {
		return 0, err
	}
	if !local {
		o.mapped = append(o.mapped, mapping)
		return mapping.Addr, nil
	}
	openArenas.Lock()
	defer openArenas.Unlock()
	theirs := openArenas.at[b.arena]
	if theirs == nil {
		return 0, fault.New(fault.CUDA, "it has been freed")
	}
	theirs.visitors++
	o.visited = append(o.visited, theirs)
	return b.arena, nil
}

// onGPU enqueues work on the side stream, and waits for it until a deadline.
func (o *opening) onGPU(enqueue func() error) error {
	d, start := o.device, clock.Now()
	if err := o.inSession(func() error { return cmp.Or(enqueue(), d.Record(d.Side, o.event, false)) }); err != nil {
		return err
	}
	return o.await(func() (done bool, err error) {
		done, err = o.reached()
		if !done && err == nil && clock.Since(start) > o.comm.Peers.SelfTestLimit {
			err = sched.NoEnd(o.comm.Rank, o.comm.Peers.SelfTestLimit)
		}
		return done, err
	})
}

// tendYard is the reclaimer's. It reports whether the yard has something to free.
func (c *Comm) tendYard() bool {
	c.Mu.Lock()
	defer c.Mu.Unlock()
	r := c.relay
	if len(r.transfers) > 0 || r.yard.serves() != noService && (!c.Unused() || !c.Idle()) {
		return false
	}
	r.yard.retire()
	return r.yard.own != nil && r.yard.deserted()
}

// retire follows the communicator's last kernel.
func (y *yard) retire() {
	openArenas.Lock()
	defer openArenas.Unlock()
	for _, theirs := range y.visited {
		theirs.visitors--
	}
	y.visited = nil
	if y.own != nil {
		delete(openArenas.at, y.own.addr)
	}
}

// deserted reports whether it has retired, and its arena has no visitor.
func (y *yard) deserted() bool {
	openArenas.Lock()
	defer openArenas.Unlock()
	return y.own == nil || openArenas.at[y.own.addr] != y.own && y.own.visitors == 0
}

func (y *yard) dispose(d *device.Device) {
	for _, mapping := range y.mapped {
		_ = mapping.Close(d.Context)
	}
	y.mapped = nil
	if y.own != nil {
		_ = d.Free(y.own.addr)
		y.own = nil
	}
}
