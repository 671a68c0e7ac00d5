package trace

// #include "foreign.h"
import "C"

import (
	"sync"
	"unsafe"
)

var hasNVTX = sync.OnceValue(func() bool { return C.gocclAttachNvtx() != 0 })

// startRange starts an NVTX range. It does not use NVTX's push and pop, since a call may end on another thread.
func startRange(text string) uint64 {
	return uint64(C.gocclStartRange((*C.char)(unsafe.Pointer(&append([]byte(text), 0)[0]))))
}

func endRange(id uint64) { C.gocclEndRange(C.uint64_t(id)) }
