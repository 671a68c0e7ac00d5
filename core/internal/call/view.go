package call

import (
	"math"
	"slices"
	"unsafe"

	"github.com/pkg/errors"
)

// largestElement is the size of a complex128.
const largestElement = 16

// View is host memory whose elements do not lie in one run, such as a transposed matrix or one of its columns. A call's
// buffer names Packed in its place, and the call copies between the two: in when its turn comes, and out before it is
// complete. So the calls before and after it see the view as they would a buffer that is used directly.
type View struct {
	Data   unsafe.Pointer // the element whose indices are all zero
	Packed unsafe.Pointer // room for all the elements, with the last index changing fastest; undefined after the call

	Shape       []int
	Strides     []int // in elements
	ElementSize int   // 1, 2, 4, 8 or 16 bytes

	// Invert marks the bits that differ between an element and its packed copy, such as the sign of a conjugate.
	Invert [largestElement]byte

	Input, Output bool // whether the call reads it, and whether it writes it
}

// Check returns an error for a view that cannot describe any memory.
func (v *View) Check() error {
	if !slices.Contains([]int{1, 2, 4, 8, largestElement}, v.ElementSize) {
		return errors.Errorf("its element size is %d, not 1, 2, 4, 8 or 16", v.ElementSize)
	}
	if len(v.Shape) != len(v.Strides) {
		return errors.Errorf("it has %d lengths and %d strides", len(v.Shape), len(v.Strides))
	}
	if slices.ContainsFunc(v.Shape, func(length int) bool { return length < 0 }) {
		return errors.Errorf("its shape, %v, has a negative length", v.Shape)
	}
	if slices.Contains(v.Shape, 0) {
		return nil
	}
	bytes := v.ElementSize
	for _, length := range v.Shape {
		if length > math.MaxInt/bytes {
			return errors.Errorf("its shape, %v, is too large", v.Shape)
		}
		bytes *= length
	}
	if v.Data == nil || v.Packed == nil {
		return errors.New("it has elements, but an address of NULL")
	}
	return nil
}

// Clone returns a copy that shares no slice with v.
func (v *View) Clone() View {
	other := *v
	other.Shape, other.Strides = slices.Clone(v.Shape), slices.Clone(v.Strides)
	return other
}

// PackInputs copies the views that a call reads to their packed memory.
func PackInputs(views []View) {
	for i := range views {
		if v := &views[i]; v.Input {
			copyElements(v.Packed, v.Data, v.axes(), v.ElementSize)
			v.invertPacked()
		}
	}
}

// UnpackOutputs copies a call's results from packed memory to the views that it writes.
func UnpackOutputs(views []View) {
	for i := range views {
		if v := &views[i]; v.Output {
			v.invertPacked()
			copyElements(v.Data, v.Packed, reversed(v.axes()), v.ElementSize)
		}
	}
}

// axes describes the copy from Data to Packed, outermost axis first. Axes that follow each other in Data become one.
func (v *View) axes() []axis {
	axes := []axis{{length: 1, to: v.ElementSize, from: v.ElementSize}}
	for i, length := range slices.Backward(v.Shape) {
		inner := &axes[len(axes)-1]
		next := axis{length: length, to: inner.to * inner.length, from: v.Strides[i] * v.ElementSize}
		switch {
		case length == 1:
		case inner.length == 1:
			*inner = next
		case next.from == inner.from*inner.length:
			inner.length *= length
		default:
			axes = append(axes, next)
		}
	}
	slices.Reverse(axes)
	return axes
}

func (v *View) invertPacked() {
	if v.Invert == [largestElement]byte{} {
		return
	}
	bytes := v.ElementSize
	for _, length := range v.Shape {
		bytes *= length
	}
	packed := unsafe.Slice((*byte)(v.Packed), bytes)
	for offset, bits := range v.Invert[:v.ElementSize] {
		for i := offset; bits != 0 && i < bytes; i += v.ElementSize {
			packed[i] ^= bits
		}
	}
}
