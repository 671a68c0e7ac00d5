package config

import (
	"strconv"

	"github.com/pkg/errors"
)

// Peers is the settings of kernels that run over other GPUs' memory. It holds no pointers, so ranks can share it.
type Peers struct {
	Forced                   bool // even if ranks share a GPU
	InPlace                  bool
	Proto                    Proto
	MinChannels, MaxChannels int // 0 is not set
}

var protocols = []string{"simple", "ll", "ll128"}

const allProtocols = 1<<3 - 1

// Proto is NCCL_PROTO. The zero value allows everything.
type Proto struct {
	banned [len(collectives) + 1]uint8 // the last is for the collectives that cannot be named
}

// Banned has a bit for each of Simple, LL and LL128 that the user ruled out for a collective, named in any case.
func (p Proto) Banned(collective string) uint8 {
	if i := collectiveIndex(collective); i >= 0 {
		return p.banned[i]
	}
	return p.banned[len(collectives)]
}

func (p *Proto) parse(text string) error {
	return parseEntries(text, p.banned[:], func(list string) (uint8, error) {
		names, negated := splitList(list)
		named, err := bitsOf[uint8](names, protocols)
		if !negated {
			named ^= allProtocols
		}
		if err == nil && named == allProtocols {
			err = errors.New("an entry leaves no protocol")
		}
		return named, err
	})
}

// parseChannels reads a number of channels. Zero or less means no bound.
func parseChannels(into *int, text string) error {
	count, err := strconv.ParseInt(text, 0, 32)
	if err != nil {
		return errors.New("expected a whole number")
	}
	*into = max(int(count), 0)
	return nil
}
