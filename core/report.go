package core

import (
	"cmp"
	"encoding/json"
	"time"

	"goccl/core/internal/call"
	"goccl/core/internal/exec"
	"goccl/core/internal/fault"
	"goccl/core/internal/status"
	"goccl/core/internal/trace"
)

// report is what a rank says of itself over the control plane: when asked, and as its farewell. host.Protocol covers
// its format.
type report struct {
	exec.Status
	Relay      *exec.Status `json:",omitempty"`
	LastCUDA   call.Record
	IssuedCUDA uint64
	Failure    *fault.Error `json:",omitempty"`
	Cut        string       `json:",omitempty"` // why its frames do not reach the asker, who cannot tell by itself
	Relaying   bool         // it has CUDA calls, other than sends, whose parts are yet to come
	Sending    bool         // it has such sends
	Closing    bool         // it will make no more calls
	Left       bool         // this is its farewell, which is the same for all and so counts no messages

	Activity *activity         `json:",omitempty"`
	State    *status.Rank      `json:",omitempty"`
	Ballots  map[string]ballot `json:",omitempty"`
	Granted  bool              `json:",omitempty"` // the asker may report what it claimed
	Clock    string            `json:",omitempty"`
	Now      int64             `json:",omitempty"`
}

// question asks for a report on the calls up to Seq, and for any of its optional parts.
type question struct {
	Seq uint64

	Activity, Status, Ballots, Clock, Knock bool `json:",omitempty"`

	Agreeing string `json:",omitempty"` // the asker's agreement, and how many of those it has had
	Decided  int    `json:",omitempty"`

	Claim   string        `json:",omitempty"` // a stall that the asker wants to be the only one to report
	HoldFor time.Duration `json:",omitempty"` // for so long

	Probe *probe        `json:",omitempty"`
	Cycle *cycleVerdict `json:",omitempty"`
}

func (c *Comm) report(asker int, q question) *report {
	r := &report{Closing: c.closing.Load(), Granted: q.Claim != "" && grant(q.Claim, q.HoldFor)}
	if q.Clock {
		return &report{Clock: trace.ClockID(), Now: trace.Now()}
	} else if q.Knock {
		fault.Go(c.fail, c.host.Serve)
		return r
	} else if q.Probe != nil || q.Cycle != nil {
		c.hearOfCycle(q)
		return r
	} else if q.Ballots {
		r.Ballots = c.ballots.all()
	}
	if failure := c.failure.Err(); failure != nil && q.Agreeing == whoFailed && q.Decided >= r.Ballots[whoFailed].Decided {
		c.endMeetings(failure)
	}
	if q.Activity && c.connected.Load() {
		r.Activity = c.activity()
	} else if q.Activity {
		r.Activity = new(activity)
	}
	if q.Status && c.connected.Load() {
		r.State = c.ownStatus()
	}
	if g := c.gpu.Load(); g != nil {
		r.LastCUDA, r.IssuedCUDA = g.Last()
		if c.sidedLast.Load() {
			r.LastCUDA = c.oneSided.Load().Last()
		}
		for _, w := range g.Waiting(nil) {
			r.Relaying, r.Sending = r.Relaying || w.Relayed && w.Kind != Send, r.Sending || w.Relayed && w.Kind == Send
		}
		for _, w := range c.oneSided.Load().Waiting(nil) {
			r.Sending = r.Sending || call.Delivers(w.Kind)
		}
		r.Cut = c.whyCut(asker) // the links are made before c.gpu is set
	}
	r.Status = c.host.Status(asker, q.Seq)
	if c.relays.Load() {
		r.Relay = new(c.relay.Status(asker, q.Seq))
	}
	if err := c.failure.Err(); err != nil {
		r.Failure = fault.From(err)
	}
	return r
}

func (c *Comm) whyCut(rank int) string {
	c.linksMu.RLock()
	defer c.linksMu.RUnlock()
	if link := c.remote(rank); link != nil && !c.unlinked {
		if err := link.Err(); err != nil {
			return err.Error()
		}
	}
	return ""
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
		return "it had made no call on this communicator"
	}
}

// judge returns the failure that another rank's report shows, if any. An abort harms only those who need the rank.
func (c *Comm) judge(r *report) error {
	if r.Failure != nil && r.Failure.Code != fault.Aborted {
		return r.Failure
	}
	return cmp.Or(c.host.Compare(&r.Status), c.relay.Compare(r.status(true)))
}

// makesNoMore reports whether the rank has made its last call on a kind of memory, as far as the host path sees.
func (r *report) makesNoMore(cuda bool) bool { return r.Closing && (!cuda || !r.Relaying) }

// status describes the rank's calls on one kind of memory, as far as the host path runs them.
func (r *report) status(cuda bool) *exec.Status {
	if cuda {
		return cmp.Or(r.Relay, new(exec.Status))
	}
	return &r.Status
}
