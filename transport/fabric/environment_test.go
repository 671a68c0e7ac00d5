package fabric

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"
)

// The stand-in shows what goccl asks for, and that a stuck provider cannot hold it. It shows nothing of how EFA behaves.
func TestWhatTheLibraryIsAsked(t *testing.T) {
	if os.Getenv("GOCCL_TEST_STAND_IN") != "" {
		if New(nil, Options{Requested: true, Adapters: "rdmap0"}).Start(3000) == nil {
			t.Error("the stand-in has opened")
		}
		fmt.Printf("left %q\n", getenv("FI_UNIVERSE_SIZE")+getenv("FI_OFI_RXM_SAR_LIMIT"))
		return
	}
	directory := t.TempDir()
	output, err := exec.Command("cc", "-shared", "-fPIC", "-o", filepath.Join(directory, "libfabric.so.1"), "testdata/stand_in.c").CombinedOutput()
	if err != nil {
		t.Fatalf("%v\n%s", err, output)
	}
	for name, c := range map[string]struct {
		env            []string
		settings, left string
	}{
		"by default":      {nil, "3000 1 0 0", ""},
		"the user's own":  {[]string{"FI_UNIVERSE_SIZE=7", "FI_EFA_FORK_SAFE=0"}, "7 0 0 0", "7"},
		"with huge pages": {[]string{"FI_EFA_USE_HUGE_PAGE=1"}, "3000 unset 0 0", ""},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
			defer cancel()
			child := exec.CommandContext(ctx, os.Args[0], "-test.run=^TestWhatTheLibraryIsAsked$")
			child.Env = slices.Concat(c.env, []string{"GOCCL_TEST_STAND_IN=1", "LD_LIBRARY_PATH=" + directory})
			want := fmt.Sprintf("settings %s\nremote 1, local 0\nhas the signal 0\nleft %q\nPASS\n", c.settings, c.left)
			if output, err := child.CombinedOutput(); err != nil || !strings.HasPrefix(string(output), want) {
				t.Errorf("%v\n%s", err, output)
			}
		})
	}
}
