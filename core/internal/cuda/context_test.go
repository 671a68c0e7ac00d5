package cuda

import (
	"errors"
	"slices"
	"testing"
)

func TestMachineCodeIsTriedBeforePTX(t *testing.T) {
	image := Image{PTX: "ptx", Cubin: func(sm int) []byte { return map[int][]byte{90: []byte("cubin")}[sm] }}
	noBinary, badPTX := errors.New("no binary for the GPU"), errors.New("invalid PTX")
	for name, c := range map[string]struct {
		sm       int
		refusals map[string]error
		tried    []string
		err      error
	}{
		"it fits":          {90, nil, []string{"cubin"}, nil},
		"there is none":    {75, nil, []string{"ptx"}, nil},
		"it is refused":    {90, map[string]error{"cubin": noBinary}, []string{"cubin", "ptx"}, nil},
		"both are refused": {90, map[string]error{"cubin": noBinary, "ptx": badPTX}, []string{"cubin", "ptx"}, badPTX},
	} {
		var tried []string
		module, _, err := image.load(c.sm, func(code string) (Module, []Function, error) {
			tried = append(tried, code)
			return Module(len(tried)), nil, c.refusals[code]
		})
		if !slices.Equal(tried, c.tried) || !errors.Is(err, c.err) || int(module) != len(c.tried) {
			t.Errorf("%s: tried %v, and got module %d and error %v", name, tried, module, err)
		}
	}
}
