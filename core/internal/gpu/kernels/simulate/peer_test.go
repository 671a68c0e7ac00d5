package simulate

import (
	"reflect"
	"testing"

	"goccl/core/internal/gpu/kernels"
)

func TestGoAndTheKernelsAgreeOnSizes(t *testing.T) {
	for i, structure := range []any{
		new(kernels.Header), new(kernels.Credit), new(kernels.Connection), new(kernels.Status), new(kernels.MessagePlaces),
		new(kernels.MessageState), new(kernels.Report), new(kernels.Message), new(kernels.Runs), new(kernels.Step), new(kernels.Handshakes),
	} {
		if own := reflect.TypeOf(structure).Elem(); own.Size() != sizeOfStructure(i) {
			t.Errorf("%v has %d bytes in Go, and %d in C++", own, own.Size(), sizeOfStructure(i))
		}
	}
}
