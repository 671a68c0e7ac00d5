package config

import (
	"bytes"
	"fmt"
	"io"
	"os"
	"regexp"
	"slices"
	"strings"
	"unicode"

	"github.com/pkg/errors"
	textunicode "golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"goccl/core/internal/fault"
)

const maxFileSize = 1 << 20

// ReadText returns a file's text with "\n" ending each line. The file is UTF-8, unless a byte-order mark says that it is
// UTF-16. A file that has NUL bytes inside is refused.
func ReadText(path string) (string, error) {
	file, err := os.Open(path) //nolint:gosec // the user names their own file
	if err != nil {
		return "", errors.WithStack(err)
	}
	defer file.Close()
	data, err := io.ReadAll(io.LimitReader(file, maxFileSize+1))
	if err != nil {
		return "", errors.WithStack(err)
	}
	if len(data) > maxFileSize {
		return "", errors.New("the file may hold at most 1 MiB")
	}
	data, _, err = transform.Bytes(textunicode.BOMOverride(transform.Nop), data)
	if err != nil {
		return "", errors.WithStack(err)
	}
	if bytes.Contains(bytes.TrimRight(data, "\x00"), []byte{0}) {
		return "", errors.New("the file is not text; save it as UTF-8, or as UTF-16 with a byte-order mark")
	}
	return strings.NewReplacer("\r\n", "\n", "\r", "\n").Replace(string(data)), nil
}

var (
	assignment = regexp.MustCompile(`^(?i:export[\s\pZ]+)?([\w.-]+)[\s\pZ]*=(.*)$`)
	another    = regexp.MustCompile(`(?i)[\s;,](NCCL|GOCCL)_\w+=`) // a second assignment on the line
	comment    = regexp.MustCompile(`[\s\pZ]#.*`)
	quotes     = map[string]string{`"`: `"`, `'`: `'`, "“": "”", "‘": "’"}
)

// parseFile reads lines of NAME=VALUE. As in a shell, the last line for a name wins. A line that is not understood is
// an error if it mentions one of goccl's own settings. Any other is skipped with a warning, since NCCL starts with it.
func parseFile(path, text string) (map[string]value, []Note, error) {
	values := map[string]value{}
	var notes []Note
	for i, line := range strings.Split(text, "\n") {
		line = trim(line)
		if line == "" || line[0] == '#' || line[0] == ';' {
			continue
		}
		place := fmt.Sprintf("%s:%d", path, i+1)
		if match := assignment.FindStringSubmatch(line); match != nil && !another.MatchString(uncommented(match[2])) {
			if text, ok := fileValue(match[2]); ok {
				name := strings.ReplaceAll(strings.ToUpper(match[1]), "-", "_")
				if old, twice := values[name]; twice && old.text != text && isDeclared(name) {
					notes = append(notes, Note{true, fmt.Sprintf("%s sets %s again, replacing %s", place, name, old.line)})
				}
				if isOurs(name) {
					values[name] = value{text, place}
				}
				continue
			}
		}
		problem := fmt.Sprintf("%s: expected NAME=VALUE, found %.80q", place, line)
		if strings.Contains(strings.ToUpper(line), token) { // the line holds a secret
			problem = fmt.Sprintf("%s: expected %s=VALUE, alone on its line", place, token)
		}
		if mentionsSetting(line, "GOCCL_") {
			return nil, nil, fault.New(fault.InvalidArgument, "%s", problem)
		}
		// A file with many bad lines is the wrong file altogether, so only the first few are reported.
		if len(notes) < 10 || mentionsSetting(line, "NCCL_") {
			notes = append(notes, Note{true, problem + "; the line is skipped"})
		}
	}
	return values, notes, nil
}

// mentionsSetting reports whether a line has the name of a declared setting that starts with prefix.
func mentionsSetting(line, prefix string) bool {
	line = strings.ToUpper(line)
	return slices.ContainsFunc(declared, func(d setting) bool { return strings.HasPrefix(d.name, prefix) && strings.Contains(line, d.name) })
}

// fileValue takes the quotes and the comment off the text that follows "=". It reports false if a quote is not closed, or
// anything but a comment follows it.
func fileValue(text string) (string, bool) {
	for opening, closing := range quotes {
		if rest, quoted := strings.CutPrefix(trim(text), opening); quoted {
			inside, after, closed := strings.Cut(rest, closing)
			after = trim(after)
			return trim(inside), closed && (after == "" || after[0] == '#')
		}
	}
	return trim(uncommented(text)), true
}

func uncommented(text string) string { return comment.ReplaceAllString(text, "") }

// unquote cleans a value from the environment, where an env file leaves its quotes and carriage returns.
func unquote(text string) string {
	text = trim(text)
	for opening, closing := range quotes {
		if rest, quoted := strings.CutPrefix(text, opening); quoted && strings.HasSuffix(rest, closing) {
			return trim(strings.TrimSuffix(rest, closing))
		}
	}
	return text
}

// trim drops spaces and what cannot be seen, such as a byte-order mark.
func trim(text string) string {
	return strings.TrimFunc(text, func(r rune) bool { return unicode.IsSpace(r) || unicode.In(r, unicode.Cf, unicode.Cc) })
}
