package bench

import (
	"bytes"
	"context"
	"encoding/hex"
	"fmt"
	"io"
	"math"
	"slices"
	"strconv"
	"time"

	"github.com/pkg/errors"
)

// Run performs the sweep. Results go to stdout; progress and the libraries' own output go to stderr.
func Run(ctx context.Context, o Options, stdout, stderr io.Writer) error {
	s, err := newSweep(ctx, o)
	if err != nil {
		return err
	}
	if err := s.measureRelay(stderr); err != nil {
		return err
	}
	report := newReport(s, stdout)
	progress := newProgress(stderr, len(slices.Concat(s.problems...)))
	defer progress.clear()
	for _, problems := range s.problems {
		if err := s.runTestbed(ctx, problems, report, progress); err != nil {
			return err
		}
	}
	if err := report.finish(); err != nil || s.Plot == "" {
		return err
	}
	return report.plot(s.Plot)
}

func (s *sweep) runTestbed(ctx context.Context, problems []problem, report *report, progress *progress) error {
	ranks := problems[0].ranks
	progress.show(fmt.Sprintf("starting %s", plural(ranks, "rank")))
	var bed testbed
	defer bed.close()
	if err := bed.open(ctx, s, ranks, progress.out); err != nil {
		return err
	}
	for _, p := range problems {
		progress.step(p.String())
		timings, err := s.measure(ctx, &bed, p)
		progress.clear()
		if err != nil {
			return err
		}
		if err := report.add(&bed, p, timings); err != nil {
			return err
		}
	}
	return bed.shutDown(ctx)
}

func (p problem) String() string {
	return fmt.Sprintf("%s of %s of %s on %s", p.op.name, formatSize(p.size()), p.element.name, plural(p.ranks, "rank"))
}

// A timing is one implementation's record at one problem.
type timing struct {
	instance *instance
	problem  problem   // as the implementation runs it
	rounds   []float64 // seconds for a call, on the slowest rank
	sent     float64   // bytes for a call of the last run, by the host that sent most; 0 on loopback
}

// measure times one problem. The implementations take turns, so that a slow spell of the machine affects them all, and
// a different one goes first in each round. An implementation that cannot run the problem gets no timing.
func (s *sweep) measure(ctx context.Context, bed *testbed, p problem) ([]*timing, error) {
	var timings []*timing
	for _, inst := range bed.instances {
		if adapted, ok := inst.adapt(p, s.cuda); ok {
			timings = append(timings, &timing{instance: inst, problem: adapted})
		}
	}
	for round := range s.Rounds {
		for i := range timings {
			t := timings[(i+round)%len(timings)]
			t.problem.seed = uint64(p.size())*maxRounds + uint64(round) // so that the last round's output cannot pass
			if err := t.runRound(ctx, s.Turn, bed.hosts); err != nil {
				return nil, errors.Wrapf(err, "timing %s at %v", t.instance.name, t.problem)
			}
		}
	}
	return timings, nil
}

// runRound makes one checked call, which also wakes the ranks and warms their caches, and then the timed calls.
func (t *timing) runRound(ctx context.Context, turn time.Duration, on hosts) error {
	if err := t.prepare(ctx); err != nil {
		return err
	}
	t.problem.hasFeedback = false
	each, err := t.run(ctx, 1)
	if err != nil {
		return err
	}
	t.problem.hasFeedback = true
	if len(t.rounds) > 0 {
		each = slices.Min(t.rounds)
	} else {
		// A first call may be far slower than the rest. Longer and longer trials find the true pace.
		for calls := 1.0; calls*each < turn.Seconds()/8; {
			calls = max(2*calls, min(16*calls, turn.Seconds()/4/each))
			if each, err = t.run(ctx, int64(calls)); err != nil {
				return err
			}
		}
	}
	before, calls := on.sent(), int64(math.Ceil(turn.Seconds()/each))
	each, err = t.run(ctx, calls)
	t.rounds, t.sent = append(t.rounds, each), 0
	bursts, burst := t.problem.bursts(calls)
	for host, bytes := range on.sent() {
		t.sent = max(t.sent, float64(bytes-before[host])/float64(bursts*burst))
	}
	return err
}

func (t *timing) prepare(ctx context.Context) error {
	if t.problem.data != nil {
		t.problem = t.problem.withInputs()
	}
	p := t.problem
	return t.instance.job.each(ctx, func(rank int, w *worker) error {
		send, recv, _ := p.layout(rank)
		if _, err := w.ask("prepare", t.instance.name, p.op.name, p.element.name, p.count, p.blockBytes(), p.inPlace,
			send, recv, p.arenaBytes(), t.instance.shared); err != nil {
			return err
		}
		if p.bits != 0 {
			if _, err := w.ask("quantize", p.bits); err != nil {
				return err
			}
		}
		for _, s := range p.before(rank) {
			if _, err := w.ask("fill", s.offset, s.length, s.tile); err != nil {
				return err
			}
		}
		return nil
	})
}

// bursts divides about so many calls into runs that need no new input.
func (p problem) bursts(calls int64) (bursts, burst int64) {
	bursts = (calls + p.longestBurst() - 1) / p.longestBurst()
	return bursts, calls / bursts
}

// run makes about the given number of calls, checks their result, and returns the slowest rank's seconds per call.
func (t *timing) run(ctx context.Context, calls int64) (float64, error) {
	bursts, burst := t.problem.bursts(calls)
	job := t.instance.job
	nanoseconds := make([]int64, len(job.workers))
	if err := job.each(ctx, func(rank int, w *worker) error {
		reply, err := w.ask("run", bursts, burst)
		if err == nil {
			nanoseconds[rank], err = strconv.ParseInt(reply, 10, 64)
		}
		return err
	}); err != nil {
		return 0, err
	}
	// Check only when every rank has finished, since checking would disturb the timing of a rank that is still running.
	if err := job.each(ctx, func(rank int, w *worker) error { return t.problem.check(w, rank, burst) }); err != nil {
		return 0, err
	}
	return float64(max(slices.Max(nanoseconds), 1)) / 1e9 / float64(bursts*burst), nil
}

func (p problem) check(w *worker, rank int, calls int64) error {
	_, recv, end := p.layout(rank)
	for _, s := range p.after(rank, calls) {
		reply, err := w.ask("expect", s.offset, s.length, s.tile)
		if err != nil {
			return err
		}
		if reply == "" {
			continue
		}
		if s.offset == end {
			return errors.New("wrong result: memory past the end of the buffer was written")
		}
		var at int64
		var text string
		_, _ = fmt.Sscan(reply, &at, &text)
		got, _ := hex.DecodeString(text)
		for width := p.element.width; int64(len(got)) >= width; at, got = at+width, got[width:] {
			if want := s.tile[at%int64(len(s.tile)):][:width]; !bytes.Equal(got[:width], want) {
				return errors.Errorf("wrong result after %s: element %d is %s, and should be %s",
					plural(int(calls), "call"), (s.offset-recv+at)/width, p.element.format(got), p.element.format(want))
			}
		}
		return errors.Errorf("wrong result: %s", reply)
	}
	if p.data != nil {
		return p.checkOnDataset(w, rank)
	}
	return nil
}

func plural(n int, noun string) string {
	if n == 1 {
		return "1 " + noun
	}
	return fmt.Sprint(n, " ", noun, "s")
}
