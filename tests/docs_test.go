package tests

import (
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
)

func read(t *testing.T, path string) string {
	t.Helper()
	text, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	return string(text)
}

func pages() []string {
	top, _ := filepath.Glob("../*.md")
	manual, _ := filepath.Glob("../docs/*/*.md")
	return append(top, manual...)
}

func matches(pattern, text string) (found []string) {
	for _, match := range regexp.MustCompile(pattern).FindAllStringSubmatch(text, -1) {
		found = append(found, match[1])
	}
	return found
}

func TestTheDocsNameWhatExists(t *testing.T) {
	makefiles, _ := filepath.Glob("../mk/*.mk")
	var targets []string
	for _, path := range append(makefiles, "../Makefile") {
		targets = append(targets, matches(`(?m)^([a-z-]+):`, read(t, path))...)
	}
	for _, page := range pages() {
		text := read(t, page)
		for _, target := range matches("(?m)(?:^|`)make ([a-z-]+)(?:`|$| +[#A-Z])", text) {
			if !slices.Contains(targets, target) {
				t.Errorf("%s: there is no `make %s`", page, target)
			}
		}
		for _, path := range matches("`((?:examples|core|transport|tests|cmd|capi|benchmarks)/[\\w/.]+)`", text) {
			if _, err := os.Stat("../" + path); err != nil {
				t.Errorf("%s: %v", page, err)
			}
		}
		for _, link := range matches(`\]\(([^):]+)\)`, text) {
			path, anchor, _ := strings.Cut(link, "#")
			linked := text
			path = filepath.Join(filepath.Dir(page), path)
			if strings.HasSuffix(path, ".md") {
				linked = read(t, path)
			} else if _, err := os.Stat(path); err != nil {
				t.Errorf("%s: %v", page, err)
			}
			if anchor != "" && !slices.ContainsFunc(matches(`(?m)^#+ (.*)`, linked), func(heading string) bool {
				return anchor == strings.ReplaceAll(regexp.MustCompile(`[^\w -]`).ReplaceAllString(strings.ToLower(heading), ""), " ", "-")
			}) {
				t.Errorf("%s: %s has no such heading", page, link)
			}
		}
	}
}

func TestTheCheckerProvesTheContributorsExample(t *testing.T) {
	guide, directory := read(t, "../CONTRIBUTING.md"), t.TempDir()
	table, _ := filepath.Abs("../core/internal/plan/algorithms.go")
	const before = "\t{call.Reduce,"
	edited := strings.Replace(read(t, table), before, matches("`({call\\..*})`", guide)[0]+",\n"+before, 1) + matches("(?s)```go\n(.*?)```", guide)[0]
	overlay, _ := json.Marshal(map[string]any{"Replace": map[string]string{table: directory + "/algorithms.go"}})
	for name, text := range map[string]string{"algorithms.go": edited, "overlay": string(overlay)} {
		if err := os.WriteFile(filepath.Join(directory, name), []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	out, err := exec.Command("go", "test", "-v", "-vet=off", "-overlay", directory+"/overlay", "-run", "TestEverySchedule/Broadcast/line",
		"goccl/core/internal/plan").CombinedOutput()
	if err != nil || !strings.Contains(string(out), "--- PASS: TestEverySchedule/Broadcast/line") {
		t.Errorf("%v\n%s", err, out)
	}
}
