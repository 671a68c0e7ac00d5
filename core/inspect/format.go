package inspect

import (
	"encoding/json"
	"io"
	"strconv"
	"strings"
	"text/tabwriter"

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
