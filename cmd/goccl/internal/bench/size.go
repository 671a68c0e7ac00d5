package bench

import (
	"fmt"
	"math"
	"regexp"
	"strconv"
	"strings"

	"github.com/pkg/errors"
)

const maxSize = 1 << 40

var (
	sizePattern  = regexp.MustCompile(`^(\d+(?:\.\d+)?) *(?:([kmgt])i?)?b?$`)
	rangePattern = regexp.MustCompile(`^(.+?)(?:\.\.|-|:)(.+?)(?:[x:*](\d+))?$`)
)

// parseSizes reads sizes such as "4K" and "1.5MiB", and ranges such as "8..1M" (doubling) and "8..1Mx8". Units are
// powers of 1024, as in nccl-tests. A range always includes both of its ends.
func parseSizes(texts []string) ([]int64, error) {
	var sizes []int64
	for _, text := range texts {
		ends := rangePattern.FindStringSubmatch(strings.ToLower(strings.TrimSpace(text)))
		if ends == nil {
			ends = []string{text, text, text, ""}
		}
		first, firstOK := parseSize(ends[1])
		last, lastOK := parseSize(ends[2])
		if !firstOK || !lastOK {
			return nil, errors.Errorf("--size %q: want 1 byte to 1 TiB, such as 4096, 4K or 4KiB, or a range such as "+
				"8..1M or 8..1Mx4", text)
		}
		factor := int64(2)
		if ends[3] != "" {
			factor, _ = strconv.ParseInt(ends[3], 10, 20) // too large a factor gives the largest
		}
		if factor < 2 || first > last {
			return nil, errors.Errorf("--size %q: a range goes upward, by a factor of 2 or more", text)
		}
		for size := first; size < last; size *= factor {
			sizes = append(sizes, size)
		}
		sizes = append(sizes, last)
	}
	return sizes, nil
}

func parseSize(text string) (int64, bool) {
	parts := sizePattern.FindStringSubmatch(strings.ToLower(strings.TrimSpace(text)))
	if parts == nil {
		return 0, false
	}
	size, err := strconv.ParseFloat(parts[1], 64)
	if parts[2] != "" {
		size = math.Ldexp(size, 10*(1+strings.Index("kmgt", parts[2])))
	}
	return int64(size), err == nil && size >= 1 && size <= maxSize
}

// formatSize uses the largest unit that divides the size.
func formatSize(size int64) string {
	units := []string{"B", "KiB", "MiB", "GiB", "TiB"}
	for size%1024 == 0 && len(units) > 1 {
		size, units = size/1024, units[1:]
	}
	return fmt.Sprint(size, " ", units[0])
}
