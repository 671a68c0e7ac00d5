package core

import (
	"bytes"
	"math"
	"math/rand/v2"
	"os"
	"path/filepath"
	"reflect"
	"runtime"
	"slices"
	"strings"
	"testing"

	"goccl/core/internal/reduce"
	"goccl/transport/fabric"
)

func alone(rank int) int { return rank }

// useFabric skips the test if there is no libfabric, or too low a `ulimit -l` for two ranks; except in CI.
func useFabric(t *testing.T) {
	t.Setenv("NCCL_NET", "Libfabric")
	t.Setenv("NCCL_IB_DISABLE", "1")
	t.Setenv("NCCL_SOCKET_IFNAME", "lo")
	for _, c := range connect(t, 2) {
		kind := linkType(c, 1-c.Rank())
		if kind == "*fabric.link" {
			continue
		}
		probe := fabric.New(nil, fabric.Options{Sockets: defaultSettings(t).Sockets, Requested: true, NoRDMA: true})
		err := probe.Start(2)
		probe.Close()
		if err != nil && os.Getenv("CI") == "" {
			t.Skip(err)
		}
		t.Fatalf("the link is a %s; %v", kind, err)
	}
}

func runAll(t *testing.T, tests ...func(*testing.T)) {
	for _, test := range tests {
		name := runtime.FuncForPC(reflect.ValueOf(test).Pointer()).Name()
		t.Run(name[strings.LastIndex(name, ".")+1:], test)
	}
}

// What holds on one host holds on many.
func TestAcrossHosts(t *testing.T) {
	common := []func(*testing.T){
		TestCommunicatorsShareLinksInAnyOrder, TestAnUnmatchedCallDoesNotBlockTheLink,
		TestStartedCallsAdvanceWithNobodyWaiting, TestOneGoroutineStandsForEveryRank, TestBarrierHoldsEveryRank,
		TestBitsDependOnlyOnTheElement, TestRandomMessagesArrive, TestSmallSendsNeedNoReceiver,
		TestUnwantedMessagesDoNotBlockAWantedOne, TestReceiveFromAnyRank, TestAMessageBehindAWaitingCollective,
		TestDataOutlivesItsSender, TestARankThatLeftIsNamedToThoseWhoNeedIt, TestAbortWakesEveryWaiter,
		TestSplitOrdersByKeyThenRank, TestSurvivorsCarryOnWithoutRankZero, TestARevokedCommunicatorCanGrow,
	}
	t.Run("TCP", func(t *testing.T) {
		place(t, alone)
		runAll(t, common...)
		runAll(t, TestRanksThatDisagree, TestDestroyFindsASkippedBroadcast, TestTimeoutNamesTheLateRank,
			TestSendsThatCannotCompleteAreReportedAsACycle, TestDestroyCancelsReceivesFromARankThatLeft,
			TestDestroyFindsSendsThatNobodyWillReceive, TestADisagreementAtTheHeadOfALongQueue,
			TestALossIsFoundWhileOtherTrafficFlows, TestARankMayLeaveAsSoonAsInitReturns, TestCommunicatorsLeaveNothingBehind)
		if !raceDetector { // which makes sync.Pool forget
			runAll(t, TestSteadyCallsAllocateNothing)
		}
	})
	t.Run("TLS on three streams, and two ranks a host", func(t *testing.T) {
		t.Setenv("GOCCL_TLS", "1")
		t.Setenv("NCCL_NSOCKS_PERTHREAD", "3")
		place(t, func(rank int) int { return (rank + 1) / 2 })
		runAll(t, common...)
	})
	t.Run("libfabric", func(t *testing.T) {
		place(t, alone)
		useFabric(t)
		runAll(t, common...)
		runAll(t, TestARankMayLeaveAsSoonAsInitReturns)
	})
}

var placements = map[string][]int{
	"a rank a host": {0, 1, 2, 3, 4}, "two a host": {0, 0, 1, 1, 2, 2}, "unequal": {0, 0, 0, 0, 1, 2, 2},
	"interleaved": {0, 1, 2, 0, 1, 2, 0, 1, 2},
}

func TestEveryAlgorithmMatchesTheModel(t *testing.T) {
	for where, hosts := range placements {
		for seed, algo := range []string{
			"", "butterfly,direct", "doubling,binomial,flat", "binomial,hierarchical", "eighths,hierarchical", "halving,flat",
			"halving,hierarchical", "ring,flat", "ring,hierarchical", "tree,flat", "tree,hierarchical",
		} {
			t.Run(where+"/"+algo, func(t *testing.T) {
				t.Setenv("NCCL_ALGO", algo)
				anyOrder := strings.HasPrefix(algo, "ring") || strings.HasPrefix(algo, "tree")
				if anyOrder {
					t.Setenv("GOCCL_REPRODUCIBLE", "0")
				}
				place(t, func(rank int) int { return hosts[rank] })
				comms, rng := connect(t, len(hosts)), rand.New(rand.NewPCG(uint64(seed), uint64(len(hosts))))
				for trials := 0; trials < 14; {
					tr := randomTrial(rng, len(hosts), 3<<20)
					if anyOrder && !exactInAnyOrder(tr) {
						continue
					}
					each(t, comms, tr.shareSome(t, rng).do)
					trials++
				}
				each(t, comms, (*Comm).Destroy)
			})
		}
	}
}

func exactInAnyOrder(tr *trial) bool {
	floats := []Type{Float32, Float64, Complex64, Complex128}
	return !slices.Contains(floats, reduce.Accumulator(tr.typ)) || tr.op == Min || tr.op == Max
}

func TestAnyOrderRoundsAtEachHopAndRanksAgree(t *testing.T) {
	t.Setenv("GOCCL_REPRODUCIBLE", "0")
	hosts := placements["interleaved"]
	place(t, func(rank int) int { return hosts[rank] })
	const count = 700_001
	value := func(rank, i int) float32 { return float32(1 + (rank*31+i)%200) } // bfloat16 holds these exactly
	results := make([][]uint16, len(hosts))
	each(t, connect(t, len(hosts)), func(c *Comm) error {
		data := make([]uint16, count)
		for i := range data {
			data[i] = uint16(math.Float32bits(value(c.Rank(), i)) >> 16)
		}
		results[c.Rank()] = data
		buffer := Slice(data)
		buffer.typ = BFloat16
		return c.Do(ctx, sum(buffer))
	})
	for i, bits := range results[0] {
		var want float32
		for rank := range hosts {
			want += value(rank, i)
		}
		if got := math.Float32frombits(uint32(bits) << 16); math.Abs(float64(got/want-1)) > 4.0/256 {
			t.Fatalf("element %d is %v, want about %v", i, got, want)
		}
	}
	for rank, result := range results {
		if !slices.Equal(result, results[0]) {
			t.Errorf("rank %d has other bits", rank)
		}
	}
}

func TestTheLogSaysWhichWayAndWhy(t *testing.T) {
	log := filepath.Join(t.TempDir(), "log")
	for name, value := range map[string]string{
		"NCCL_DEBUG": "INFO", "NCCL_DEBUG_FILE": log, "NCCL_SHM_DISABLE": "1", "NCCL_ALGO": "NVLS",
	} {
		t.Setenv(name, value)
	}
	each(t, connect(t, 2), func(c *Comm) error { return doAll(c, sum(floats(4))) })
	text, _ := os.ReadFile(log)
	for _, part := range []string{"over the network: NCCL_SHM_DISABLE is set", "TCP", "falling back", "butterfly"} {
		if !bytes.Contains(text, []byte(part)) {
			t.Errorf("%q is missing from:\n%s", part, text)
		}
	}
}

func TestRanksMustAgreeOnTheRules(t *testing.T) {
	id, _ := NewUniqueID()
	for _, err := range parallel(2, func(rank int) error {
		settings := defaultSettings(t)
		settings.Reproducible = rank == 0
		_, err := initWith(id, rank, 2, Config{}, settings)
		return err
	}) {
		wantError(t, err, ErrMismatch, "GOCCL_REPRODUCIBLE")
	}
}
