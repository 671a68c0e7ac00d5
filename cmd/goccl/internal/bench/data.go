package bench

// This file has the data that --data chooses. The default is problem.go's small whole numbers, which any codec would shrink.

import (
	"encoding/binary"
	"math"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"

	"github.com/pkg/errors"
)

// largestWithData bounds --size, since this process holds every rank's input.
const largestWithData = 1 << 30

// A dataset makes the inputs of a problem.
type dataset struct {
	name  string
	files [][]byte // of float32, which the ranks take in turn
}

const wholeNumbers, gradients, randomBits = "whole", "gradients", "random"

// openDataset returns nil for whole numbers.
func openDataset(text string) (*dataset, error) {
	switch name := strings.ToLower(strings.TrimSpace(text)); name {
	case "", wholeNumbers:
		return nil, nil //nolint:nilnil // that is the default
	case gradients, randomBits:
		return &dataset{name: name}, nil
	}
	entries, err := os.ReadDir(text)
	if err != nil {
		return nil, errors.Wrapf(err, "--data %q: want whole, gradients, random or a directory", text)
	}
	d := &dataset{name: text}
	for _, entry := range entries {
		if filepath.Ext(entry.Name()) != ".f32" {
			continue
		}
		content, err := os.ReadFile(filepath.Join(text, entry.Name()))
		if err != nil {
			return nil, errors.Wrap(err, "--data")
		}
		if len(content) == 0 || len(content)%4 != 0 {
			return nil, errors.Errorf("--data: %q has %d bytes, which is not a run of float32", entry.Name(), len(content))
		}
		d.files = append(d.files, content)
	}
	if d.files == nil {
		return nil, errors.Errorf("--data: %q has no file whose name ends in .f32", text)
	}
	return d, nil
}

func (d *dataset) isRandom() bool { return d.name == randomBits }

func (d *dataset) check(p problem) error {
	switch {
	case p.size()*int64(p.ranks) > largestWithData:
		return errors.Errorf("--data: the ranks' buffers may have %s in all", formatSize(largestWithData))
	case d.isRandom() && p.op.reduces() && p.element.isFloat():
		return errors.New("--data random: sums of random bits need an integer --type")
	case !d.isRandom() && p.element.exponent != 8:
		return errors.New("--data: gradients need a --type of float32 or bfloat16")
	}
	return nil
}

// block makes one block of a rank's input.
func (d *dataset) block(p problem, rank, block int) []byte {
	data, random := make([]byte, 0, p.blockBytes()+8), rand.New(rand.NewPCG(p.seed, uint64(rank)<<32|uint64(block)))
	if d.isRandom() {
		for int64(len(data)) < p.blockBytes() {
			data = binary.LittleEndian.AppendUint64(data, random.Uint64())
		}
		return data[:p.blockBytes()]
	}
	next := likeGradients(random)
	if d.files != nil {
		file := d.files[rank%len(d.files)]
		at := 4 * (int(p.count)*block + int(p.seed%maxRounds)) // Each round has other values in each place.
		next = func() float32 {
			at = (at + 4) % len(file)
			return math.Float32frombits(binary.LittleEndian.Uint32(file[at:]))
		}
	}
	for range p.count {
		bits := math.Float32bits(next())
		if p.element.width == 4 {
			data = binary.LittleEndian.AppendUint32(data, bits)
		} else {
			data = binary.LittleEndian.AppendUint16(data, uint16((bits+0x7fff+bits>>16&1)>>16)) // to nearest, with ties to even
		}
	}
	return data
}

// likeGradients gives normal values, whose scale differs from one row of a matrix to the next.
func likeGradients(random *rand.Rand) func() float32 {
	const rowLen, usualScale, spread = 768, 1e-3, 0.7
	var scale float64
	made := 0
	return func() float32 {
		if made%rowLen == 0 {
			scale = usualScale * math.Exp(spread*random.NormFloat64())
		}
		made++
		return float32(scale * random.NormFloat64())
	}
}
