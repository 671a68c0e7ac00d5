package rma

import (
	"fmt"
	"os"
	"os/exec"
	"strings"
	"testing"
	"unsafe"
)

func TestLayoutsAreNVIDIAs(t *testing.T) {
	headers, dir := os.Getenv("GOCCL_TEST_NCCL_DEVICE_HEADERS"), t.TempDir()
	if headers == "" {
		t.Skip("GOCCL_TEST_NCCL_DEVICE_HEADERS names no directory with the headers of NCCL 2.28.9; `make test` sets it")
	}
	// They include CUDA's headers, for next to nothing.
	const cuda = "#pragma once\n#include <stddef.h>\n#include <stdint.h>\n#define __host__\ntypedef struct CUstream_st* cudaStream_t;\n"
	for _, name := range []string{"cuda.h", "cuda_runtime.h", "cuda_fp16.h"} {
		if err := os.WriteFile(dir+"/"+name, []byte(cuda), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	if out, err := exec.Command("c++", "-std=c++17", "-I", headers, "-I", dir, "-o", dir+"/layouts", "testdata/layouts.cpp").CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
	theirs, err := exec.Command(dir + "/layouts").Output()
	var (
		w descriptor
		c ncclComm
		e entry
	)
	ours := []uintptr{unsafe.Sizeof(w), unsafe.Offsetof(w.flat), unsafe.Offsetof(w.teamRank), unsafe.Offsetof(w.rank), unsafe.Offsetof(w.strideUnits),
		unsafe.Sizeof(c), unsafe.Offsetof(c.rank), unsafe.Offsetof(c.size), unsafe.Offsetof(c.sizeReciprocal), unsafe.Offsetof(c.teamRank),
		unsafe.Offsetof(c.teamSize), unsafe.Offsetof(c.teamSizeReciprocal), unsafe.Offsetof(c.directory), unsafe.Offsetof(c.resources),
		unsafe.Offsetof(c.inlined), unsafe.Offsetof(c.barriersAt), unsafe.Offsetof(c.barriers),
		directoryBlockBytes, entriesPerBlock * entryBytes, unsafe.Sizeof(e), unsafe.Offsetof(e.bytes), unsafe.Offsetof(e.descriptor)}
	for n := 1; n <= 70; n++ {
		ours = append(ours, uintptr(reciprocal(n)))
	}
	if err != nil || fmt.Sprint(strings.Fields(string(theirs))) != fmt.Sprint(ours) {
		t.Errorf("%v\nNVIDIA's: %s\nours:    %v", err, theirs, ours)
	}
}

func TestTeamsAreEqualRunsOfOneHost(t *testing.T) {
	for want, hosts := range map[Team][]int32{
		{0, 4}: {0, 0, 0, 0}, {2, 2}: {0, 0, 0, 0, 1, 1}, {3, 1}: {0, 1, 0, 1}, {3, 3}: {0, 0, 0, 1, 1, 1}, {0, 50}: make([]int32, 100),
	} {
		if got := TeamOf(3, hosts); got != want {
			t.Errorf("%v: got %v, want %v", hosts, got, want)
		}
	}
}

func TestAnAddressRangeUsesItsGapsAgain(t *testing.T) {
	s := addressRange{stride: 10, taken: []interval{{2, 4}, {7, 8}}}
	var got []any
	for _, bytes := range []uint64{3, 3, 2, 2, 1} {
		start, ok := s.take(bytes)
		got = append(got, map[bool]any{true: start, false: "full"}[ok])
	}
	if fmt.Sprint(got) != "[4 full 0 8 full]" {
		t.Error(got)
	}
}
