package config

import (
	"fmt"
	"maps"
	"slices"
	"strings"
)

func indexOf(name string) int {
	return slices.IndexFunc(declared, func(d setting) bool { return d.name == name })
}

func isDeclared(name string) bool { return indexOf(name) >= 0 }

// describeGiven makes a note for each variable that the user set, which says whether goccl uses it.
func describeGiven(given map[string]value) (notes []Note) {
	for _, name := range slices.Sorted(maps.Keys(given)) {
		v := given[name]
		switch i := indexOf(name); {
		case i >= 0 && declared[i].parse == nil && v.line != "":
			notes = append(notes, Note{true, name + v.where() + " is ignored: it works only in the environment"})
		case name == token:
			notes = append(notes, Note{false, name + " is set" + v.where()})
		case i >= 0:
			notes = append(notes, Note{false, name + "=" + v.text + v.where()})
		case strings.HasPrefix(name, "GOCCL_TEST_"): // how tests talk to their own processes
		case strings.HasPrefix(strings.ToUpper(name), "GOCCL_"), isDeclared(strings.ToUpper(name)):
			notes = append(notes, Note{true,
				fmt.Sprintf("%s%s is not a setting; the nearest is %s", name, v.where(), nearest(name))})
		default:
			notes = append(notes, Note{false, name + v.where() + " is set, but goccl does not use it"})
		}
	}
	return notes
}

// nearest returns the setting whose name is most like a misspelt one.
func nearest(name string) string {
	name = strings.ToUpper(name)
	return slices.MinFunc(declared, func(a, b setting) int { return editDistance(name, a.name) - editDistance(name, b.name) }).name
}

// editDistance is the Levenshtein distance.
func editDistance(a, b string) int {
	row := make([]int, len(b)+1)
	for j := range row {
		row[j] = j
	}
	for i := range len(a) {
		diagonal := row[0]
		row[0] = i + 1
		for j := range len(b) {
			if a[i] != b[j] {
				diagonal++
			}
			diagonal, row[j+1] = row[j+1], min(diagonal, row[j]+1, row[j+1]+1)
		}
	}
	return row[len(b)]
}
