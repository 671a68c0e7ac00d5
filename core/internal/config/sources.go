package config

/*
#include <stdlib.h>

extern char** environ;

static const char* environmentEntry(int i) { return environ ? environ[i] : NULL; }
*/
import "C"

import (
	"fmt"
	"io/fs"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/pkg/errors"
)

// value is a setting's text, and where the user wrote it.
type value struct {
	text string
	line string // such as "/etc/nccl.conf:3"; empty for the environment
}

func (v value) where() string {
	if v.line == "" {
		return ""
	}
	return " (" + v.line + ")"
}

// Getenv reads a variable that is not a setting.
func Getenv(name string) string { return environment()[name] }

// environment reads C's environment, as getenv does. Go's is a copy that misses the host's later changes.
func environment() map[string]string {
	variables := map[string]string{}
	for i := C.int(0); ; i++ {
		entry := C.environmentEntry(i)
		if entry == nil {
			return variables
		}
		name, text, _ := strings.Cut(C.GoString(entry), "=")
		if _, seen := variables[name]; !seen {
			variables[name] = text
		}
	}
}

func isOurs(name string) bool {
	name = strings.ToUpper(name)
	return strings.HasPrefix(name, "NCCL_") || strings.HasPrefix(name, "GOCCL_")
}

// readSources returns the value of every NCCL_* and GOCCL_* variable, from the first source that has it. An empty value counts
// as unset.
func readSources(systemFile string) (map[string]value, []Note, error) {
	env := environment()
	given := map[string]value{}
	for name, text := range env {
		text = unquote(text)
		if isOurs(name) && text != "" {
			given[name] = value{text: text}
		}
	}

	named := given[confFile].text
	paths := []string{systemFile}
	if path := userFile(named, env["HOME"]); path != "" {
		paths = []string{path, systemFile}
	}

	var notes []Note
	for i, path := range paths {
		text, err := ReadText(path)
		switch {
		case err == nil:
		case i == 0 && named != "":
			notes = append(notes, Note{true, fmt.Sprintf("%s=%q: %v; it is ignored", confFile, named, err)})
		case !errors.Is(err, fs.ErrNotExist) && !errors.Is(err, syscall.ENOTDIR):
			// A home that belongs to another user is ordinary in a container.
			notes = append(notes, Note{!errors.Is(err, fs.ErrPermission), fmt.Sprintf("skipped %s: %v", path, err)})
		}
		values, fileNotes, err := parseFile(path, text)
		if err != nil {
			return nil, nil, err
		}
		notes = append(notes, fileNotes...)
		for name, v := range values {
			if _, taken := given[name]; !taken && v.text != "" {
				given[name] = v
			}
		}
	}
	return given, notes, nil
}

// userFile returns the path of the user's own file of settings. It is empty if they name none and have no home directory.
func userFile(named, home string) string {
	switch {
	case home == "":
		return named
	case named == "":
		return filepath.Join(home, ".nccl.conf")
	case strings.HasPrefix(named, "~/"):
		return filepath.Join(home, named[2:])
	default:
		return named
	}
}
