package core

import (
	"cmp"
	"context"
	"encoding/binary"
	"encoding/json"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"goccl/core/internal/call"
	"goccl/core/internal/fault"
	"goccl/core/internal/host"
)

// report is what a rank says of itself over the control plane: when asked, and as its farewell. host.Protocol covers
// its format.
type report struct {
	host.Status
	Relay    *host.Status `json:",omitempty"`
	LastCUDA call.Record
	Failure  *fault.Error `json:",omitempty"`
	Cut      string       `json:",omitempty"` // why its frames do not reach the asker, who cannot tell by itself
	Relaying bool         // it has CUDA calls, other than sends, whose parts are yet to come
	Closing  bool         // it will make no more calls
	Left     bool         // this is its farewell, which is the same for all and so counts no messages
}

func (c *Comm) report(asker int, seq uint64) *report {
	r := &report{Closing: c.closing.Load()}
	if g := c.gpu.Load(); g != nil {
		r.LastCUDA = g.Last()
		r.Relaying = slices.ContainsFunc(g.Waiting(nil), func(w call.Waiting) bool { return w.Relayed && w.Kind != Send })
		if link := c.remote(asker); link != nil { // the links are made before c.gpu is set
			if err := link.Err(); err != nil {
				r.Cut = err.Error()
			}
		}
	}
	r.Status = c.host.Status(asker, seq)
	if c.relays.Load() {
		r.Relay = new(c.relay.Status(asker, seq))
	}
	if err := c.failure.Err(); err != nil {
		r.Failure = fault.From(err)
	}
	return r
}

func (r *report) encode() []byte {
	text, _ := json.Marshal(r)
	return text
}

func decodeReport(text []byte) *report {
	r := new(report)
	if json.Unmarshal(text, r) != nil {
		return nil
	}
	return r
}

// lastCall describes the rank's latest call on each kind of memory.
func (r *report) lastCall() string {
	switch onHost, onGPU := r.Last.Kind != 0, r.LastCUDA.Kind != 0; {
	case onHost && onGPU:
		return "its last calls were " + r.Last.String() + " and " + r.LastCUDA.String()
	case onHost:
		return "its last call was " + r.Last.String()
	case onGPU:
		return "its last call was " + r.LastCUDA.String()
	default:
		return "it had made no call"
	}
}

// reportOf asks rank about its calls up to seq, or takes its farewell. It returns nil if there is neither before ctx
// ends.
func (c *Comm) reportOf(ctx context.Context, rank int, seq uint64) *report {
	if rank == c.rank {
		return c.report(rank, seq)
	}
	for pace := newBackoff(); ; {
		if d := c.departures.first([]int{rank}); d != nil {
			return d.farewell
		}
		if text, err := c.group.Load().Ask(ctx, rank, binary.LittleEndian.AppendUint64(nil, seq)); err == nil {
			return decodeReport(text)
		}
		if !pace.wait(ctx) { // a rank can stop answering before the news of its departure arrives
			return nil
		}
	}
}

// judge returns the failure that another rank's report shows, if any. An abort harms only those who need the rank.
func (c *Comm) judge(r *report) error {
	if r.Failure != nil && r.Failure.Code != fault.Aborted {
		return r.Failure
	}
	return cmp.Or(c.host.Compare(&r.Status), c.relay.Compare(r.status(true)))
}

// lost is the error for a call that needs a rank that has gone.
func (c *Comm) lost(made call.Record, d *departure) error {
	const cannot = "%s %s; rank %d needs it for %v"
	if d.farewell == nil {
		return fault.New(fault.RankLost, cannot, c.describe(d.rank), "exited", c.rank, made)
	}
	if err := c.judge(d.farewell); err != nil {
		return err
	}
	what := "destroyed the communicator"
	if d.farewell.Failure != nil {
		what = "aborted the communicator"
	}
	return fault.New(fault.RankLost, cannot, c.describe(d.rank), what+" ("+d.farewell.lastCall()+")", c.rank, made)
}

// checkRecipients fails a call whose data is for a rank that has gone. Nothing else would: there may be room to send it.
func (c *Comm) checkRecipients(s *call.Signature) error {
	root := int(s.Root)
	for _, d := range c.departures.all() {
		gives := call.HasInput(s.Kind, c.rank == root) && call.HasOutput(s.Kind, d.rank == root)
		if gives || s.Kind == Barrier || s.Kind == Send && d.rank == root {
			c.fail(c.lost(call.Record{Signature: *s}, &d))
			return c.Err()
		}
	}
	return nil
}

// news is a Comm as its control.Handler.
type news Comm

func (n *news) Failed(_ int, err *fault.Error) {
	if c := (*Comm)(n); c.failure.Set(err) {
		c.spread(false)
	}
}

func (n *news) Gone(rank int, farewell []byte) {
	n.departures.add(departure{rank: rank, farewell: decodeReport(farewell)})
	n.watchdog.kick()
}

func (n *news) Answer(from int, question []byte) []byte {
	if from < 0 || from >= n.size || len(question) != 8 {
		return nil
	}
	return (*Comm)(n).report(from, binary.LittleEndian.Uint64(question)).encode()
}

// departure is a rank that has gone.
type departure struct {
	rank     int
	farewell *report // nil if its process ended first
	learned  time.Time
}

// departures lists the ranks that have gone, causes before effects.
type departures struct {
	any atomic.Bool

	mu      sync.Mutex
	list    []departure // only appended to
	awaited int
	onGone  func() // for the awaited rank
}

func (d *departures) add(gone departure) {
	d.mu.Lock()
	defer d.mu.Unlock()
	gone.learned = time.Now()
	d.list = append(d.list, gone)
	d.any.Store(true)
	if d.onGone != nil && d.awaited == gone.rank {
		d.onGone()
	}
}

func (d *departures) all() []departure {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.list
}

func (d *departures) first(ranks []int) *departure { return firstOf(d.all(), ranks) }

// firstOf returns the earliest departure of any of the ranks, or nil.
func firstOf(list []departure, ranks []int) *departure {
	if i := slices.IndexFunc(list, func(d departure) bool { return slices.Contains(ranks, d.rank) }); i >= 0 {
		return &list[i]
	}
	return nil
}

func (d *departures) has(rank int) bool { return d.first([]int{rank}) != nil }

func (d *departures) exited(rank int) bool {
	gone := d.first([]int{rank})
	return gone != nil && gone.farewell == nil
}

// notify calls onGone if rank has gone or goes before stop. One caller at a time may use it.
func (d *departures) notify(rank int, onGone func()) (stop func()) {
	set := func(f func()) {
		d.mu.Lock()
		defer d.mu.Unlock()
		d.awaited, d.onGone = rank, f
	}
	if set(onGone); d.has(rank) {
		onGone()
	}
	return func() { set(nil) }
}

// makesNoMore reports whether the rank has made its last call on a kind of memory, as far as the host path sees.
func (r *report) makesNoMore(cuda bool) bool { return r.Closing && (!cuda || !r.Relaying) }

// status describes the rank's calls on one kind of memory, as far as the host path runs them.
func (r *report) status(cuda bool) *host.Status {
	if cuda {
		return cmp.Or(r.Relay, new(host.Status))
	}
	return &r.Status
}
