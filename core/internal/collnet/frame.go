package collnet

import (
	"runtime"
	"slices"
	"unsafe"

	"goccl/core/internal/host"
	"goccl/core/internal/plan"
	"goccl/core/internal/reduce"
	"goccl/transport"
)

type frameKind uint8

const (
	tileFrame      frameKind = iota // an input, or a result
	mismatchFrame                   // in place of a result; Call is that of another member, who has sent something else
	heartbeatFrame                  // the server lives, though it has no result yet
	paceFrame                       // from a member: Index is the most bytes a second that the server should send it
	endFrame                        // the sender will send no more
)

// position identifies a tile.
type position struct {
	Lane  uint32
	Index uint64
}

// head precedes each payload. Its fields are exported for encoding/binary.
type head struct {
	position
	Call       transport.Header
	Count      uint32 // elements
	Length     uint32 // of the payload as it travels
	Member     uint32 // whose Call a mismatchFrame has
	Kind       frameKind
	Type       reduce.Type
	Op         reduce.Op
	Partial    bool
	Compressed bool
}

// frame is never changed once it has been made, so goroutines share it freely.
type frame struct {
	head
	payload []byte
}

func inputOf(t host.Tile, index uint64) *frame {
	h := head{position: position{uint32(t.Lane), index}, Call: t.Call, Count: uint32(t.Count), Type: t.Type, Op: t.Op, Partial: t.Partial}
	return &frame{h, t.Data}
}

// bytes is the size of the payload that the head describes.
func (h *head) bytes() int {
	if h.Partial {
		return int(h.Count) * reduce.Accumulator(h.Type).Size()
	}
	return int(h.Count) * h.Type.Size()
}

func (h *head) isValid() bool {
	return h.Kind <= endFrame && h.Lane < plan.MostLanes && reduce.Defined(h.Type, h.Op) && h.bytes() <= transport.SlotSize &&
		int(h.Length) <= h.bytes()
}

// sum is the server's step of the schedule. It takes each member's input of one tile, and returns each member's answer.
func sum(inputs []*frame, ranks int) (answers []*frame) {
	first := inputs[0]
	differs := func(f *frame) bool {
		return f.Call != first.Call || f.Count != first.Count || f.Type != first.Type || f.Op != first.Op
	}
	if other := slices.IndexFunc(inputs, differs); other >= 0 {
		for _, f := range inputs {
			blamed := other
			if differs(f) {
				blamed = 0
			}
			answers = append(answers, &frame{head: head{position: f.position, Kind: mismatchFrame, Member: uint32(blamed), Call: inputs[blamed].Call}})
		}
		return answers
	}
	result := &frame{head: head{position: first.position, Call: first.Call, Count: first.Count, Type: first.Type, Op: first.Op}}
	result.payload = make([]byte, result.bytes())
	address := func(f *frame) uintptr { return uintptr(unsafe.Pointer(unsafe.SliceData(f.payload))) }
	job := reduce.Job{Type: first.Type, Op: first.Op, Final: true, Count: int(first.Count), Ranks: ranks, Destinations: []uintptr{address(result)}}
	for _, f := range inputs {
		job.Sources = append(job.Sources, reduce.Source{Addr: address(f), Partial: f.Partial})
	}
	job.Run()
	runtime.KeepAlive(inputs)
	return slices.Repeat([]*frame{result}, len(inputs))
}
