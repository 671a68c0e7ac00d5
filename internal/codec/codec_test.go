package codec

import (
	"bytes"
	"flag"
	"maps"
	"math"
	"math/rand/v2"
	"os"
	"slices"
	"testing"
)

func bfloat16(x float64) uint32 { return math.Float32bits(float32(x)) >> 16 }

// samples make n bytes of each kind of data that the codec should know.
var samples = map[string]struct {
	element func(r *rand.Rand, to []byte) []byte
	most    float64 // bits for each bit
}{
	"zeros":  {func(_ *rand.Rand, to []byte) []byte { return append(to, 0) }, 0.0002},
	"random": {func(r *rand.Rand, to []byte) []byte { return le.AppendUint64(to, r.Uint64()) }, 1.0002},
	"bfloat16": {func(r *rand.Rand, to []byte) []byte {
		return le.AppendUint16(to, uint16(bfloat16(r.NormFloat64()/1000)))
	}, 10.9 / 16},
	"float32": {func(r *rand.Rand, to []byte) []byte {
		return le.AppendUint32(to, math.Float32bits(float32(r.NormFloat64())))
	}, 27.0 / 32},
	"float64": {func(r *rand.Rand, to []byte) []byte { return le.AppendUint64(to, math.Float64bits(r.NormFloat64())) }, 57.5 / 64},
	"sums of two bfloat16": {func(r *rand.Rand, to []byte) []byte {
		sum := math.Float32frombits(bfloat16(r.NormFloat64())<<16) + math.Float32frombits(bfloat16(r.NormFloat64())<<16)
		return le.AppendUint32(to, math.Float32bits(sum))
	}, 13.7 / 32},
	"an embedding's gradient": {func(r *rand.Rand, to []byte) []byte {
		used := r.IntN(10) == 0
		for range 96 {
			if used {
				to = le.AppendUint32(to, math.Float32bits(float32(r.NormFloat64())))
			} else {
				to = le.AppendUint32(to, 0)
			}
		}
		return to
	}, 0.12},
	"rare ones": {func(r *rand.Rand, to []byte) []byte { return append(to, byte(r.IntN(100)/99)) }, 0.03},
	"tokens":    {func(r *rand.Rand, to []byte) []byte { return le.AppendUint64(to, r.Uint64N(50_000)) }, 0.26},
}

func sample(name string, seed uint64, n int) (data []byte) {
	for r := rand.New(rand.NewPCG(seed, 0)); len(data) < n; {
		data = samples[name].element(r, data)
	}
	return data[:n]
}

func roundTrip(t *testing.T, data []byte) (encoded []byte) {
	t.Helper()
	encoded = Encode(nil, data)
	n, err := DecodedLen(encoded)
	decoded := bytes.Repeat([]byte{0xa5}, n)
	if err == nil {
		err = Decode(decoded, encoded)
	}
	if err != nil || !bytes.Equal(decoded, data) {
		t.Fatalf("%d bytes came back as %d others: %v", len(data), n, err)
	}
	if len(encoded) > len(data)+len(data)/512+16 {
		t.Fatalf("%d bytes grew to %d", len(data), len(encoded))
	}
	return encoded
}

func TestEachKindOfDataShrinksAtAnyAlignment(t *testing.T) {
	for name, kind := range samples {
		for offset := range 3 {
			data := sample(name, 1, MaxLen+offset)[offset:]
			if got := float64(len(roundTrip(t, data))) / MaxLen; got > kind.most {
				t.Errorf("%s, from byte %d: %.4f of the size, not %.4f", name, offset, got, kind.most)
			}
		}
	}
}

func TestMixturesOfAnyLengthComeBack(t *testing.T) {
	names := slices.Sorted(maps.Keys(samples))
	for seed := range uint64(400) {
		r, data := rand.New(rand.NewPCG(seed, 1)), []byte(nil)
		for range 1 + r.IntN(4) {
			data = append(data, sample(names[r.IntN(len(names))], seed, r.IntN(MaxLen/4>>r.IntN(14)))...)
		}
		roundTrip(t, data)
	}
}

func TestCodingAllocatesLittle(t *testing.T) {
	data := sample("sums of two bfloat16", 1, MaxLen)
	encoded := Encode(nil, data)
	if allocations := testing.AllocsPerRun(100, func() { _ = Decode(data, Encode(encoded[:0], data)) }); allocations > 20 {
		t.Errorf("%v allocations", allocations)
	}
}

func FuzzRoundTrip(f *testing.F) {
	for name := range samples {
		f.Add(sample(name, 1, 3000))
	}
	f.Fuzz(func(t *testing.T, data []byte) { roundTrip(t, data[:min(len(data), MaxLen)]) })
}

// Whatever it is given, Decode writes only its output, and gives the same result whatever was there or in its workspace.
func FuzzDecode(f *testing.F) {
	for name := range samples {
		f.Add(Encode(nil, sample(name, 1, 3000)))
	}
	other := Encode(nil, sample("random", 1, MaxLen))
	f.Fuzz(func(t *testing.T, encoded []byte) {
		n, err := DecodedLen(encoded)
		if err != nil {
			return
		}
		first, second := make([]byte, n+1), bytes.Repeat([]byte{0xff}, MaxLen)
		if Decode(first[:n], encoded) != nil {
			return
		}
		if Decode(second, other) != nil || Decode(second[:n], encoded) != nil || !bytes.Equal(first[:n], second[:n]) || first[n] != 0 {
			t.Error("the result depends on more than the encoding")
		}
	})
}

var gradients = flag.String("gradients", "", "a file of float32, for BenchmarkFile")

func BenchmarkFile(b *testing.B) {
	single, err := os.ReadFile(*gradients)
	if err != nil {
		b.Skip("it needs -gradients: ", err)
	}
	var half []byte
	for value := range slices.Chunk(single, 4) {
		bits := le.Uint32(value)
		half = le.AppendUint16(half, uint16((bits+0x7fff+bits>>16&1)>>16))
	}
	for name, data := range map[string][]byte{"bfloat16": half, "float32": single} {
		frames := slices.Collect(slices.Chunk(data, MaxLen))
		encoded := make([][]byte, len(frames))
		b.Run(name+"/encode", func(b *testing.B) {
			b.SetBytes(int64(len(data)))
			for b.Loop() {
				for i, frame := range frames {
					encoded[i] = Encode(encoded[i][:0], frame)
				}
			}
			b.ReportMetric(float64(len(slices.Concat(encoded...)))/float64(len(data)), "size")
		})
		b.Run(name+"/decode", func(b *testing.B) {
			b.SetBytes(int64(len(data)))
			for b.Loop() {
				for i, frame := range frames {
					if err := Decode(frame, encoded[i]); err != nil {
						b.Fatal(err)
					}
				}
			}
		})
	}
}

func BenchmarkCodec(b *testing.B) {
	for _, name := range slices.Sorted(maps.Keys(samples)) {
		data := sample(name, 1, MaxLen)
		encoded := Encode(nil, data)
		b.Run(name+"/encode", func(b *testing.B) {
			b.SetBytes(MaxLen)
			for b.Loop() {
				Encode(encoded[:0], data)
			}
			b.ReportMetric(float64(len(encoded))/MaxLen, "size")
		})
		b.Run(name+"/decode", func(b *testing.B) {
			b.SetBytes(MaxLen)
			for b.Loop() {
				_ = Decode(data, encoded)
			}
		})
	}
}
