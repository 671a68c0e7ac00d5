package core

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"goccl/core/internal/config"
	"goccl/internal/redistest"
)

func endLater(t *testing.T, comms []*Comm) {
	t.Cleanup(func() {
		parallel(len(comms), func(i int) error {
			comms[i].Abort()
			return comms[i].Destroy()
		})
	})
}

func suspendAndResume(t *testing.T, comms []*Comm) {
	each(t, comms, func(c *Comm) error { return c.Suspend(ctx) })
	wantError(t, comms[0].Do(ctx, sum(floats(1))), ErrInvalidUsage, "suspended")
	if !comms[0].Suspended() || comms[0].Err() != nil {
		t.Error(comms[0].Err())
	}
	each(t, comms, func(c *Comm) (err error) {
		comms[c.Rank()], err = c.Resume(ctx)
		return err
	})
}

// meetAt names a file with the text, and returns a way to rewrite it.
func meetAt(t *testing.T, text string) (rewrite func(string)) {
	path := filepath.Join(t.TempDir(), "kvs")
	t.Setenv(config.RestoreFile, path)
	t.Setenv(config.RestoreTimeout, "60")
	rewrite = func(text string) {
		if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
			t.Error(err)
		}
	}
	rewrite(text)
	return rewrite
}

func mustPrepare(t *testing.T, comms []*Comm) {
	t.Helper()
	if err := PrepareCheckpoint(ctx, comms...); err != nil {
		t.Fatal(err)
	}
}

func tryRestore(comms []*Comm) error {
	next, err := RestoreCheckpoint(ctx, comms...)
	copy(comms, next)
	return err
}

func mustRestore(t *testing.T, comms []*Comm) {
	t.Helper()
	if err := tryRestore(comms); err != nil {
		t.Fatal(err)
	}
}

func checkSum(t *testing.T, comms []*Comm) {
	t.Helper()
	each(t, comms, func(c *Comm) error {
		data := slices.Repeat([]int32{1}, 50_000)
		if err := c.Do(ctx, sum(Slice(data))); err != nil || int(data[49_999]) != c.Size() {
			return fmt.Errorf("%d, %w", data[49_999], err)
		}
		return nil
	})
}

func TestAPauseLosesNothing(t *testing.T) {
	for name, pause := range map[string]func(*testing.T, []*Comm){
		"suspension": suspendAndResume,
		"checkpoint": func(t *testing.T, comms []*Comm) {
			mustPrepare(t, comms)
			wantError(t, comms[0].Do(ctx, sum(floats(1))), ErrInvalidUsage, "restore it first")
			_, err := comms[0].Split(ctx, 0, 0, Config{})
			wantError(t, err, ErrInvalidUsage, "restore it first")
			mustRestore(t, comms)
		},
	} {
		t.Run(name, func(t *testing.T) {
			meetAt(t, redistest.Start(t))
			onOneHostAndMany(t, func(t *testing.T) {
				comms := connect(t, 3)
				windows, memory := windowsOf(t, comms, func(int) int { return 1 << 20 })
				for round := range byte(3) {
					large, sums := bytes.Repeat([]byte{round + 1}, 1<<20), make([][]int32, 3)
					each(t, comms, func(c *Comm) error { // none of these is waited for
						var g Group
						sums[c.Rank()] = slices.Repeat([]int32{1}, 1<<20)
						err := errors.Join(g.Add(c, sum(Slice(sums[c.Rank()]))), g.Add(c, put(PutSignal, large, (c.Rank()+1)%3, windows[c.Rank()], 0)))
						for n := range 300 {
							err = errors.Join(err, g.Add(c, send(Slice(large[:n]), (c.Rank()+1)%3, n%2)))
						}
						_, started := g.Start()
						return errors.Join(err, started)
					})
					pause(t, comms)
					pause(t, comms)
					each(t, comms, func(c *Comm) error {
						from := (c.Rank() + 2) % 3
						err := c.Do(ctx, waitSignal(from, 1))
						for n := 0; n < 300 && err == nil; n++ {
							got := make([]byte, n^1)
							err = c.Do(ctx, receive(Slice(got), from, len(got)%2))
							if !bytes.Equal(got, large[:len(got)]) {
								return fmt.Errorf("message %d: %w", n, err)
							}
						}
						if !bytes.Equal(memory[c.Rank()], large) || slices.Min(sums[c.Rank()]) != 3 {
							return errors.New("a put or a sum was lost")
						}
						return err
					})
				}
				each(t, comms, (*Comm).Destroy)
			})
		})
	}
}

func TestAnUnmatchedCallRefusesAPauseOnEveryRank(t *testing.T) {
	for words, calls := range map[string][2]*Call{
		"rank 0's Recv(":       {receive(floats(4), 1, 0), send(floats(4), 0, 0)},
		"rank 0's Send(":       {send(floats(1<<20), 1, 0), receive(floats(1<<20), 0, 0)},
		"rank 0's WaitSignal(": {waitSignal(1, 1), {Kind: Signal}},
		"rank 0 has made 1":    {sum(floats(4)), sum(floats(4))},
	} {
		comms := connect(t, 2)
		other := subgroups(t, comms, []int{0, 1})[0]
		work, _ := comms[0].Start(calls[0])
		for _, err := range slices.Concat(parallel(2, func(rank int) error { return comms[rank].Suspend(ctx) }),
			parallel(2, func(rank int) error { return PrepareCheckpoint(ctx, comms[rank], other[rank]) })) {
			wantError(t, err, ErrInvalidUsage, words)
		}
		if err := errors.Join(comms[1].Do(ctx, calls[1]), work.Wait(ctx)); err != nil {
			t.Fatal(err)
		}
		checkSum(t, []*Comm{other[0], other[1]})
		suspendAndResume(t, comms)
	}
}

func TestRanksMustAgreeOnTheKindOfPause(t *testing.T) {
	comms := connect(t, 3)
	for _, err := range parallel(3, func(rank int) error {
		if rank == 2 {
			return comms[rank].Suspend(ctx)
		}
		return PrepareCheckpoint(ctx, comms[rank])
	}) {
		wantError(t, err, ErrInvalidUsage, "ranks 0 and 2", "one suspends")
	}
	checkSum(t, comms)
}

// Each process is in a pair with its parent in a random tree, which is a chain for the first seed.
func TestARefusalReachesEveryProcessThatPairsConnect(t *testing.T) {
	const size = 6
	meetAt(t, redistest.Start(t))
	for seed := range uint64(3) {
		random := rand.New(rand.NewPCG(seed, 0))
		var held [size][]*Comm
		var pairs [][]*Comm
		for process := 1; process < size; process++ {
			pair, parent := connect(t, 2), process-1-random.IntN(process)*min(int(seed), 1)
			held[parent], held[process], pairs = append(held[parent], pair[0]), append(held[process], pair[1]), append(pairs, pair)
		}
		prepare := func(process int) error { return PrepareCheckpoint(ctx, held[process]...) }
		for _, pair := range pairs {
			work, _ := pair[0].Start(waitSignal(1, 1))
			for _, err := range parallel(size, prepare) {
				wantError(t, err, ErrInvalidUsage, "rank 0's WaitSignal(")
			}
			if err := errors.Join(pair[1].Do(ctx, &Call{Kind: Signal}), work.Wait(ctx)); err != nil {
				t.Fatal(err)
			}
		}
		for _, comms := range held {
			endLater(t, comms)
		}
		if err := errors.Join(slices.Concat(parallel(size, prepare), parallel(size, func(p int) error { return tryRestore(held[p]) }))...); err != nil {
			t.Fatal(err)
		}
	}
}

func TestARevocationWhilePreparedIsAnErrorOfTheRestore(t *testing.T) {
	comms := connect(t, 1)
	mustPrepare(t, comms)
	comms[0].Revoke()
	wantError(t, tryRestore(comms), ErrInvalidUsage, "must be destroyed", "revoked")
	_ = comms[0].Destroy()
	mustRestore(t, comms)
}

func TestCallsAreRefusedAlikeUntilAllIsRestored(t *testing.T) {
	meetAt(t, redistest.Start(t))
	quick, slow := connect(t, 2), connect(t, 2)
	mustPrepare(t, slices.Concat(quick, slow))
	first, restored := []*Comm{quick[0], slow[0]}, make(chan error)
	endLater(t, first)
	go func() { restored <- tryRestore(first) }()
	endLater(t, quick[1:])
	endLater(t, slow[1:])
	mustRestore(t, quick[1:])
	time.Sleep(50 * time.Millisecond)
	wantError(t, quick[0].Do(ctx, sum(floats(1))), ErrInvalidUsage, "restore it first")
	if err := errors.Join(tryRestore(slow[1:]), <-restored); err != nil {
		t.Fatal(err)
	}
}

func TestARankLostInAPauseIsNamed(t *testing.T) {
	comms := connect(t, 3)
	each(t, comms, func(c *Comm) error { return c.Suspend(ctx) })
	comms[2].Abort()
	each(t, comms[:2], func(c *Comm) error {
		if _, err := c.Resume(ctx); !errors.Is(err, ErrRankLost) || !strings.Contains(err.Error(), "rank 2 (host") {
			return fmt.Errorf("got %w", err)
		}
		smaller, err := c.Shrink(ctx, []int{2}, Config{})
		if err != nil {
			return err
		}
		return errors.Join(smaller.Do(ctx, sum(floats(4))), smaller.Destroy())
	})
}

func TestACommunicatorThatHasEndedRefusesACheckpoint(t *testing.T) {
	meetAt(t, redistest.Start(t))
	for name, spoil := range map[string]func(c *Comm){
		"destroyed": func(c *Comm) { _ = c.Destroy() }, "aborted": (*Comm).Abort, "revoked": (*Comm).Revoke,
	} {
		for _, suspended := range []bool{false, true} {
			t.Run(fmt.Sprint(name, suspended), func(t *testing.T) {
				healthy, spoilt := connect(t, 2), connect(t, 2)
				endLater(t, healthy)
				if suspended {
					each(t, slices.Concat(healthy, spoilt), func(c *Comm) error { return c.Suspend(ctx) })
				}
				spoil(spoilt[1])
				if name == "revoked" {
					wantError(t, PrepareCheckpoint(ctx, spoilt[1]), ErrInvalidUsage, "must be destroyed")
				}
				for range 2 {
					errs := parallel(2, func(rank int) error { return PrepareCheckpoint(ctx, []*Comm{healthy[rank], spoilt[0]}[:2-rank]...) })
					if errs[0] == nil || errs[1] == nil || !strings.Contains(errs[1].Error(), "rank 1") {
						t.Fatal(errs)
					}
				}
				parallel(2, func(rank int) error { return spoilt[rank].Destroy() })
				mustPrepare(t, healthy)
				mustRestore(t, healthy)
				if healthy[0].Suspended() != suspended {
					t.Error("a suspension must outlast a checkpoint")
				}
			})
		}
	}
}

func TestAnInterruptedRestoreEndsAlikeOnEveryRank(t *testing.T) {
	meetAt(t, redistest.Start(t)+"/a job")
	comms := connect(t, 3)
	for round := range 20 {
		mustPrepare(t, comms)
		t.Setenv(config.RestoreTimeout, "0.1")
		errs := parallel(3, func(rank int) error {
			limit := []time.Duration{time.Minute, time.Duration(round) * 2 * time.Millisecond, time.Minute}[rank]
			limited, cancel := context.WithTimeout(ctx, limit)
			defer cancel()
			next, err := RestoreCheckpoint(limited, comms[rank])
			comms[rank] = next[0]
			return err
		})
		if (errs[0] == nil) != (errs[1] == nil) || (errs[0] == nil) != (errs[2] == nil) {
			t.Fatal(errs)
		}
		t.Setenv(config.RestoreTimeout, "60")
		mustRestore(t, comms)
		checkSum(t, comms)
	}
}

func TestARestoreCanBeTriedAgain(t *testing.T) {
	server := redistest.Start(t, "--requirepass", "sesame")
	good, deaf := "redis://:sesame@"+server, fmt.Sprint("127.0.0.1:", redistest.FreePort(t))
	rewrite, comms := meetAt(t, ""), connect(t, 3)
	mustPrepare(t, comms)
	for _, c := range []struct {
		text  string
		ranks []*Comm
		kind  error
		words string
	}{
		{"\n# none\n", comms, ErrInvalidArgument, "the file is empty"},
		{"redis://:sesame@host:port", comms, ErrInvalidArgument, "expected host:port"},
		{deaf, comms, ErrTimeout, "the Redis at " + deaf + " did not answer"},
		{server, comms, ErrSystem, "NOAUTH"},
		{good, comms[1:], ErrTimeout, "rank 0 did not come"},
		{good, comms[:2], ErrTimeout, "rank 2 did not join"},
	} {
		rewrite(c.text)
		var err error
		for limit := 1; limit < 30 && !strings.Contains(fmt.Sprint(err), c.words); limit *= 3 { // a busy Redis may be late
			t.Setenv(config.RestoreTimeout, fmt.Sprint(limit))
			err = tryRestore(c.ranks)
		}
		wantError(t, err, c.kind, c.words)
		if strings.Contains(err.Error(), "sesame") {
			t.Error(err)
		}
	}
	t.Setenv(config.RestoreFile, "")
	wantError(t, tryRestore(comms), ErrInvalidUsage, config.RestoreFile)
	meetAt(t, "\ufeff# the meeting place\r\n\r\n  \""+good+"\"  \r\n")
	mustRestore(t, comms)
	checkSum(t, comms)
}

func TestRedisHoldsNoSecretAndAStaleNoticeDoesNoHarm(t *testing.T) {
	server := redistest.Start(t)
	meetAt(t, server)
	client, comms := redis.NewClient(&redis.Options{Addr: server}), connect(t, 2)
	defer client.Close()
	reconnection := comms[0].control.Reconnection()
	mustPrepare(t, comms)

	first, giveUp := context.WithCancel(ctx)
	ended := make(chan error)
	go func() {
		_, err := RestoreCheckpoint(first, comms[0])
		ended <- err
	}()
	key, notice := "goccl:restore:"+reconnection.Key(), ""
	for deadline := time.Now().Add(time.Minute); notice == "" && time.Now().Before(deadline); time.Sleep(time.Millisecond) {
		notice = client.Get(ctx, key).Val()
	}
	if m, err := reconnection.Open(notice); err != nil || strings.Contains(key+notice, fmt.Sprintf("%x", m.Secret[:8])) {
		t.Error(notice, err)
	}
	giveUp()
	wantError(t, <-ended, ErrAborted)

	client.Set(ctx, key, notice, 0)
	each(t, comms, func(c *Comm) error {
		time.Sleep(time.Duration(1-c.Rank()) * 300 * time.Millisecond)
		return tryRestore(comms[c.Rank():][:1])
	})
	checkSum(t, comms)
	if client.DBSize(ctx).Val() != 0 {
		t.Error("left in Redis:", client.Keys(ctx, "*").Val())
	}
}

func TestManyGroupsAreRestored(t *testing.T) {
	meetAt(t, redistest.Start(t))
	var byRank [2][]*Comm
	for i, group := range subgroups(t, connect(t, 2), slices.Repeat([][]int{{0, 1}, {1, 0}}, 40)...) {
		byRank[0], byRank[1] = append(byRank[0], group[0]), slices.Insert(byRank[1], 0, group[1])
		group[0].spec.config.Name = fmt.Sprint(i)
	}
	endLater(t, byRank[0])
	endLater(t, byRank[1])
	if err := errors.Join(parallel(2, func(rank int) error {
		return errors.Join(PrepareCheckpoint(ctx, byRank[rank]...), tryRestore(byRank[rank]))
	})...); err != nil {
		t.Fatal(err)
	}
	for i, c := range byRank[0] {
		checkSum(t, []*Comm{c, byRank[1][79-i]})
		if c.Rank() != i%2 || c.members.Name != fmt.Sprint(i) || c.checker.timeout != time.Minute {
			t.Errorf("group %d is rank %d of %q", i, c.Rank(), c.members.Name)
		}
	}
}

func TestASuspensionGivesBackAllThatTheDriverGave(t *testing.T) {
	for _, hosts := range [][]int{{0, 0}, {0, 1}} {
		t.Run(fmt.Sprint(hosts), func(t *testing.T) {
			gpuRanks := connectGPURanks(t, hosts...)
			t.Cleanup(func() { parallel(2, func(rank int) error { gpuRanks[rank].Abort(); return gpuRanks[rank].Destroy() }) })
			for range 2 {
				eachGPURank(t, gpuRanks, func(c gpuRank) error {
					data, buffer := c.ints(1000, 1)
					if err := errors.Join(c.Comm.Do(ctx, c.on(sum(buffer))), c.Suspend(ctx), c.wantAll(data, 2)); err != nil {
						return err
					}
					for deadline := time.Now().Add(time.Minute); c.Objects() > 0 || c.GPUMemory() > 0; time.Sleep(time.Millisecond) {
						if time.Now().After(deadline) {
							return fmt.Errorf("%d objects are left", c.Objects())
						}
					}
					next, err := c.Resume(ctx)
					if err == nil {
						gpuRanks[c.Rank()].Comm = next
					}
					return err
				})
			}
			eachGPURank(t, gpuRanks, func(c gpuRank) error {
				_, buffer := c.ints(4, 1)
				var err error
				if c.Rank() == 0 {
					_, err = c.Start(c.on(send(buffer, 1, 0)))
				}
				if refusal := c.Suspend(ctx); !errors.Is(refusal, ErrInvalidUsage) {
					return fmt.Errorf("with a send that nobody has received: %w", refusal)
				}
				return err
			})
		})
	}
}

func TestAPauseKeepsTheWaitForLateRanks(t *testing.T) {
	t.Setenv("GOCCL_INIT_TIMEOUT", "")
	id, _ := NewUniqueID()
	c, err := Init(ctx, id, 0, 1, Config{InitTimeout: time.Hour})
	if err != nil {
		t.Fatal(err)
	}
	comms := []*Comm{c}
	endLater(t, comms)
	suspendAndResume(t, comms)
	if comms[0].members.InitTimeout != time.Hour {
		t.Errorf("it is %v after a suspension", comms[0].members.InitTimeout)
	}
	mustPrepare(t, comms)
	mustRestore(t, comms)
	if comms[0].members.InitTimeout != time.Hour {
		t.Errorf("it is %v after a checkpoint", comms[0].members.InitTimeout)
	}
	mustPrepare(t, comms)
	t.Setenv("GOCCL_INIT_TIMEOUT", "60")
	mustRestore(t, comms)
	if comms[0].members.InitTimeout != time.Minute {
		t.Errorf("it is %v after the setting has changed", comms[0].members.InitTimeout)
	}
}
