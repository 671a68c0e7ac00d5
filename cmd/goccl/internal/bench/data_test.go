package bench

import (
	"encoding/binary"
	"math"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func TestAWrongSumIsNoticed(t *testing.T) {
	for _, bits := range []int{0, 8, 4} {
		p := newProblem(operations[0], float32Element, 3, 4000, true)
		p.data, p.bits = &dataset{name: gradients}, bits
		p = p.withInputs()
		terms := [][]byte{p.inputs[0][0], p.inputs[1][0], p.inputs[2][0]}
		got := sumOf(terms)
		if wrong := p.firstWrong(got, terms); wrong != -1 {
			t.Errorf("element %d of a right sum is refused", wrong)
		}
		if p.firstWrong(terms[0], terms) < 0 {
			t.Errorf("one rank's input passes for the sum, in %d bits", bits)
		}
		binary.LittleEndian.PutUint32(got[400:], math.MaxUint32)
		if wrong := p.firstWrong(got, terms); wrong != 100 {
			t.Errorf("element %d is blamed for an unwritten one", wrong)
		}
	}
}

func TestADirectoryOfData(t *testing.T) {
	directory := t.TempDir()
	for _, step := range []struct{ content, want string }{{"", "no file"}, {"abc", "3 bytes"}, {"\x00\x00\x80\x3f", ""}} {
		if step.content != "" {
			if err := os.WriteFile(filepath.Join(directory, "0.f32"), []byte(step.content), 0o600); err != nil {
				t.Fatal(err)
			}
		}
		d, err := openDataset(directory)
		if step.want != "" {
			if err == nil || !strings.Contains(err.Error(), step.want) {
				t.Errorf("got %v, want %q", err, step.want)
			}
		} else if got := d.block(newProblem(operations[0], named(t, "bf16", elements), 2, 4, true), 1, 0); string(got) != "\x80\x3f\x80\x3f" {
			t.Errorf("ones became %x", got)
		}
	}
}

func TestAQuantizedSumThatLacksARankIsNoticed(t *testing.T) {
	for _, bits := range []int{8, 4} {
		p := newProblem(operations[0], float32Element, 4, 40_000, true)
		p.data, p.bits = &dataset{name: gradients}, bits
		p = p.withInputs()
		terms := [][]byte{p.inputs[0][0], p.inputs[1][0], p.inputs[2][0], p.inputs[3][0]}
		if p.firstWrong(sumOf(terms[:3]), terms) < 0 {
			t.Errorf("it passes in %d bits", bits)
		}
	}
}

func sumOf(terms [][]byte) (sums []byte) {
	for at := 0; at < len(terms[0]); at += 4 {
		var sum float32
		for _, term := range terms {
			sum += math.Float32frombits(binary.LittleEndian.Uint32(term[at:]))
		}
		sums = binary.LittleEndian.AppendUint32(sums, math.Float32bits(sum))
	}
	return sums
}
