package bench

// This file checks results on a dataset. Libraries add in different orders, so a sum of floats need only be close.

import (
	"bytes"
	"encoding/binary"
	"encoding/hex"
	"math"
	"slices"

	"github.com/pkg/errors"
)

// regionBytes is the most that one command of a worker carries.
const regionBytes = 128 << 10

// withInputs returns the problem with a new round's data.
func (p problem) withInputs() problem {
	p.inputs = make([][][]byte, p.ranks)
	for rank := range p.inputs {
		for block := range int(p.blocks(p.op.splitSend)) {
			p.inputs[rank] = append(p.inputs[rank], p.data.block(p, rank, block))
		}
	}
	return p
}

// regionsOf cuts data that does not repeat.
func regionsOf(offset int64, data []byte) (list []region) {
	for part := range slices.Chunk(data, regionBytes) {
		list, offset = append(list, region{offset, int64(len(part)), part}), offset+int64(len(part))
	}
	return list
}

func (p problem) checkOnDataset(w *worker, rank int) error {
	if p.op.rootReceives && rank != root {
		return nil
	}
	_, recv, _ := p.layout(rank)
	for block := range p.blocks(p.op.splitRecv) {
		fromRank, fromBlock := p.op.origin(rank, int(block), p.ranks)
		for at := int64(0); at < p.blockBytes(); at += regionBytes {
			length := min(p.blockBytes()-at, regionBytes)
			text, err := w.ask("read", recv+block*p.blockBytes()+at, length)
			if err != nil {
				return err
			}
			var terms [][]byte
			for other := range p.ranks {
				if fromRank == everyRank || fromRank == other {
					terms = append(terms, p.inputs[other][fromBlock][at:at+length])
				}
			}
			got, _ := hex.DecodeString(text)
			if wrong := p.firstWrong(got, terms); wrong >= 0 {
				return errors.Errorf("wrong result: element %d differs", (block*p.blockBytes()+at)/p.element.width+int64(wrong))
			}
		}
	}
	return nil
}

// firstWrong returns the index of an element that is not the sum of the terms, or -1.
func (p problem) firstWrong(got []byte, terms [][]byte) int {
	width := int(p.element.width)
	if len(got) != len(terms[0]) {
		return 0
	}
	if !p.op.reduces() && bytes.Equal(got, terms[0]) {
		return -1
	}
	word := func(data []byte, i int) uint64 {
		var bytes [8]byte
		copy(bytes[:], data[i*width:][:width])
		return binary.LittleEndian.Uint64(bytes[:])
	}
	value := func(data []byte, i int) float64 {
		return float64(math.Float32frombits(uint32(word(data, i) << (32 - 8*width))))
	}
	const blockLen = 64 // of a quantized call
	scales := make([]float64, len(terms))
	for i := range len(got) / width {
		if p.data.isRandom() || !p.op.reduces() {
			var sum uint64
			for _, term := range terms {
				sum += word(term, i)
			}
			if (sum-word(got, i))<<(64-8*width) != 0 {
				return i
			}
			continue
		}
		var lossy, scaleOfSum float64
		for rank := 0; p.bits != 0 && rank < len(terms); rank++ {
			if i%blockLen == 0 {
				scales[rank] = 0
				for j := i; j < min(i+blockLen, len(got)/width); j++ {
					scales[rank] = max(scales[rank], math.Abs(value(terms[rank], j)))
				}
			}
			lossy, scaleOfSum = lossy+p.mostRounded(value(terms[rank], i), scales[rank]), scaleOfSum+scales[rank]
		}
		var sum, magnitude float64
		for _, term := range terms {
			sum, magnitude = sum+value(term, i), magnitude+math.Abs(value(term, i))
		}
		if p.bits != 0 {
			lossy += p.mostRounded(math.Abs(sum)+lossy, scaleOfSum)
		}
		rounding := float64(len(terms)) * math.Ldexp(magnitude+lossy, -p.element.precision())
		if off := math.Abs(value(got, i) - sum); math.IsNaN(off) || off > rounding+lossy {
			return i
		}
	}
	return -1
}

// mostRounded bounds what a quantized call changes as it rounds x, in a block whose magnitudes are at most scale.
func (p problem) mostRounded(x, scale float64) float64 {
	if p.hasFeedback { // Earlier calls have left up to as much, of each of two roundings. They may also have made x the largest.
		p.hasFeedback = false
		return 3 * p.mostRounded(scale, scale)
	}
	if p.bits == 8 {
		return scale / 127 / 2
	}
	return math.Sqrt(math.Abs(x)*scale)/7 + scale/49/2 // half of the gap between two squares
}
