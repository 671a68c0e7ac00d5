package config

import (
	"slices"
	"strings"

	"github.com/pkg/errors"
)

// Verbosity is how much is logged. Warnings always are.
type Verbosity int

// The levels of verbosity.
const (
	Warn Verbosity = iota
	Info
	Trace
)

func (v *Verbosity) parse(text string) error {
	switch word := strings.ToLower(text); {
	case slices.Contains(wordsForOff, word), slices.Contains([]string{"0", "version", "attn", "error", "warn", "warning"}, word):
		*v = Warn
	case slices.Contains([]string{"info", "abort", "1", "true", "on", "yes"}, word):
		*v = Info
	case word == "trace", word == "debug":
		*v = Trace
	default:
		return errors.New("expected WARN, INFO or TRACE")
	}
	return nil
}

// Subsystems is a set of logger names. The zero value holds them all.
type Subsystems struct {
	names []string
	only  bool // the set holds only names; otherwise it holds everything else
}

// Has reports whether the set holds the upper-case name.
func (s Subsystems) Has(name string) bool { return slices.Contains(s.names, name) == s.only }

// parse accepts any well-formed name, since each release of NCCL adds subsystems.
func (s *Subsystems) parse(text string) error {
	names, negated := splitList(strings.ToUpper(text))
	for _, name := range names {
		if strings.Trim(name, "ABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_") != "" {
			return errors.Errorf("%q is not a subsystem; expected a list such as INIT,COLL", name)
		}
	}
	*s = Subsystems{names: names, only: !negated}
	if slices.Contains(names, "ALL") {
		*s = Subsystems{only: negated}
	}
	return nil
}
