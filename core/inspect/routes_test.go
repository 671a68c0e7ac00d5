package inspect

import (
	"strings"
	"testing"
)

// Inside a host, GPUs reach each other's memory.
func TestRoutesSayThatOnlyDataBetweenHostsIsStaged(t *testing.T) {
	r, err := Route(mixed, 2)
	if err != nil {
		t.Fatal(err)
	}
	_, note, _ := strings.Cut(r.String(), "between hosts. ")
	if !strings.Contains(note, "through pinned host memory") {
		t.Errorf("the routes are:\n%v", r)
	}
}
