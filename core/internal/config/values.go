package config

import (
	"math"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/pkg/errors"
)

var (
	numberAndUnit = regexp.MustCompile(`^\+?((?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)\s*([a-z]*)$`)
	// There is no "m": people type it for minutes, milliseconds and millions.
	units = map[string]time.Duration{
		"": time.Second, "s": time.Second, "sec": time.Second, "secs": time.Second, "second": time.Second,
		"seconds": time.Second, "ms": time.Millisecond, "min": time.Minute, "mins": time.Minute,
		"minute": time.Minute, "minutes": time.Minute, "h": time.Hour, "hour": time.Hour, "hours": time.Hour,
	}
	wordsForOff = []string{"off", "none", "never", "false", "no"}
)

// forever stands in for longer times. It can be added to the present without overflow.
const forever = 50 * 365 * 24 * time.Hour

func parseSeconds(into *time.Duration, text string) error {
	text = strings.ToLower(text)
	if slices.Contains(wordsForOff, text) {
		*into = 0
		return nil
	}
	match := numberAndUnit.FindStringSubmatch(text)
	if match == nil || units[match[2]] == 0 {
		return errors.New("expected seconds, such as 30 or 0.5, or a time such as 500ms, 10min or 2h")
	}
	number, _ := strconv.ParseFloat(match[1], 64) // only overflow is left, which gives infinity
	nanoseconds := math.Round(number * float64(units[match[2]]))
	if number > 0 {
		nanoseconds = max(nanoseconds, 1) // 0 means off
	}
	*into = time.Duration(min(nanoseconds, float64(forever)))
	return nil
}

func parsePositiveSeconds(into *time.Duration, text string) error {
	if err := parseSeconds(into, text); err != nil {
		return err
	}
	if *into == 0 {
		return errors.New("this limit cannot be turned off; give a number of seconds above 0")
	}
	return nil
}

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
	only  bool // the set is names, rather than everything else
}

// Has reports whether the set holds the upper-case name.
func (s Subsystems) Has(name string) bool { return slices.Contains(s.names, name) == s.only }

// Any name is accepted, since each release of NCCL has more of them.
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

// splitList reads "[^]a,b".
func splitList(text string) (words []string, negated bool) {
	text, negated = strings.CutPrefix(strings.TrimSpace(text), "^")
	return strings.Fields(strings.ReplaceAll(text, ",", " ")), negated
}
