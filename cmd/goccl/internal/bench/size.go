package bench

import (
	"fmt"
	"regexp"
	"strconv"
	"strings"

	"github.com/pkg/errors"

	"goccl/cmd/goccl/internal/units"
)

const maxSize = 1 << 40

var rangePattern = regexp.MustCompile(`^(.+?)(?:\.\.|-|:)(\s*\d.*?)(?:[x:*](\d+))?$`)

// parseSizes reads sizes such as "4K" and "1.5MiB", and ranges such as "8..1M" (doubling) and "8..1Mx8". A range always
// includes both of its ends.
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

// parseSize reads one size, and reports whether the benchmark can run it.
func parseSize(text string) (int64, bool) {
	size, err := units.ParseSize(text)
	return size, err == nil && size >= 1 && size <= maxSize
}

// formatSize uses the largest unit that divides the size.
func formatSize(size int64) string {
	names := []string{"B", "KiB", "MiB", "GiB", "TiB"}
	for size%1024 == 0 && len(names) > 1 {
		size, names = size/1024, names[1:]
	}
	return fmt.Sprint(size, " ", names[0])
}
