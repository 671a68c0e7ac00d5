package relay

// What a relayed call asks of the host path.

import (
	"unsafe"

	"goccl/core/internal/call"
	hostplan "goccl/core/internal/plan"
	"goccl/core/internal/reduce"
)

// carry runs a part on the host. Where ranks may differ in their number of parts, they then agree on it, and those that
// have run out take part with nothing.
func (t *transfer) carry(i int) (err error) {
	if t.journey != nil {
		return t.carryByRail(i)
	}
	if t.ScaleAddr != nil && i == 0 {
		if t.scale, err = reduce.ScaleBits(t.Type, t.Type, unsafe.Pointer(&t.buffers[0].Memory[0])); err != nil {
			return err
		}
	}
	run := func(i int) error {
		p := t.part(i)
		if t.ScaleAddr != nil {
			p.Scale = t.scale
		}
		return t.carryData(p)
	}
	err = run(i)
	if err == nil && i == 0 && t.mayDiffer() {
		err = t.compareLengths()
	}
	for extra := t.parts; err == nil && i == t.parts-1 && extra < t.mostParts; extra++ {
		err = run(extra)
	}
	return err
}

func (t *transfer) carryData(p *part) error {
	p.Progress = t.course
	if t.course != nil {
		t.course.Parts, t.course.Seq = t.parts, t.record.Seq
		if j := t.journey; j != nil {
			t.course.Parts, t.course.Via = j.stretches, map[bool]string{false: "rails, ", true: "chains, "}[j.chains != nil]
		}
	}
	return t.comm.Channel.carry(&p.Leg)
}

func (t *transfer) compareLengths() error {
	most := []int64{int64(t.parts), t.Count, -t.Count}
	side := call.Side{First: call.Block{Addr: unsafe.Pointer(&most[0]), Count: len(most)}}
	err := t.confer(hostplan.Everyone, call.Signature{Kind: call.AllReduce, Type: reduce.Int64, Op: reduce.Max}, side, side)
	t.mostParts, t.allEven = int(most[0]), most[1] == -most[2]
	return err
}

// carryByRail starts with a meeting of all ranks, in which those that disagree find out.
func (t *transfer) carryByRail(i int) error {
	team := hostplan.Host
	if i == 0 {
		team = hostplan.Everyone
	}
	if err := t.meet(team); err != nil {
		return err
	}
	if i == t.parts-1 { // to learn that the others have left that meeting
		if err := t.meet(hostplan.Host); err != nil {
			return err
		}
	}
	if p := t.part(i); p.Length > 0 {
		return t.carryData(p)
	}
	return nil
}

func (t *transfer) meet(team hostplan.Team) error {
	return t.comm.Channel.carry(&Leg{Call: call.Call{Signature: t.Signature, Timeout: t.Timeout}, Team: team, BarrierOnly: true})
}

// confer runs a call of goccl's own, among ranks that are known to agree on the user's.
func (t *transfer) confer(team hostplan.Team, s call.Signature, in, out call.Side) error {
	s.Count, s.Tag, s.CUDA = int64(in.First.Count), t.Tag, true
	return t.comm.Channel.carry(&Leg{Call: call.Call{Signature: s, In: in, Out: out, Timeout: t.Timeout}, Team: team})
}
