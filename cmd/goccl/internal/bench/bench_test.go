package bench

import (
	"context"
	"encoding/binary"
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
)

func named[T interface{ names() []string }](t *testing.T, name string, table []T) T {
	t.Helper()
	chosen, err := choose("name", []string{name}, table)
	if err != nil {
		t.Fatal(err)
	}
	return chosen[0]
}

func TestSizes(t *testing.T) {
	for text, want := range map[string][]int64{
		"8": {8}, "8B": {8}, "4K": {4096}, "4k": {4096}, " 4 KiB ": {4096}, "4kb": {4000}, "1.5M": {3 << 19},
		"2GiB": {2 << 30}, "1K..4K": {1024, 2048, 4096}, "1K-4K": {1024, 2048, 4096}, "1K:16K:4": {1024, 4096, 16384},
		"8..100x8": {8, 64, 100}, "4K..4K": {4096}, "1e3": {1000}, "1..1Kx99999999999999999999": {1, 1024},
		"": nil, "0": nil, "-4": nil, "K": nil, "4X": nil, "4i": nil, "2T": nil, "0.5": nil, "4K..": nil,
		"4K..1K": nil, "1..8x1": nil, "1..8x0": nil, "4K...8K": nil,
	} {
		got, err := parseSizes([]string{text})
		if !slices.Equal(got, want) || (err != nil) != (want == nil) {
			t.Errorf("%q gave %v, %v; want %v", text, got, err, want)
		}
	}
}

func TestEncodingAgreesWithGosFloats(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for range 1000 {
		units, doublings := random.Uint64N(257), random.IntN(240)
		single := math.Float32bits(float32(math.Ldexp(float64(units), doublings-126)))
		double := math.Float64bits(math.Ldexp(float64(units), doublings-1022))
		for name, want := range map[string][]byte{
			"float32":  binary.LittleEndian.AppendUint32(nil, single),
			"bfloat16": binary.LittleEndian.AppendUint16(nil, uint16(single>>16)),
			"float64":  binary.LittleEndian.AppendUint64(nil, double),
		} {
			if got := named(t, name, elements).append(nil, units, doublings); !slices.Equal(got, want) {
				t.Fatalf("%s of %d<<%d is %x, want %x", name, units, doublings, got, want)
			}
		}
	}
}

func TestSumsAreExactNonzeroAndStayFinite(t *testing.T) {
	for _, e := range elements {
		for _, ranks := range []int{2, 3, 5, 8, 40, maxRanks} {
			p := newProblem(operations[0], e, ranks, period*e.width, true)
			sums := make([]uint64, period)
			for rank := range ranks {
				own := make([]uint64, period)
				p.addInput(own, rank, 0)
				if slices.Min(own) == slices.Max(own) {
					t.Fatalf("%v: rank %d's input is constant", p, rank)
				}
				p.addInput(sums, rank, 0)
			}
			if slices.Min(sums) == 0 || slices.Max(sums) > 1<<e.precision() {
				t.Errorf("%v: sums are %d to %d", p, slices.Min(sums), slices.Max(sums))
			}
			// The largest finite number over the smallest normal one, as powers of two.
			span := map[string]float64{"float16": 15 + 14, "bfloat16": 127 + 126, "float32": 127 + 126,
				"float64": 1023 + 1022, "float8_e4m3fn": 8 + 6, "float8_e5m2": 15 + 14}[e.name]
			grown := math.Log2(float64(slices.Max(sums))) + float64(p.longestBurst()-1)*math.Log2(float64(ranks))
			if e.isFloat() && grown > span {
				t.Errorf("%v: a burst reaches 2^%v", p, grown)
			}
		}
	}
}

func TestRowFollowsNCCLTests(t *testing.T) {
	for name, factor := range map[string]float64{"all_reduce": 1.5, "broadcast": 1, "reduce": 1, "all_gather": 0.75,
		"reduce_scatter": 0.75, "all_to_all": 0.75, "gather": 0.75, "scatter": 0.75, "send_recv": 1} {
		p := newProblem(named(t, name, operations), float32Element, 4, 4_000_000, true)
		timed := func(name string, seconds ...float64) *timing {
			return &timing{instance: &instance{implementation: implementation{name: name}}, problem: p, rounds: seconds}
		}
		r := newRow(p, []*timing{timed("goccl", 9e-3, 1e-3, 2e-3), timed("slow", 8e-3), timed("fast", 2e-3, 4e-3)})
		own := r.Results[0]
		if own.Time != 2000 || own.AlgBW != 2 || own.BusBW != 2*factor || r.FastestPeer != "fast" || r.Speedup != 1.5 {
			t.Errorf("%s: %+v", name, r)
		}
	}
}

func TestBadOptionsAreRefusedBeforeAnythingStarts(t *testing.T) {
	for want, change := range map[string]func(*Options){
		`--api "go"`:                    func(o *Options) { o.API = "go" },
		`--device "tpu"`:                func(o *Options) { o.Device = "tpu" },
		"--rounds 0":                    func(o *Options) { o.Rounds = 0 },
		"--time 0s":                     func(o *Options) { o.Turn = 0 },
		"--ranks 0":                     func(o *Options) { o.Ranks = []int{2, 0} },
		"--ranks 100000":                func(o *Options) { o.Ranks = []int{100000} },
		`--op "scan": want all_reduce,`: func(o *Options) { o.Ops = []string{"scan"} },
		`--type "int4"`:                 func(o *Options) { o.Types = []string{"int4"} },
		"each need a value":             func(o *Options) { o.Sizes = nil },
		"MiB are available":             func(o *Options) { o.Sizes, o.Ranks = []string{"1T"}, []int{256} },
		`--peers "ucc"`:                 func(o *Options) { o.Peers = []string{"ucc"} },
		"nccl needs --device cuda":      func(o *Options) { o.Peers = []string{"nccl"} },
		"--mpi":                         func(o *Options) { o.MPIs = []string{t.TempDir()} },
		"all_reduce only in place":      func(o *Options) { o.OutOfPlace = true },
		"--bits needs":                  func(o *Options) { o.Bits = 8 },
		"--reducers needs --link":       func(o *Options) { o.Reducers = 2 },
		"an integer --type":             func(o *Options) { o.Data = "random" },
		`--data "noise"`:                func(o *Options) { o.Data = "noise" },
		"run `make build`":              func(o *Options) { o.API = "c" },
	} {
		o := Options{API: "torch", Device: "cpu", Ranks: []int{2}, Ops: []string{"AllReduce"}, Types: []string{"bf16"},
			Sizes: []string{"8"}, Hosts: 1, Rounds: 1, Turn: 1, Directory: t.TempDir()}
		change(&o)
		if _, err := newSweep(context.Background(), o); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}
