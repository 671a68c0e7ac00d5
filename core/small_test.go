package core

import (
	"bytes"
	"cmp"
	"fmt"
	"math/rand/v2"
	"testing"
	"time"
)

// Small blocking calls take a short way until something is in it. Here ranks drift apart, so that links fill, credit runs
// out, and frames of other calls come in between.
func TestSmallCallsOfDriftingRanksMatchTheModel(t *testing.T) {
	for seed, algo := range []string{"", "", "", "direct", "doubling,binomial", "halving", "ring", "tree"} {
		size := 2 + seed%4
		t.Run(fmt.Sprint(size, " ranks ", algo), func(t *testing.T) {
			t.Setenv("NCCL_ALGO", algo)
			if algo == "ring" || algo == "tree" {
				forceAlgorithm(t, algo)
			}
			comms, rng := connect(t, size), rand.New(rand.NewPCG(uint64(seed), 5))
			var trials []*trial
			for len(trials) < 150 {
				if tr := randomTrial(rng, size, 8<<10>>(len(trials)%2*6)); seed < 6 || exactInAnyOrder(tr) {
					trials = append(trials, tr)
				}
			}
			each(t, comms, func(c *Comm) error {
				pace, right, left := rand.New(rand.NewPCG(uint64(seed), uint64(c.Rank()))), (c.Rank()+1)%size, (c.Rank()+size-1)%size
				for i, tr := range trials {
					if pace.IntN(30) == 0 {
						time.Sleep(time.Millisecond)
					}
					sent, got := bytes.Repeat([]byte{byte(i)}, i*i%500), make([]byte, i*i%500)
					err := doAll(c, send(Slice(sent), right, i), &Call{Kind: Signal, Root: left})
					for repeat := 0; repeat < 1+i%50/49*300 && err == nil; repeat++ {
						err = tr.do(c)
					}
					err = cmp.Or(err, doGroup(c, waitSignal(right, 1), receive(Slice(got), left, i)))
					if err != nil || !bytes.Equal(got, sent) {
						return fmt.Errorf("call %d: %w", i, err)
					}
				}
				return nil
			})
			each(t, comms, (*Comm).Destroy)
		})
	}
}
