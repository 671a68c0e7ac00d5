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

// scaled applies the prefix, such as K or Gi, to the number in a match of sizePattern or speedPattern.
func scaled(match []string) float64 {
	value, _ := strconv.ParseFloat(match[1], 64) // It can fail only by overflow, which gives infinity.
	prefix, binary, unit := strings.ToLower(match[2]), match[3] != "", match[4]
	if prefix == "" {
		return value
	}
	base := 1000.0
	if binary || unit == "" { // A bare K, M or G is a power of 1024, as in nccl-tests.
		base = 1024
	}
	return value * math.Pow(base, float64(strings.Index(prefixes, prefix)+1))
}

// ParseSize reads a size, and rounds it to whole bytes. It refuses a fraction of one byte.
func ParseSize(text string) (int64, error) {
	if match := sizePattern.FindStringSubmatch(strings.TrimSpace(text)); match != nil {
		size := scaled(match)
		if size == 0 || size >= 1 && size <= 1<<56 {
			return int64(math.Round(size)), nil
		}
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
