package call

import (
	"bytes"
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"unsafe"
)

// randomView returns a view of new random memory, with its axes in any order and direction, and with gaps.
func randomView(random *rand.Rand) (v View, memory []byte, origin int) {
	v = View{ElementSize: 1 << random.IntN(5), Input: true, Output: true}
	dimensions := random.IntN(5)
	v.Shape, v.Strides = make([]int, dimensions), make([]int, dimensions)
	span := 1
	for n, i := range random.Perm(dimensions) {
		v.Shape[i] = random.IntN([]int{70, 40, 4, 4}[n])
		v.Strides[i] = span * (1 + random.IntN(3)/2)
		span = v.Strides[i]*max(v.Shape[i], 1) + random.IntN(3)/2
		if random.IntN(5) == 0 {
			origin += v.Strides[i] * max(v.Shape[i]-1, 0) * v.ElementSize
			v.Strides[i] *= -1
		}
	}
	if random.IntN(3) == 0 {
		v.Invert[random.IntN(v.ElementSize)] = 0x80
	}
	memory = randomBytes(random, span*v.ElementSize)
	v.Data = unsafe.Pointer(&memory[origin])
	return v, memory, origin
}

func randomBytes(random *rand.Rand, n int) []byte {
	memory := make([]byte, n)
	for i := range memory {
		memory[i] = byte(random.Uint32())
	}
	return memory
}

// places lists where each packed byte lies in the view's memory, straight from the definition of strides.
func places(v *View, origin int) []int {
	starts := []int{origin}
	for i, length := range v.Shape {
		var longer []int
		for _, start := range starts {
			for index := range length {
				longer = append(longer, start+index*v.Strides[i]*v.ElementSize)
			}
		}
		starts = longer
	}
	var all []int
	for _, start := range starts {
		for offset := range v.ElementSize {
			all = append(all, start+offset)
		}
	}
	return all
}

func TestViewsAreCopiedAsTheirStridesSay(t *testing.T) {
	for seed := range uint64(500) {
		random := rand.New(rand.NewPCG(seed, 0))
		v, memory, origin := randomView(random)
		where := places(&v, origin)
		packed := randomBytes(random, len(where)+1) // The last byte must stay as it is.
		v.Packed = unsafe.Pointer(&packed[0])
		if err := v.Check(); err != nil {
			t.Fatalf("seed %d: %v", seed, err)
		}

		want := slices.Clone(packed)
		for i, place := range where {
			want[i] = memory[place] ^ v.Invert[i%v.ElementSize]
		}
		PackInputs([]View{v})
		if !bytes.Equal(packed, want) {
			t.Fatalf("seed %d: %+v was packed wrongly", seed, v)
		}

		copy(packed, randomBytes(random, len(where)))
		want = slices.Clone(memory)
		for i, place := range where {
			want[place] = packed[i] ^ v.Invert[i%v.ElementSize]
		}
		UnpackOutputs([]View{v})
		if !bytes.Equal(memory, want) {
			t.Fatalf("seed %d: %+v was unpacked wrongly", seed, v)
		}
	}
}

func TestBadViewsAreNamed(t *testing.T) {
	memory := unsafe.Pointer(new(int64))
	for cause, v := range map[string]View{
		"element size is 3": {Data: memory, Packed: memory, ElementSize: 3},
		"and 0 strides":     {Data: memory, Packed: memory, ElementSize: 4, Shape: []int{1}},
		"negative":          {Data: memory, Packed: memory, ElementSize: 4, Shape: []int{-1}, Strides: []int{1}},
		"too large":         {Data: memory, Packed: memory, ElementSize: 4, Shape: []int{math.MaxInt / 2}, Strides: []int{0}},
		"NULL":              {Data: memory, ElementSize: 4},
	} {
		if err := v.Check(); err == nil || !strings.Contains(err.Error(), cause) {
			t.Errorf("%+v: got %v, want an error with %q", v, err, cause)
		}
	}
}

func BenchmarkPackTransposed(b *testing.B) {
	const side = 2048
	data, packed := make([]float32, side*side), make([]float32, side*side)
	views := []View{{Data: unsafe.Pointer(&data[0]), Packed: unsafe.Pointer(&packed[0]), ElementSize: 4,
		Shape: []int{side, side}, Strides: []int{1, side}, Input: true}}
	b.SetBytes(4 * side * side)
	for b.Loop() {
		PackInputs(views)
	}
}
