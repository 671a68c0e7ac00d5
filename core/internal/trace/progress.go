package trace

// Progress holds the open events of a call that the host engine is running. One goroutine at a time may use it.
type Progress struct {
	// A call on CUDA memory that is relayed through host memory runs as several parts, which share its run, channels and
	// network operations. These three fields are set only for such a call.
	Parts int
	Seq   uint64
	Via   string // precedes the name of the parts' algorithm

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

// Begin starts the run, or its next part.
func (p *Progress) Begin(seq uint64, algorithm string, lanes int) {
	if p.Parts > 0 {
		seq = p.Seq
	}
	if p.run == nil {
		p.run = p.call.Run(Choice{seq, p.Via + algorithm, Simple, lanes}, Now())
	}
	for i := len(p.lanes); i < lanes; i++ {
		p.lanes = append(p.lanes, &Lane{channel: p.run.Channel(i, Now()), networks: map[Direction]*network{}})
	}
}

// Lane returns one that has begun.
func (p *Progress) Lane(index int) *Lane { return p.lanes[index] }

// LeaveLane is called after a lane's last step of a part. If the call has no other parts, it ends the lane's events.
func (p *Progress) LeaveLane(index int) {
	if p.Parts == 0 {
		p.lanes[index].end()
	}
}

// Leave is called when a part has ended. If the call has no other parts, it ends the call.
func (p *Progress) Leave(err error) {
	if p.Parts == 0 {
		p.End(err)
	}
}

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

// Stepping reports whether a step has begun and not ended.
func (l *Lane) Stepping() bool { return len(l.steps) > 0 }

// BeginStep begins the event of one frame. For the first frame in a direction it also begins the network operation, and calls
// expect for the number of frames and the most bytes in one.
func (l *Lane) BeginStep(d Direction, bytes int, expect func() (steps, most int)) {
	n := l.networks[d]
	if n == nil {
		steps, most := expect()
		n = &network{Span: l.channel.network(d, steps, most)}
		l.networks[d] = n
	}
	l.steps = append(l.steps, n.step(n.steps, bytes))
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
