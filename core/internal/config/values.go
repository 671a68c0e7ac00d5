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

func (s *Settings) parseTimeout(text string) error {
	s.TimeoutSet = true
	return parseSeconds(&s.Timeout, text)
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

// verbatim returns the parser of a setting that takes any text.
func verbatim(field func(*Settings) *string) func(*Settings, string) error {
	return func(s *Settings, text string) error {
		*field(s) = text
		return nil
	}
}

// splitList reads "[^]a,b".
func splitList(text string) (words []string, negated bool) {
	text, negated = strings.CutPrefix(strings.TrimSpace(text), "^")
	return strings.Fields(strings.ReplaceAll(text, ",", " ")), negated
}

func parseSwitch(into *bool, text string) error {
	switch word := strings.ToLower(text); {
	case word == "0", slices.Contains(wordsForOff, word):
		*into = false
	case slices.Contains([]string{"1", "true", "on", "yes"}, word):
		*into = true
	default:
		return errors.New("expected 1 or 0")
	}
	return nil
}

// parseCount takes NCCL's negative values, which ask for the default, as 0.
func parseCount(into *int, text string) error {
	count, err := strconv.ParseInt(text, 10, 16)
	if strings.HasPrefix(strings.ToLower(text), "0x") {
		count, err = strconv.ParseInt(text, 0, 16)
	}
	if err != nil {
		return errors.New("expected a small whole number")
	}
	*into = max(int(count), 0)
	return nil
}
