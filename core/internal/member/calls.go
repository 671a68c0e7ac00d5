package member

import (
	"context"

	"goccl/core/internal/control/wire"
	"goccl/core/internal/exec"
	"goccl/core/internal/fault"
)

// CallStatus is what a rank says of its calls: when it is asked, and as it leaves.
type CallStatus struct {
	Host, CUDA exec.Status
	Failure    *fault.Error // of the communicator there, or nil
	LinkError  string       // why its frames do not reach the asker, who cannot tell by itself
	Closing    bool         // it will make no more calls
	Left       bool         // this is its final status, which is the same for all ranks and so counts no messages
}

// AskCalls asks a rank about its calls, with the collectives up to number seq. Asking makes that rank take in what has arrived. The
// result is nil if the reply is silent.
func (v *View) AskCalls(ctx context.Context, rank int, seq uint64) *CallStatus {
	reply := v.Ask(ctx, rank, &wire.Question{Kind: &wire.Question_Calls{Calls: &wire.CallsQuestion{Seq: seq}}})
	if reply.Final != nil {
		return reply.Final.Calls
	}
	return DecodeCallStatus(reply.Answer.GetCalls())
}

// Of returns the status of the calls on one kind of memory.
func (s *CallStatus) Of(cuda bool) *exec.Status {
	if cuda {
		return &s.CUDA
	}
	return &s.Host
}

// LastCall describes the rank's latest call on each kind of memory.
func (s *CallStatus) LastCall() string {
	switch onHost, onGPU := s.Host.Last.Kind != 0, s.CUDA.Last.Kind != 0; {
	case onHost && onGPU:
		return "its last calls were " + s.Host.Last.String() + " and " + s.CUDA.Last.String()
	case onHost:
		return "its last call was " + s.Host.Last.String()
	case onGPU:
		return "its last call was " + s.CUDA.Last.String()
	default:
		return "it had made no call on this communicator"
	}
}

// Encode leaves out Left, which the receiver knows from the way that the status came.
func (s *CallStatus) Encode() *wire.CallStatus {
	return &wire.CallStatus{
		Host: encodeProgress(&s.Host), Cuda: encodeProgress(&s.CUDA), Failure: wire.FailureOf(s.Failure),
		LinkError: []byte(s.LinkError), Closing: s.Closing,
	}
}

// DecodeCallStatus returns nil for nil.
func DecodeCallStatus(s *wire.CallStatus) *CallStatus {
	if s == nil {
		return nil
	}
	return &CallStatus{
		Host: decodeProgress(s.GetHost()), CUDA: decodeProgress(s.GetCuda()), Failure: s.GetFailure().Decode(),
		LinkError: string(s.GetLinkError()), Closing: s.GetClosing(),
	}
}

func encodeProgress(s *exec.Status) *wire.Progress {
	p := &wire.Progress{
		Issued: s.Issued, Last: wire.RecordOf(s.Last), Completed: s.Completed, Recent: wire.Map(s.Recent, wire.RecordOf), Idle: s.Idle,
		Tiles: s.Tiles, Sent: s.Sent, Queued: int64(s.Queued), Arrived: s.Arrived, Matched: s.Matched,
		PendingSends: s.PendingSends, PendingOthers: s.PendingOthers, Running: s.Running, Messages: wire.Map(s.Messages, wire.RecordOf),
	}
	if s.Unmatched != nil {
		p.Unmatched = wire.RecordOf(*s.Unmatched)
	}
	return p
}

func decodeProgress(p *wire.Progress) exec.Status {
	s := exec.Status{
		Issued: p.GetIssued(), Last: p.GetLast().Decode(), Completed: p.GetCompleted(), Idle: p.GetIdle(),
		Recent: wire.Map(p.GetRecent(), (*wire.Record).Decode),
		Tiles:  p.GetTiles(), Sent: p.GetSent(), Queued: int(p.GetQueued()), Arrived: p.GetArrived(), Matched: p.GetMatched(),
		PendingSends: p.GetPendingSends(), PendingOthers: p.GetPendingOthers(), Running: p.GetRunning(),
		Messages: wire.Map(p.GetMessages(), (*wire.Record).Decode),
	}
	if p.GetUnmatched() != nil {
		s.Unmatched = new(p.GetUnmatched().Decode())
	}
	return s
}
