package trace

// Progress holds the open events of a call that the host engine is running. One goroutine at a time may use it.
type Progress struct {
	call, run *Span
	lanes     []*Lane
}

// Lane holds the open events of one of the engine's lanes, which a trace shows as a channel.
type Lane struct {
	channel  *Span
	networks map[Direction]*network
	steps    []*Span // one for each frame of the step that the lane is at
}

// Direction names one of a lane's network operations.
type Direction struct {
	Peer  int
	Sends bool
}

type network struct {
	*Span
	steps int
}

// Progress returns the tracker of a call's events, which keeps the span open until the call ends.
func (s *Span) Progress() *Progress {
	if s == nil {
		return nil
	}
	return &Progress{call: s.Hold()}
}

// Begin starts the run.
func (p *Progress) Begin(seq uint64, algorithm string, lanes int) {
	p.run = p.call.Run(Choice{seq, algorithm, Simple, lanes}, Now())
	for i := range lanes {
		p.lanes = append(p.lanes, &Lane{channel: p.run.Channel(i, Now()), networks: map[Direction]*network{}})
	}
}

// Lane returns one that has begun.
func (p *Progress) Lane(index int) *Lane { return p.lanes[index] }

// LeaveLane ends a lane's events, after its last step.
func (p *Progress) LeaveLane(index int) { p.lanes[index].end() }

// End ends all of the call's events. It may be called once.
func (p *Progress) End(err error) {
	if p == nil {
		return
	}
	for _, l := range p.lanes {
		l.end()
	}
	p.run.EndWith(err)
	p.call.EndWith(err)
}

// Frame is one that a GPU's proxy has sent or received.
type Frame struct {
	Direction
	Bytes      int
	Start, End int64
}

// AddFrames gives a channel that is still open a network operation for each direction, with a step for each frame.
func (s *Span) AddFrames(frames []Frame) {
	for len(frames) > 0 {
		var same, rest []Frame
		most := 0
		for _, f := range frames {
			if f.Direction == frames[0].Direction {
				same, most = append(same, f), max(most, f.Bytes)
			} else {
				rest = append(rest, f)
			}
		}
		n := s.network(same[0].Direction, len(same), most, same[0].Start)
		for i, f := range same {
			n.step(i, f.Bytes, f.Start).EndAt(f.End, nil)
		}
		n.EndAt(0, nil)
		frames = rest
	}
}

// Stepping reports whether a step has begun and not ended.
func (l *Lane) Stepping() bool { return len(l.steps) > 0 }

// BeginStep begins the event of one frame. For the first frame in a direction it also begins the network operation, and calls
// expect for the number of frames and the most bytes in one.
func (l *Lane) BeginStep(d Direction, bytes int, expect func() (steps, most int)) {
	n := l.networks[d]
	if n == nil {
		steps, most := expect()
		n = &network{Span: l.channel.network(d, steps, most, Now())}
		l.networks[d] = n
	}
	l.steps = append(l.steps, n.step(n.steps, bytes, Now()))
	n.steps++
}

// EndStep ends all open frames.
func (l *Lane) EndStep() {
	for _, step := range l.steps {
		step.End()
	}
	l.steps = l.steps[:0]
}

func (l *Lane) end() {
	l.EndStep()
	for _, n := range l.networks {
		n.End()
	}
	l.channel.End()
	*l = Lane{}
}
