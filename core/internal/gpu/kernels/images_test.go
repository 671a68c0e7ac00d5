package kernels

import (
	"bytes"
	"debug/elf"
	"encoding/binary"
	"regexp"
	"strings"
	"testing"

	"goccl/core/internal/cuda"
)

var images = map[string]cuda.Image{"kernels": Image, "peer": PeerImage, "onesided": OneSidedImage}

// architectureOf reads a cubin's ELF flags. Version 8 of NVIDIA's ABI moved the architecture to their second byte.
func architectureOf(cubin []byte) int {
	const flagsAt = 48
	flags := binary.LittleEndian.Uint32(cubin[flagsAt:])
	if cubin[elf.EI_ABIVERSION] >= 8 {
		flags >>= 8
	}
	return int(flags & 0xff)
}

func TestEachGPUGetsCurrentMachineCode(t *testing.T) {
	entry := regexp.MustCompile(`\.entry (\w+)`)
	for name, image := range images {
		entries := entry.FindAllStringSubmatch(image.PTX, -1)
		if len(entries) == 0 {
			t.Errorf("%s.ptx has no kernel", name)
		}
		for sm, want := range map[int]int{80: 80, 89: 80, 90: 90, 103: 100, 121: 120} {
			cubin := image.Cubin(sm)
			if cubin == nil {
				t.Errorf("the machine code of %s.ptx for sm_%d is stale: run make kernels", name, want)
				continue
			}
			if got := architectureOf(cubin); got != want {
				t.Errorf("%s: a GPU of sm_%d gets code for sm_%d", name, sm, got)
			}
			for _, match := range entries {
				if !bytes.Contains(cubin, []byte(".text."+match[1]+"\x00")) { // the name of its section
					t.Errorf("%s for sm_%d lacks %s", name, want, match[1])
				}
			}
		}
	}
}

func TestOtherGPUsGetNoMachineCode(t *testing.T) {
	for _, sm := range []int{70, 75, 110, 130} {
		if Image.Cubin(sm) != nil {
			t.Errorf("there is code for sm_%d", sm)
		}
	}
}

func TestStaleMachineCodeIsNotFound(t *testing.T) {
	if imageOf("kernels", PTX+"\n").Cubin(90) != nil {
		t.Error("changed PTX got the old machine code")
	}
}

// Neither ptxas nor the driver may fuse an operation that names its rounding, and they flush to zero only where the PTX says so.
func TestPTXLeavesTheAssemblerNoChoiceOfRounding(t *testing.T) {
	inexact := regexp.MustCompile(`\b(add|sub|mul)(\.sat)?\.b?f\d+|\b(fma|mad)\.\S*f\d+|\S+\.(ftz|approx|full)\b`)
	for name, image := range images {
		if found := inexact.FindString(image.PTX); found != "" {
			t.Errorf("%s.ptx has %s", name, found)
		}
	}
}

// See syncThreads in connection.h.
func TestBarriersMayBeReachedFromDifferentPlaces(t *testing.T) {
	if !strings.Contains(PeerPTX, "barrier.sync") {
		t.Error("peer.ptx has no barrier")
	}
	if other := regexp.MustCompile(`\b(bar\.(sync|red)|barrier\.(red|sync\.aligned))`).FindString(PeerPTX); other != "" {
		t.Errorf("peer.ptx has %s", other)
	}
}
