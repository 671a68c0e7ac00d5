package call

import (
	"slices"
	"unsafe"
)

// axis is one dimension of a copy between two layouts.
type axis struct {
	length   int
	to, from int // bytes between neighbouring elements
}

// reversed turns axes around, for the copy in the other direction.
func reversed(axes []axis) []axis {
	for i, a := range axes {
		axes[i].to, axes[i].from = a.from, a.to
	}
	return axes
}

// copyElements copies an array with at least one axis to another layout. It reorders axes.
func copyElements(to, from unsafe.Pointer, axes []axis, elementSize int) {
	if slices.ContainsFunc(axes, func(a axis) bool { return a.length == 0 }) {
		return
	}
	// The two inner loops take the axes along which the destination and the source are densest.
	columns, axes := takeDensest(axes, func(a axis) int { return a.to })
	rows, axes := takeDensest(axes, func(a axis) int { return a.from })
	copyPlane := planeCopier(columns, elementSize)

	var copyPlanes func(to, from unsafe.Pointer, outer []axis)
	copyPlanes = func(to, from unsafe.Pointer, outer []axis) {
		if len(outer) == 0 {
			copyPlane(to, from, rows, columns)
			return
		}
		for i := range outer[0].length {
			copyPlanes(unsafe.Add(to, i*outer[0].to), unsafe.Add(from, i*outer[0].from), outer[1:])
		}
	}
	copyPlanes(to, from, axes)
}

// takeDensest removes the axis with the shortest step. If there is none, it returns an axis of one element.
func takeDensest(axes []axis, step func(axis) int) (densest axis, rest []axis) {
	if len(axes) == 0 {
		return axis{length: 1}, nil
	}
	distance := func(a axis) int { return max(step(a), -step(a)) }
	densest = slices.MinFunc(axes, func(a, b axis) int { return distance(a) - distance(b) })
	i := slices.Index(axes, densest)
	return densest, slices.Delete(axes, i, i+1)
}

// planeCopier chooses the loop for two axes. Elements are arrays of bytes, which need no alignment.
func planeCopier(columns axis, elementSize int) func(to, from unsafe.Pointer, rows, columns axis) {
	switch {
	case columns.to == elementSize && columns.from == elementSize:
		return copyRows
	case elementSize == 1:
		return copyTiles[[1]byte]
	case elementSize == 2:
		return copyTiles[[2]byte]
	case elementSize == 4:
		return copyTiles[[4]byte]
	case elementSize == 8:
		return copyTiles[[8]byte]
	default:
		return copyTiles[[largestElement]byte]
	}
}

// copyRows is for rows that are one run of memory on both sides.
func copyRows(to, from unsafe.Pointer, rows, columns axis) {
	bytes := columns.length * columns.to
	for row := range rows.length {
		destination := unsafe.Slice((*byte)(unsafe.Add(to, row*rows.to)), bytes)
		copy(destination, unsafe.Slice((*byte)(unsafe.Add(from, row*rows.from)), bytes))
	}
}

// copyTiles works through squares that fit the first-level cache, so that a transposition uses all of a cache line
// before the line is evicted.
func copyTiles[Element any](to, from unsafe.Pointer, rows, columns axis) {
	const side = 32
	for top := 0; top < rows.length; top += side {
		for left := 0; left < columns.length; left += side {
			width := min(side, columns.length-left)
			for row := top; row < min(top+side, rows.length); row++ {
				destination := unsafe.Add(to, row*rows.to+left*columns.to)
				source := unsafe.Add(from, row*rows.from+left*columns.from)
				for i := range width {
					*(*Element)(unsafe.Add(destination, i*columns.to)) = *(*Element)(unsafe.Add(source, i*columns.from))
				}
			}
		}
	}
}
