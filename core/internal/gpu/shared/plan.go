package shared

import (
	"goccl/core/internal/call"
	"goccl/core/internal/cuda"
	"goccl/core/internal/gpu/device"
)

// plan is a call as jobs over its members' blocks. Every member that builds it gets the same one.
type plan struct {
	jobs   []job
	places []place

	control *controlBlock
	members []slotID
	size    int // of an element
	err     error
}

type action uint8

const (
	copies  action = iota // one source to every destination
	swaps                 // each of two sources to its destination
	reduces               // all sources, in order, to every destination
)

// job is an action on equally long blocks.
type job struct {
	action
	bytes      uint64
	sources    int
	first, end int // in the plan's places: sources, then destinations
}

// place is a block of a member.
type place struct {
	device.Block
	member slotID
	local  cuda.Ptr // its address in this process, once that is known
}

func (p *place) rank() int { return p.member.rank() }

// build fails if the members disagree on the length of a block.
func (p *plan) build(b *controlBlock, members []slotID) error {
	first := b.entry(members[0])
	*p = plan{jobs: p.jobs[:0], places: p.places[:0], control: b, members: members, size: first.Type.Size()}
	n, root := len(members), int(first.Root)
	switch first.Kind {
	case call.AllReduce:
		p.inputs(0)
		p.outputs(0)
		p.add(reduces, n)
	case call.Reduce:
		p.inputs(0)
		p.output(root, 0)
		p.add(reduces, n)
	case call.Broadcast:
		p.input(root, 0)
		p.outputs(0)
		p.add(copies, 1)
	case call.ReduceScatter:
		for i := range n {
			p.inputs(i)
			p.output(i, 0)
			p.add(reduces, n)
		}
	case call.AllGather:
		for i := range n {
			p.input(i, 0)
			p.outputs(i)
			p.add(copies, 1)
		}
	case call.Gather:
		for i := range n {
			p.copy(i, 0, root, i)
		}
	case call.Scatter:
		for i := range n {
			p.copy(root, i, i, 0)
		}
	case call.AllToAll:
		p.allToAll()
	case call.Send:
		p.copy(0, 0, 1, 0)
	default: // A barrier is its flags alone.
	}
	return p.err
}

func (p *plan) allToAll() {
	inPlace := func(i, j int) bool {
		in, out := p.control.block(p.members[i], false, j), p.control.block(p.members[i], true, j)
		return in.Addr == out.Addr && in.Count > 0 && out.Count > 0
	}
	for i := range p.members {
		for j := range i {
			if inPlace(i, j) || inPlace(j, i) {
				p.input(i, j)
				p.input(j, i)
				p.output(j, i)
				p.output(i, j)
				p.add(swaps, 2)
			} else {
				p.copy(i, j, j, i)
				p.copy(j, i, i, j)
			}
		}
	}
	for i := range p.members {
		p.copy(i, i, i, i)
	}
}

func (p *plan) copy(from, in, to, out int) {
	p.input(from, in)
	p.output(to, out)
	p.add(copies, 1)
}

func (p *plan) input(member, i int)  { p.place(p.members[member], false, i) }
func (p *plan) output(member, i int) { p.place(p.members[member], true, i) }

func (p *plan) inputs(i int) {
	for _, n := range p.members {
		p.place(n, false, i)
	}
}

func (p *plan) outputs(i int) {
	for _, n := range p.members {
		p.place(n, true, i)
	}
}

func (p *plan) place(n slotID, output bool, i int) {
	p.places = append(p.places, place{Block: p.control.block(n, output, i), member: n})
}

// add makes a job of the places since the last one, unless it has nothing to do. It leaves out a copy of a block onto itself.
func (p *plan) add(a action, sources int) {
	first := 0
	if len(p.jobs) > 0 {
		first = p.jobs[len(p.jobs)-1].end
	}
	source, end := p.places[first], first+1
	for _, other := range p.places[first+1:] {
		if other.Count != source.Count && p.err == nil {
			x, y := p.control.entry(source.member).Record, p.control.entry(other.member).Record
			x.Count, y.Count = int64(source.Count), int64(other.Count)
			p.err = call.Mismatch(x, y)
		}
		if a != copies || other.Block != source.Block || other.member != source.member {
			p.places[end] = other
			end++
		}
	}
	if source.Count == 0 || end-first == sources {
		end = first
	} else {
		p.jobs = append(p.jobs, job{a, uint64(source.Count * p.size), sources, first, end})
	}
	p.places = p.places[:end]
}
