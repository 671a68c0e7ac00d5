package main

// #include "bridge.h"
import "C"

import (
	"unsafe"

	"goccl/core"
)

// These bounds are far beyond any real call. They keep a count that was never set from being read as a length.
const (
	maxViews      = 1 << 24
	maxDimensions = 1 << 10
)

// translateViews leaves the shapes and strides in the caller's memory, from which package core copies them.
func translateViews(out *core.Call, in *cCall) error {
	if in.viewCount < 0 || in.viewCount > maxViews || in.views == nil {
		return badArgument("viewCount is %d; it must be from 0 to %d, and views must not be NULL", in.viewCount, maxViews)
	}
	out.Views = make([]core.View, in.viewCount)
	for i, view := range unsafe.Slice(in.views, in.viewCount) {
		if view.dimensions < 0 || view.dimensions > maxDimensions {
			return badArgument("view %d has %d dimensions, not 0 to %d", i, view.dimensions, maxDimensions)
		}
		if view.dimensions > 0 && (view.shape == nil || view.strides == nil) {
			return badArgument("view %d has a shape or strides of NULL", i)
		}
		out.Views[i] = core.View{
			Data:        view.data,
			Packed:      view.packed,
			Shape:       unsafe.Slice((*int)(unsafe.Pointer(view.shape)), view.dimensions),
			Strides:     unsafe.Slice((*int)(unsafe.Pointer(view.strides)), view.dimensions),
			ElementSize: int(view.elementSize),
			Input:       view.input != 0,
			Output:      view.output != 0,
		}
		for j, bits := range view.invert {
			out.Views[i].Invert[j] = byte(bits)
		}
	}
	return nil
}
