package inspect

import (
	"encoding/json"
	"fmt"
	"io"
	"strconv"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/pkg/errors"
)

// Format is how a report is written.
type Format int

// The formats. Only a topology has the last two.
const (
	Text Format = iota
	JSON
	DOT
	XML
)

// schema is in every JSON document. It changes when a field is removed or changes its meaning.
const schema = 1

func writeJSON(out io.Writer, document any) error {
	encoder := json.NewEncoder(out)
	encoder.SetIndent("", "  ")
	return errors.WithStack(encoder.Encode(document))
}

// writeTable aligns rows whose cells may hold any text.
func writeTable(out io.Writer, indent string, rows [][]string) {
	var text strings.Builder
	table := tabwriter.NewWriter(&text, 0, 0, 2, ' ', 0)
	for _, row := range rows {
		for _, cell := range row {
			_, _ = io.WriteString(table, printable(cell)+"\t")
		}
		_, _ = io.WriteString(table, "\n")
	}
	_ = table.Flush() // a Builder cannot fail
	for line := range strings.Lines(text.String()) {
		_, _ = io.WriteString(out, indent+strings.TrimRight(line, " \n")+"\n")
	}
}

// printable keeps a user's text from moving the cursor.
func printable(text string) string {
	if strings.ContainsFunc(text, func(r rune) bool { return !strconv.IsGraphic(r) || r == '\ufffd' }) {
		return strconv.Quote(text)
	}
	return text
}

// size writes a number of bytes, in powers of 1024.
func size(bytes uint64) string {
	value, units := float64(bytes), strings.Fields("B KiB MiB GiB TiB PiB EiB")
	for ; value >= 1024; value /= 1024 {
		units = units[1:]
	}
	return fmt.Sprintf("%.4g %s", value, units[0])
}

func atSpeed(bytes float64) string {
	if bytes == 0 {
		return ""
	}
	return fmt.Sprintf(", %.3g Gbit/s", bytes*8/1e9)
}

// brief writes a time with three significant digits.
func brief(d time.Duration) string { return threeDigits(d).String() }

func threeDigits(d time.Duration) time.Duration {
	unit := time.Duration(1)
	for d/unit >= 1000 {
		unit *= 10
	}
	return d.Round(unit)
}
