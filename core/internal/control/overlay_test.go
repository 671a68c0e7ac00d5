package control

import (
	"fmt"
	"maps"
	"math/bits"
	"math/rand/v2"
	"slices"
	"testing"

	"goccl/core/internal/control/wire"
)

// world runs overlays over ordered channels, in a random order of events.
type world struct {
	random   *rand.Rand
	ranks    []*simulatedRank
	channels map[[2]int][]*wire.LogUpdate // by sender and receiver
	suspects [][2]int                     // by whom, and who
}

type simulatedRank struct {
	*overlay
	world  *world
	killed bool
	heard  []*wire.Event
}

func (a *simulatedRank) send(to int, update *wire.LogUpdate) {
	key := [2]int{a.self, to}
	a.world.channels[key] = append(a.world.channels[key], update)
}
func (a *simulatedRank) learned(event *wire.Event) { a.heard = append(a.heard, event) }
func (a *simulatedRank) suspect(rank int) {
	a.world.suspects = append(a.world.suspects, [2]int{a.self, rank})
}
func (a *simulatedRank) neverStarted(int) *wire.Failure { return &wire.Failure{} }
func (a *simulatedRank) leftUnheard(int) *wire.Failure  { return &wire.Failure{} }
func (a *simulatedRank) isLocal(int) bool               { return false }
func (a *simulatedRank) vanished() bool                 { return a.killed || a.handedOver() }

func (a *simulatedRank) when(kind wire.Event_Kind, rank int) int {
	return slices.IndexFunc(a.heard, func(f *wire.Event) bool { return f.GetKind() == kind && int(f.GetRank()) == rank })
}

func newWorld(size int, seed uint64) *world {
	w := &world{random: rand.New(rand.NewPCG(seed, 0)), channels: map[[2]int][]*wire.LogUpdate{}}
	for rank := range size {
		a := &simulatedRank{world: w}
		a.overlay = newOverlay(rank, size, a)
		w.ranks = append(w.ranks, a)
	}
	for w.step(true) {
	}
	return w
}

// step does one of the things that can happen next, and reports whether there was any. If patient, a suspect is
// stillMissing only when nothing else can happen: that is, the grace is long enough.
func (w *world) step(patient bool) bool {
	var options []func()
	for _, a := range w.ranks {
		if a.vanished() {
			continue
		}
		behind := false
		for from, other := range w.ranks {
			key, e := [2]int{from, a.self}, a.edges[from]
			behind = behind || e != nil && (e.sent != a.version() || e.told != e.heard)
			if queue := w.channels[key]; len(queue) > 0 {
				options = append(options, func() { w.channels[key] = queue[1:]; a.receive(from, queue[0]) })
			} else if e != nil && other.vanished() {
				options = append(options, func() { a.absent(from) })
			}
		}
		if behind {
			options = append(options, a.spread)
		}
	}
	if len(w.suspects) > 0 && (!patient || len(options) == 0) {
		options = append(options, func() {
			if a := w.ranks[w.suspects[0][0]]; !a.vanished() {
				a.confirmMissing(w.suspects[0][1])
			}
			w.suspects = w.suspects[1:]
		})
	}
	if len(options) > 0 {
		options[w.random.IntN(len(options))]()
	}
	return len(options) > 0
}

// cut loses what is in flight between two ranks, as a broken link does.
func (w *world) cut(a, b *simulatedRank) {
	if a != b && !a.vanished() && !b.vanished() {
		delete(w.channels, [2]int{a.self, b.self})
		delete(w.channels, [2]int{b.self, a.self})
		a.resend(b.self)
		b.resend(a.self)
	}
}

// play has all but a few ranks do act, at random moments, and returns those few when all is quiet.
func (w *world) play(patient bool, act func(*simulatedRank)) (survivors []*simulatedRank) {
	size := len(w.ranks)
	stay, haste := w.random.IntN(min(size, 4)), 1+w.random.IntN(30)
	for i, rank := range w.random.Perm(size) {
		if i < stay {
			survivors = append(survivors, w.ranks[rank])
			continue
		}
		act(w.ranks[rank])
		for range w.random.IntN(haste) {
			w.step(patient)
		}
		w.cut(w.ranks[w.random.IntN(size)], w.ranks[w.random.IntN(size)])
	}
	for w.step(patient) {
	}
	return survivors
}

func forManyWorlds(t *testing.T, test func(w *world) error) {
	t.Helper()
	for seed := range uint64(160) {
		if err := test(newWorld(1+int(seed%16), seed)); err != nil {
			t.Fatalf("seed %d: %v", seed, err)
		}
	}
}

// With no deaths, the order of events is enough: this holds however short the grace is.
func TestEveryFinalStatusArrives(t *testing.T) {
	forManyWorlds(t, func(w *world) error {
		survivors := w.play(false, func(a *simulatedRank) { a.leave([]byte{1}) })
		for _, other := range w.ranks {
			if slices.Contains(survivors, other) {
				continue
			}
			if !other.handedOver() {
				return fmt.Errorf("rank %d could not leave", other.self)
			}
			for _, a := range survivors {
				if a.when(wire.Event_LEFT, other.self) < 0 {
					return fmt.Errorf("rank %d missed the final status of %d: %v", a.self, other.self, a.heard)
				}
			}
		}
		return nil
	})
}

func TestSurvivorsLearnOfEveryEnd(t *testing.T) {
	forManyWorlds(t, func(w *world) error {
		survivors := w.play(true, func(a *simulatedRank) {
			a.killed = w.random.IntN(3) > 0
			if !a.killed {
				a.leave([]byte{1})
			}
		})
		for _, a := range survivors {
			for _, other := range w.ranks {
				exited, left := a.when(wire.Event_EXITED, other.self) >= 0, a.when(wire.Event_LEFT, other.self) >= 0
				// A final status can die with the ranks that held it, so one who left may pass for exited.
				if (exited || left) != other.vanished() || exited && left || left && other.killed || a.failed {
					return fmt.Errorf("rank %d is wrong about %d: %v", a.self, other.self, a.heard)
				}
			}
		}
		return nil
	})
}

func TestAFailureComesBeforeTheExitsThatItCauses(t *testing.T) {
	forManyWorlds(t, func(w *world) error {
		origin, observer := w.ranks[0], w.ranks[len(w.ranks)/2]
		origin.announce(&wire.Event{Kind: wire.Event_FAILED})
		for more := true; more; more = w.step(false) {
			for _, a := range w.ranks { // all but one flush and exit as soon as they hear
				a.killed = a.killed || a != observer && a.failed && a.confirmed(2)
			}
		}
		if observer.when(wire.Event_FAILED, 0) != 0 || len(observer.heard) != len(w.ranks) {
			return fmt.Errorf("rank %d heard %v", observer.self, observer.heard)
		}
		return nil
	})
}

func TestEdgesAreFewAndMutual(t *testing.T) {
	for _, size := range []int{1, 2, 3, 7, 8, 40, 1000, MaxRanks} {
		for _, rank := range []int{0, size / 3, size - 1} {
			neighbours := slices.Collect(maps.Keys(newOverlay(rank, size, nil).edges))
			if len(neighbours) > 2*(bits.Len(uint(size))-1) || slices.Contains(neighbours, rank) {
				t.Errorf("rank %d of %d has neighbours %v", rank, size, neighbours)
			}
			for _, other := range neighbours {
				if newOverlay(other, size, nil).edges[rank] == nil {
					t.Errorf("of %d ranks, %d has an edge to %d but not the reverse", size, rank, other)
				}
			}
		}
	}
}

// Nobody waits to say final status to a rank that was unresponsive.
func TestARankThatWasLostAccusesNobody(t *testing.T) {
	a := newWorld(3, 0).ranks[0]
	a.receive(1, &wire.LogUpdate{Events: []*wire.Event{{Kind: wire.Event_LOST, Rank: 0}}, Version: 2})
	a.absent(1)
	a.confirmMissing(1)
	if len(a.heard) != 1 {
		t.Errorf("heard %v", a.heard)
	}
}

func TestARankThatNeverSpokeIsNotSaidToHaveExited(t *testing.T) {
	a := &simulatedRank{}
	a.overlay = newOverlay(0, 2, a)
	a.absent(1)
	if len(a.heard) != 1 || a.when(wire.Event_LOST, 1) != 0 {
		t.Errorf("heard %v", a.heard)
	}
}
