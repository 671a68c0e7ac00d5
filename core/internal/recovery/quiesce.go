package recovery

// This file brings a communicator to rest on every rank, so that it can give up its links with nothing lost.

import (
	"bytes"
	"context"
	"fmt"
	"math"

	"google.golang.org/protobuf/proto"

	"goccl/core/internal/backoff"
	"goccl/core/internal/control/wire"
	"goccl/core/internal/exec"
	"goccl/core/internal/fault"
)

const (
	pausePurpose = "pause" // of the all-gathers
	maxObjection = 512     // bytes
)

// quiesce returns when this rank's calls have finished, and all that was sent to it has arrived. If some call could never finish, every
// rank gets an InvalidUsage error instead.
func (p *Pause) quiesce(ctx context.Context) error {
	if err := p.compareCounts(ctx); err != nil {
		return err
	}
	if err := p.flushMessages(ctx); err != nil {
		return err
	}
	if err := p.barrier(ctx); err != nil {
		return err
	}
	objection := ""
	if made := p.executors.Unmatched(); made != nil {
		objection = fmt.Sprintf("nothing matches rank %d's %v", made.Rank, made)
	}
	if err := p.gatherObjections(ctx, objection); err != nil {
		return err
	}
	return p.until(ctx, func() bool {
		p.executors.Watch()
		return len(p.calls.Waiting(nil)) == 0
	})
}

func (p *Pause) ownNote() *wire.PauseNote {
	onHost, onGPU, gpu := p.calls.Host.Status(p.view.Rank, math.MaxUint64), p.calls.CUDA.History(), p.executors.GPUState()
	return &wire.PauseNote{
		Checkpoint:      p.refusal.Load() == errPrepared,
		HostCollectives: onHost.Issued, Last: wire.Map(onHost.Recent[max(len(onHost.Recent)-1, 0):], wire.RecordOf),
		CudaCollectives: onGPU.Calls - onGPU.Sends - onGPU.Receives, CudaMessages: int64(onGPU.Sends - onGPU.Receives),
		CudaSignals: gpu.Signals, CudaWindows: int64(gpu.Windows), Graphs: gpu.Graphs,
	}
}

// compareCounts checks that the ranks have made the same collectives, and that their calls on CUDA memory are matched.
func (p *Pause) compareCounts(ctx context.Context) error {
	texts, err := p.view.AllGather(ctx, pausePurpose, wire.Marshal(p.ownNote()))
	if err != nil {
		return err
	}
	var first *wire.PauseNote
	var messages, signals int64
	for rank, text := range texts {
		note := new(wire.PauseNote)
		_ = proto.Unmarshal(text, note) // the ranks run one version
		if rank == 0 {
			first = note
		}
		if err := p.calls.Host.Compare(&exec.Status{Recent: wire.Map(note.GetLast(), (*wire.Record).Decode)}); err != nil {
			p.view.Fail(err)
			return p.view.Err()
		}
		if why := obstacleToPause(first, note, rank); why != "" {
			return p.cannotPause(why)
		}
		messages, signals = messages+note.GetCudaMessages(), signals+note.GetCudaSignals()
	}
	if signals != 0 {
		return p.cannotPause("a signal or a wait on a CUDA stream is unmatched")
	}
	if messages != 0 {
		return p.cannotPause("a send or a receive of CUDA memory is unmatched")
	}
	return nil
}

// obstacleToPause compares a rank's note with rank 0's. It is empty if nothing is in the way.
func obstacleToPause(first, note *wire.PauseNote, rank int) string {
	switch {
	case note.GetCheckpoint() != first.GetCheckpoint():
		return fmt.Sprintf("of ranks 0 and %d, one suspends it and the other prepares for a checkpoint", rank)
	case note.GetGraphs():
		return fmt.Sprintf("rank %d has a CUDA graph that uses it", rank)
	case note.GetCudaWindows() > 0:
		return fmt.Sprintf("rank %d has a window of CUDA memory or a device communicator, whose addresses could not be kept; free those first", rank)
	case note.GetHostCollectives() != first.GetHostCollectives() || note.GetCudaCollectives() != first.GetCudaCollectives():
		return fmt.Sprintf("rank 0 has made %d collective calls and rank %d has made %d",
			first.GetHostCollectives()+first.GetCudaCollectives(), rank, note.GetHostCollectives()+note.GetCudaCollectives())
	default:
		return ""
	}
}

// flushMessages waits until this rank's messages, offers and puts are with their receivers. Being asked makes those take them in.
func (p *Pause) flushMessages(ctx context.Context) error {
	for _, rank := range p.calls.Host.Correspondents() {
		flushed := func() bool {
			own, theirs := p.calls.Host.Status(rank, 0), p.view.AskCalls(ctx, rank, 0)
			gone := theirs == nil || theirs.Left // the barrier that follows reports that
			return gone || own.Queued == 0 && theirs.Host.Arrived >= own.Sent
		}
		if err := p.until(ctx, flushed); err != nil {
			return err
		}
	}
	return nil
}

func (p *Pause) barrier(ctx context.Context) error { return p.gatherObjections(ctx, "") }

// gatherObjections waits for every rank, and returns the objection of the lowest that has one.
func (p *Pause) gatherObjections(ctx context.Context, own string) error {
	notes, err := p.view.AllGather(ctx, pausePurpose, encodeObjection(own))
	for _, note := range notes {
		if len(note) > 0 {
			return p.cannotPause(decodeObjection(note))
		}
	}
	return err
}

func encodeObjection(objection string) []byte {
	return []byte(objection[:min(len(objection), maxObjection)])
}

// decodeObjection drops a character that encodeObjection has cut in two.
func decodeObjection(note []byte) string { return string(bytes.ToValidUTF8(note, nil)) }

func (p *Pause) cannotPause(why string) error {
	return fault.New(fault.InvalidUsage, "communicator %s cannot pause: %s", p.view.Label(), why)
}

// until polls done. If ctx ends first it aborts the communicator, as a blocking call does.
func (p *Pause) until(ctx context.Context, done func() bool) error {
	var pace backoff.Backoff
	for !done() {
		if !pace.Wait(ctx) {
			p.view.Interrupt(ctx.Err())
		}
		if p.view.Failure() != nil {
			break
		}
	}
	return p.executors.Err()
}
