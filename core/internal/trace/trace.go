package trace

import (
	"cmp"
	"maps"
	"slices"
	"sync"
	"time"

	"go.uber.org/zap"

	"goccl/core/internal/call"
)

// Kind is an event's level.
type Kind string

// The kinds, from the outside in.
const (
	Group   Kind = "group"
	Call    Kind = "call"    // from the user's call until its end
	Run     Kind = "run"     // a collective or a message, once its turn has come
	Channel Kind = "channel" // one lane's share of that
	Network Kind = "network" // a channel's traffic with one rank of another host, in one direction
	Step    Kind = "step"    // one frame
)

// Communicator says whose events a Recorder takes.
type Communicator struct {
	Key   int    `json:"key"` // in its file
	ID    string `json:"id"`
	Name  string `json:"name"`
	Rank  int    `json:"rank"`
	Size  int    `json:"size"`
	Hosts int    `json:"hosts"`
}

// Event is a Span as it is stored. Times are nanoseconds on the file's clock.
type Event struct {
	Comm   int    `json:"comm"`
	ID     uint64 `json:"id"`
	Parent uint64 `json:"parent,omitempty"`
	Kind   Kind   `json:"kind"`
	Start  int64  `json:"start"`
	End    int64  `json:"end"`

	Op         string `json:"op,omitempty"`
	Signature  string `json:"signature,omitempty"`
	Algorithm  string `json:"algorithm,omitempty"`
	Protocol   string `json:"protocol,omitempty"`
	Seq        uint64 `json:"seq,omitempty"`
	Bytes      int    `json:"bytes,omitempty"`
	Index      int    `json:"index,omitempty"` // of a channel or a step; a network operation's peer
	Sends      bool   `json:"sends,omitempty"`
	CUDA       bool   `json:"cuda,omitempty"`
	Captured   bool   `json:"captured,omitempty"` // in a CUDA graph, whose replays have no events
	Failed     bool   `json:"failed,omitempty"`
	Unfinished bool   `json:"unfinished,omitempty"` // a later line with its id replaces it
}

// Recorder takes one rank's events. It and its Spans are safe for concurrent use.
type Recorder struct {
	Communicator
	nvtx bool

	mu          sync.Mutex // guards the rest, and all Spans
	file        *file
	plugin      *plugin
	open        map[*Span]bool
	lastID      uint64
	collectives [call.EndKind]uint64 // plugins count each operation apart
}

// Open returns nil if nobody reads events. A reader that cannot be set up gets a warning: the job matters more.
func Open(comm Communicator, directory, pluginName string, log *zap.Logger) *Recorder {
	r := &Recorder{Communicator: comm, nvtx: hasNVTX(), open: map[*Span]bool{}}
	var err error
	if directory != "" {
		r.file, err = openFile(directory, &r.Communicator, log)
		if err != nil {
			log.Sugar().Warnf("GOCCL_TRACE: nothing will be recorded: %v", err)
		}
	}
	r.plugin, err = openPlugin(pluginName, &comm, log)
	if err != nil {
		log.Sugar().Warnf("NCCL_PROFILER_PLUGIN: %v", err)
	}
	if r.file == nil && r.plugin == nil && !r.nvtx {
		return nil
	}
	return r
}

// Close ends the Spans that are left, as failed: an aborted call may not have noticed yet. Later ones go unrecorded.
func (r *Recorder) Close() {
	if r == nil {
		return
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	now := Now()
	for _, s := range slices.SortedFunc(maps.Keys(r.open), func(a, b *Span) int { return cmp.Compare(b.ID, a.ID) }) {
		s.Event.End, s.Failed = now, true
		r.record(s)
	}
	r.file.release()
	r.plugin.close()
	r.file, r.plugin = nil, nil
}

// HasFile reports whether events go to a file. Only then are the ranks' clocks worth comparing.
func (r *Recorder) HasFile() bool {
	if r == nil {
		return false
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.file != nil
}

// Compared records how this process's clock compares with another's, so that a reader can align them.
func (r *Recorder) Compared(c Comparison) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.file.write(&line{Clock: &c}, true)
}

// Links records the state of this rank's links.
func (r *Recorder) Links(all []call.Link) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if len(all) > 0 {
		r.file.write(&line{Links: &links{r.Key, all}}, true)
	}
}

// SaveUnfinished records the calls that are under way, as if they ended now.
func (r *Recorder) SaveUnfinished() {
	if r == nil {
		return
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	now := Now()
	for s := range r.open {
		if e := s.Event; s.Kind == Group || s.Kind == Call {
			e.End, e.Unfinished = now, true
			r.file.write(&line{Event: &e}, true)
		}
	}
}

// Span is an event that has begun. It ends once End has been called on it, for each Hold, and on all of its children.
type Span struct {
	Event
	recorder *Recorder
	parent   *Span
	open     int        // how many calls of End and children it still waits for
	call     *call.Call // valid while its children begin
	count    int        // a run's channels, or a network operation's steps

	handle      uintptr // the plugin's name for the event
	groupHandle uintptr // a plugin sees a group as two events: handle is the API event, and this is the other
	nvtxRange   uint64
}

// Group begins the outermost event.
func (r *Recorder) Group() *Span {
	if r == nil {
		return nil
	}
	return r.begin(&Span{Event: Event{Kind: Group}})
}

// Call begins a group's child.
func (s *Span) Call(c *call.Call) *Span {
	if s == nil {
		return nil
	}
	if c.CUDA { // its run begins after its caller has gone on
		c = new(c.Clone())
	}
	return s.recorder.begin(&Span{parent: s, call: c, Event: Event{
		Kind: Call, Op: c.Kind.String(), Signature: c.String(), Bytes: c.Bytes(s.recorder.Size), CUDA: c.CUDA}})
}

// Hold keeps the span open until End has been called once more.
func (s *Span) Hold() *Span {
	s.recorder.mu.Lock()
	defer s.recorder.mu.Unlock()
	s.open++
	return s
}

// Choice is how a call runs. A message has no Seq or Algorithm.
type Choice struct {
	Seq                 uint64
	Algorithm, Protocol string
	Channels            int
}

// Simple is the protocol of every call, except some that a kernel runs over other GPUs' memory.
const Simple = "Simple"

// Run begins a call's child, at a time that may be past.
func (s *Span) Run(c Choice, start int64) *Span {
	return s.recorder.begin(&Span{parent: s, call: s.call, count: c.Channels,
		Event: Event{Kind: Run, Start: start, Op: s.Op, Seq: c.Seq, Algorithm: c.Algorithm, Protocol: c.Protocol}})
}

// Capture records that a call went into a graph.
func (s *Span) Capture(c Choice) {
	s.Run(c, Now()).End()
	s.recorder.mu.Lock()
	defer s.recorder.mu.Unlock()
	s.Captured = true
}

// Channel begins a run's child, at a time that may be past.
func (s *Span) Channel(index int, start int64) *Span {
	return s.recorder.begin(&Span{parent: s, Event: Event{Kind: Channel, Start: start, Index: index}})
}

// network begins a channel's child, which will have the given number of steps, each of at most the given bytes.
func (s *Span) network(d Direction, steps, bytes int, start int64) *Span {
	return s.recorder.begin(&Span{parent: s, count: steps, Event: Event{Kind: Network, Start: start, Index: d.Peer, Sends: d.Sends, Bytes: bytes}})
}

func (s *Span) step(index, bytes int, start int64) *Span {
	return s.recorder.begin(&Span{parent: s, Event: Event{Kind: Step, Start: start, Index: index, Sends: s.Sends, Bytes: bytes}})
}

func (r *Recorder) begin(s *Span) *Span {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.lastID++
	s.recorder = r
	s.open = 1
	s.Comm = r.Key
	s.ID = r.lastID
	s.Start = cmp.Or(s.Start, Now())
	if s.parent != nil {
		s.Parent, s.Start = s.parent.ID, max(s.Start, s.parent.Start)
		s.parent.open++
	}
	r.open[s] = true
	var seqOfKind uint64
	if s.Kind == Run && !call.PointToPoint(s.call.Kind) {
		seqOfKind = r.collectives[s.call.Kind]
		r.collectives[s.call.Kind]++
	}
	r.plugin.start(s, seqOfKind)
	if r.nvtx && s.Kind == Call {
		s.nvtxRange = startRange("goccl " + s.Signature)
	}
	return s
}

// End may be called once.
func (s *Span) End() { s.EndWith(nil) }

// EndWith is End, with a result.
func (s *Span) EndWith(err error) { s.EndAt(Now(), err) }

// EndAt is EndWith, at a time that may be past. An event lasts until the latest of its own ends and its children's.
func (s *Span) EndAt(end int64, err error) {
	if s == nil {
		return
	}
	r := s.recorder
	r.mu.Lock()
	defer r.mu.Unlock()
	s.Failed = s.Failed || err != nil
	for ; s != nil; s = s.parent {
		end = max(end, s.Start, s.Event.End)
		s.Event.End = end
		s.open--
		if s.open > 0 || !r.open[s] {
			return
		}
		r.record(s)
	}
}

func (r *Recorder) record(s *Span) {
	delete(r.open, s)
	r.plugin.stop(s)
	if r.nvtx && s.Kind == Call {
		endRange(s.nvtxRange)
	}
	r.file.write(&line{Event: &s.Event}, s.parent == nil)
}

// Now reads the clock of a trace, CLOCK_MONOTONIC, in nanoseconds.
func Now() int64 { return startTicks + int64(time.Since(startTime)) }
