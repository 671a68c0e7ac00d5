package elastic

import (
	"math/rand/v2"
	"slices"
	"testing"
	"time"
)

func notesOf(heads ...head) (notes []note) {
	for _, h := range heads {
		notes = append(notes, note{h, make([]byte, 8)})
	}
	return notes
}

func TestWhichSideOfASplitGoesOn(t *testing.T) {
	for _, c := range []struct {
		head
		want permission
	}{
		{head{Synced: true, Silent: true, Minority: true, Lease: granted}, mayGoOn},
		{head{Synced: true, Lease: denied}, mustRejoin},
		{head{Synced: true, Lease: undecided}, mustWait},
		{head{Synced: true, Silent: true, Lease: serverDown}, mayGoOn},
		{head{Synced: true, Silent: true, Minority: true, Lease: serverDown}, mustWait},
		{head{Synced: true, Silent: true, Lease: unheard}, mustWait},
		{head{Synced: true, Lease: unheard}, mayGoOn},
		{head{Lease: serverDown}, mustWait},
	} {
		if got := permissionOf(notesOf(c.head), true); got != c.want {
			t.Errorf("%+v: got %d, want %d", c.head, got, c.want)
		}
	}
}

func TestStateComesFromThoseWhoAreFurthest(t *testing.T) {
	member, newcomer, ahead := head{Synced: true, Step: 5}, head{Step: 5}, head{Step: 9}
	for _, c := range []struct {
		notes []note
		want  []int
	}{
		{notesOf(member, member), nil},
		{notesOf(member, member, newcomer, head{}, head{}), []int{0, 1, 0, 1, 0}},
		{notesOf(member, ahead, ahead), []int{1, 1, 1}},
	} {
		if got := sourcesOf(c.notes); !slices.Equal(got, c.want) {
			t.Errorf("got %v, want %v", got, c.want)
		}
	}
}

func TestEveryShardIsDealtOnceAndNearlyInTheLeastTime(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for range 500 {
		notes, shards := notesOf(make([]head, 1+random.IntN(9))...), 1+random.IntN(64)
		kept, speed, slowest, missing := map[int]int{}, 0.0, time.Duration(0), shards
		for i := range notes {
			notes[i].Cost = time.Duration(100 + random.IntN(400))
			speed, slowest = speed+1/float64(notes[i].Cost), max(slowest, notes[i].Cost)
		}
		for _, shard := range random.Perm(shards)[:random.IntN(shards)] {
			kept[shard], missing = random.IntN(len(notes)), missing-1
			notes[kept[shard]].held[shard/8] |= 1 << (shard % 8)
		}
		busy := make([]time.Duration, len(notes))
		for shard, owner := range ownersOf(notes, shards, true) {
			if holder, isKept := kept[shard]; !isKept {
				busy[owner] += notes[owner].Cost
			} else if owner != holder {
				t.Fatalf("shard %d has moved", shard)
			}
		}
		if least := float64(missing)/speed + float64(slowest); float64(slices.Max(busy)) > least/0.85 {
			t.Fatalf("%d shards take %v", missing, busy)
		}
	}
}

func TestWorkersOfNearlyEqualSpeedGetWholeSubtrees(t *testing.T) {
	got := ownersOf(notesOf(head{Cost: 100}, head{Cost: 110}, head{}), 8, false)
	if want := []int{0, 0, 1, 1, 2, 2, 0, 1}; !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}
