// Package units reads and writes amounts of data as data sheets do: GB is 10^9 bytes, and GiB is 2^30.
package units

import (
	"math"
	"regexp"
	"strconv"
	"strings"

	"github.com/pkg/errors"
)

const number, prefixes = `^(\d+\.?\d*(?:e\+?\d+)?|\.\d+)\s*`, "kmgtp"

var (
	sizePattern  = regexp.MustCompile(`(?i)` + number + `(?:([` + prefixes + `])(i?))?(b|bytes?)?$`)
	speedPattern = regexp.MustCompile(`(?i)` + number + `(?:([` + prefixes + `])(i?))?(b|bits?|bytes?)(/s|/sec|ps)?$`)
)

func scaled(match []string) float64 {
	value, _ := strconv.ParseFloat(match[1], 64) // only overflow is left, which gives infinity
	power, base := float64(strings.Index(prefixes, strings.ToLower(match[2]))+1), 1000.0
	if match[2] == "" {
		power = 0
	} else if match[3] != "" || match[4] == "" { // a bare K, M or G is a power of 1024, as in nccl-tests
		base = 1024
	}
	return value * math.Pow(base, power)
}

// ParseSize reads a number of bytes.
func ParseSize(text string) (int64, error) {
	if match := sizePattern.FindStringSubmatch(strings.TrimSpace(text)); match != nil && scaled(match) <= 1<<56 {
		return int64(math.Round(scaled(match))), nil
	}
	return 0, errors.Errorf("%q is not a size up to 64 PiB, such as 4096, 32MiB or 14GB", text)
}

// ParseSpeed returns bytes a second. "Gb" is bits and "GB" is bytes; "gb" could be either, and is refused.
func ParseSpeed(text string) (float64, error) {
	match := speedPattern.FindStringSubmatch(strings.TrimSpace(text))
	if match == nil || scaled(match) < 1 || scaled(match) > 1e18 {
		return 0, errors.Errorf("%q is not a speed, such as 100Gbit/s or 450GB/s", text)
	}
	switch unit := match[4]; {
	case unit == "B" || strings.HasPrefix(strings.ToLower(unit), "byte"):
		return scaled(match), nil
	case unit == "b" && match[2] == strings.ToLower(match[2]) && !strings.EqualFold(match[5], "ps"):
		return 0, errors.Errorf("%q could be bits or bytes; write it as in 100Gbit/s or 450GB/s", text)
	default:
		return scaled(match) / 8, nil
	}
}

// Size writes bytes with three significant digits.
func Size(bytes float64) string {
	units := []string{"B", "kB", "MB", "GB", "TB", "PB"}
	for bytes >= 999.5 && len(units) > 1 {
		bytes, units = bytes/1000, units[1:]
	}
	return strconv.FormatFloat(bytes, 'g', 3, 64) + " " + units[0]
}
