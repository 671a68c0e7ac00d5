package config

import (
	"slices"
	"strconv"
	"strings"

	"github.com/pkg/errors"
)

// Level is how far apart two devices are.
type Level uint8

// The levels, nearest first.
const (
	LOC Level = iota // the same device
	NVL              // NVLink
	PIX              // one bridge
	PXB              // a bridge further up
	PHB              // one CPU
	SYS              // two CPUs
)

var levelNames = []string{"LOC", "NVL", "PIX", "PXB", "PHB", "SYS"}

func (l Level) String() string { return levelNames[l] }

// levelOfNumber reads NCCL's old way to write a level.
func levelOfNumber(number uint64) Level { return []Level{LOC, PIX, PXB, PHB, SYS}[min(number, 4)] }

// otherLevels has NCCL's other ways to write a level. Its levels that lie between goccl's are rounded down, and -1 and -2 ask
// for the default.
var otherLevels = map[string]Level{"NVB": NVL, "C2C": NVL, "P2C": PXB, "PXN": PXB, "NET": SYS, "DIS": SYS, "-1": PXB, "-2": PXB}

// parse takes a level's name, one of NCCL's old numbers, or one of otherLevels.
func (l *Level) parse(text string) error {
	word := strings.ToUpper(text)
	if number, err := strconv.ParseUint(word, 10, 16); err == nil {
		*l = levelOfNumber(number)
		return nil
	}
	if i := slices.Index(levelNames, word); i >= 0 {
		*l = Level(i)
		return nil
	}
	level, known := otherLevels[word]
	if !known {
		return errors.New("expected one of " + strings.Join(levelNames, ", "))
	}
	*l = level
	return nil
}

// Routing is the settings that routes between GPUs follow.
type Routing struct {
	PeerLevel   Level // the farthest GPUs that may reach each other's memory
	DirectLevel Level // the farthest adapter that may reach a GPU's
	NoPXN       bool
}
