package config

import (
	"encoding/binary"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"
	"unicode/utf16"

	"github.com/pkg/errors"

	"goccl/core/internal/call"
	"goccl/core/internal/fault"
	"goccl/core/internal/plan"
)

// loadWith loads from nothing but the arguments. env holds NAME=VALUE.
func loadWith(t *testing.T, userFile, systemFile string, env ...string) (Settings, error) {
	t.Helper()
	for name := range environment() {
		if isOurs(name) {
			t.Setenv(name, "")
		}
	}
	home := t.TempDir()
	t.Setenv("HOME", home)
	files := map[string]string{".nccl.conf": userFile, "system.conf": systemFile, "other": "NCCL_HOSTID=other"}
	for name, text := range files {
		if err := os.WriteFile(filepath.Join(home, name), []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	for _, entry := range env {
		name, text, _ := strings.Cut(entry, "=")
		t.Setenv(name, text)
	}
	return load(filepath.Join(home, "system.conf"))
}

func mustLoad(t *testing.T, userFile, systemFile string, env ...string) Settings {
	t.Helper()
	s, err := loadWith(t, userFile, systemFile, env...)
	if err != nil {
		t.Fatal(err)
	}
	return s
}

func wantRefusal(t *testing.T, err error, part string) {
	t.Helper()
	if !errors.Is(err, fault.InvalidArgument) || !strings.Contains(err.Error(), part) {
		t.Errorf("got %v; want an invalid argument with %q", err, part)
	}
}

func TestDefaults(t *testing.T) {
	s := mustLoad(t, "", "")
	if s.InitTimeout != 5*time.Minute || s.HeartbeatTimeout != time.Minute || s.StallWarning != 30*time.Second ||
		s.Timeout != 0 || s.TimeoutSet || s.Debug != Warn || s.Algo != (plan.Banned{}) || len(s.Notes) != 0 {
		t.Errorf("%+v", s)
	}
}

func TestPrecedence(t *testing.T) {
	user := "GOCCL_TIMEOUT=2\nGOCCL_INIT_TIMEOUT=2"
	system := "GOCCL_TIMEOUT=bad\nGOCCL_INIT_TIMEOUT=3\nGOCCL_STALL_WARNING=3"
	s := mustLoad(t, user, system, "GOCCL_TIMEOUT=1")
	if s.Timeout != time.Second || s.InitTimeout != 2*time.Second || s.StallWarning != 3*time.Second {
		t.Errorf("%+v", s)
	}
	s = mustLoad(t, user, system, "GOCCL_TIMEOUT=1", "NCCL_CONF_FILE=~/other")
	if s.HostID != "other" || s.InitTimeout != 3*time.Second {
		t.Errorf("%+v", s)
	}
}

func TestTimes(t *testing.T) {
	for text, want := range map[string]time.Duration{
		"30": 30 * time.Second, "0.25": 250 * time.Millisecond, ".5": 500 * time.Millisecond, "010": 10 * time.Second,
		" '2' \r": 2 * time.Second, "1e3": 1000 * time.Second, "500MS": 500 * time.Millisecond, "10 min": 10 * time.Minute,
		"1.5h": 90 * time.Minute, "0": 0, "Off": 0, "1e-12": 1, "1e999": forever,
	} {
		if s := mustLoad(t, "", "", "GOCCL_TIMEOUT="+text); s.Timeout != want || !s.TimeoutSet {
			t.Errorf("%q is %v; want %v", text, s.Timeout, want)
		}
	}
}

func TestABadValueNamesItsVariable(t *testing.T) {
	for _, entry := range []string{
		"GOCCL_TIMEOUT=4M", "GOCCL_TIMEOUT=true", "GOCCL_TIMEOUT=-1", "GOCCL_TIMEOUT=1,5", "GOCCL_TIMEOUT=nan",
		"GOCCL_TIMEOUT=0x10", "GOCCL_INIT_TIMEOUT=0", "GOCCL_HEARTBEAT_TIMEOUT=off", "GOCCL_TLS=2", "GOCCL_REPRODUCIBLE=maybe",
		"GOCCL_COMPRESSION=zstd",
		// NCCL does not start with these either.
		"NCCL_ALGO=rign", "NCCL_ALGO=pairwise", "NCCL_ALGO=send:ring", "NCCL_ALGO=ring;tree", "NCCL_ALGO=allreduce:", "NCCL_PROTO=LL64",
	} {
		name, text, _ := strings.Cut(entry, "=")
		_, err := loadWith(t, "", "", entry)
		wantRefusal(t, err, fmt.Sprintf("%s=%q", name, text))
		if refused := (*ValueError)(nil); !errors.As(err, &refused) || refused.Name != name {
			t.Errorf("%s gave %#v, which is no ValueError with that name", entry, err)
		}
	}
}

func utf16File(order binary.AppendByteOrder, text string) string {
	var data []byte
	for _, code := range utf16.Encode([]rune(text)) {
		data = order.AppendUint16(data, code)
	}
	return string(data)
}

func TestFilesAsPeopleTypeThem(t *testing.T) {
	for _, file := range []string{
		"NCCL_HOSTID=a#b c\nGOCCL_TIMEOUT=5",
		"\ufeffNCCL_HOSTID=a#b c\r\nGOCCL_TIMEOUT=5\r\n\x1a",
		"NCCL_HOSTID=a#b c\rGOCCL_TIMEOUT=5\r",
		"  # note\n\n\texport nccl_hostid = 'a#b c'  # note\nEXPORT Goccl_Timeout\u00a0=\u00a05 # note\nPATH=/bin\n",
		"NCCL_HOSTID=“a#b c”\nGOCCL_TIMEOUT=\"5\"\nNCCL_ALGO=\nNCCL_BUFFSIZE=4M\nNCCL_IB_DISABLE=true",
		utf16File(binary.LittleEndian, "\ufeffNCCL_HOSTID=a#b c\r\nGOCCL_TIMEOUT=5"),
		utf16File(binary.BigEndian, "\ufeffNCCL_HOSTID=a#b c\nGOCCL_TIMEOUT=5"),
	} {
		s := mustLoad(t, file, "")
		warned := slices.ContainsFunc(s.Notes, func(n Note) bool { return n.Warning })
		if s.HostID != "a#b c" || s.Timeout != 5*time.Second || warned {
			t.Errorf("%q gave %+v", file, s)
		}
	}
}

func TestAnUnclearLineIsNamed(t *testing.T) {
	for _, line := range []string{"GOCCL_TLS 1", "GOCCL_TIMEOUT=soon", "export NCCL_HOSTID=a GOCCL_TLS=1", `GOCCL_TOKEN="hush`} {
		_, err := loadWith(t, "# first\n"+line, "")
		wantRefusal(t, err, ".nccl.conf:2")
		if strings.Contains(fmt.Sprint(err), "hush") {
			t.Errorf("the token is shown: %v", err)
		}
	}
	for _, line := range []string{"NCCL_DEBUG INFO", "NCCL_DEBUG: INFO", `NCCL_HOSTID="open`, `NCCL_HOSTID="a" b`, "NCCL_DEBUG=loud",
		"export NCCL_HOSTID=a NCCL_DEBUG=INFO", "export NCCL_IB_DISABLE=1 NCCL_DEBUG=INFO"} {
		s := mustLoad(t, strings.Repeat("noise\n", 20)+line+"\nGOCCL_TIMEOUT=5", "")
		wantWarning(t, s, ".nccl.conf:21")
		if s.HostID != "" || s.Debug != Warn || s.Timeout != 5*time.Second {
			t.Errorf("%q gave %+v", line, s)
		}
	}
}

func TestNotes(t *testing.T) {
	s := mustLoad(t, "[nccl]\nGOCCL_NCCL_VERSION=22809\nNCCL_HOSTID=a\nNCCL_HOSTID=b", "",
		"GOCCL_HEARTBEET_TIMEOUT=1", "GOCCL_DEBUG=INFO", "nccl_algo=ring", "NCCL_IB_GID_INDEX=3")
	for part, warning := range map[string]bool{
		"the nearest is GOCCL_HEARTBEAT_TIMEOUT": true, "the nearest is NCCL_DEBUG": true, "the nearest is NCCL_ALGO": true,
		".nccl.conf:1: expected": true, "only in the environment": true, "sets NCCL_HOSTID again": true,
		"NCCL_IB_GID_INDEX is set": false, "NCCL_HOSTID=b": false,
	} {
		wanted := func(n Note) bool { return n.Warning == warning && strings.Contains(n.Text, part) }
		if !slices.ContainsFunc(s.Notes, wanted) {
			t.Errorf("no %q (warning: %v) in %v", part, warning, s.Notes)
		}
	}
}

func TestAlgo(t *testing.T) {
	const all = "tree ring nvls direct halving flat hierarchical"
	for text, want := range map[string][2]string{ // for allreduce and allgather
		"":                                   {all, all},
		"Ring":                               {"ring flat hierarchical", "ring flat hierarchical"},
		"tree,flat;allgather:PAT":            {"tree flat", "halving flat hierarchical"},
		" Direct , ring ; All_Reduce: tree;": {"tree flat hierarchical", "ring direct flat hierarchical"},
		"allreduce:^tree,CollNet_Direct,pat": {"ring nvls direct flat hierarchical", all},
		"allreduce:ring;allreduce:nvls":      {"nvls flat hierarchical", all},
		"hierarchical;allgather:^flat":       {"tree ring nvls direct halving hierarchical", "tree ring nvls direct halving hierarchical"},
	} {
		algo := mustLoad(t, "", "", "NCCL_ALGO="+text).Algo
		for i, collective := range []call.Kind{call.AllReduce, call.AllGather} {
			got := slices.DeleteFunc(strings.Fields(all), algo[collective].Has)
			if strings.Join(got, " ") != want[i] {
				t.Errorf("%q: %s may use %v; want %s", text, collective, got, want[i])
			}
		}
		if algo[call.AllToAll] != 0 {
			t.Errorf("%q restricts alltoall", text)
		}
	}
}

func TestSubsystems(t *testing.T) {
	for text, want := range map[string][2]bool{ // INIT and COLL
		"": {true, false}, "coll, net": {false, true}, "^init": {false, true}, "all": {true, true}, "^ALL": {},
	} {
		set := mustLoad(t, "", "", "NCCL_DEBUG_SUBSYS="+text).Subsystems
		if got := [2]bool{set.Has("INIT"), set.Has("COLL")}; got != want {
			t.Errorf("%q gave %v", text, got)
		}
	}
}

func TestDocsListTheDeclarations(t *testing.T) {
	page, err := os.ReadFile("../../../docs/reference/settings.md")
	if err != nil {
		t.Fatal(err)
	}
	table := "| Name | Default | Meaning |\n|---|---|---|\n"
	for _, d := range declared {
		fallback, help := "unset", d.help
		if d.fallback != "" {
			fallback = "`" + d.fallback + "`"
		}
		if d.parse == nil {
			help += " Environment only."
		}
		table += fmt.Sprintf("| `%s` | %s | %s |\n", d.name, fallback, help)
	}
	if !strings.Contains(string(page), table+"\n") {
		t.Errorf("docs/reference/settings.md should have this table:\n%s", table)
	}
}

func TestWhatClustersSetForNCCLHarmsNothing(t *testing.T) {
	s := mustLoad(t, "", "", "NCCL_NET=FasTrak", "NCCL_DEBUG=ATTN", "NCCL_SOCKET_NTHREADS=0x10", "NCCL_P2P_LEVEL=DIS", "NCCL_NET_GDR_LEVEL=-1")
	if s.Net != AnyNet || s.Debug != Warn || s.SocketThreads != 16 || s.Routing != (Routing{PeerLevel: SYS, DirectLevel: PXB}) ||
		!slices.ContainsFunc(s.Notes, func(n Note) bool { return n.Warning && strings.Contains(n.Text, `NCCL_NET="FasTrak"`) }) {
		t.Errorf("%+v", s)
	}
}

func TestTextsThatMeanTheSameAreEquivalent(t *testing.T) {
	for _, c := range []struct {
		name, a, b string
		want       bool
	}{
		{"GOCCL_REPRODUCIBLE", "on", "1", true},
		{"GOCCL_REPRODUCIBLE", "0", "1", false},
		{"GOCCL_REDUCERS", "a,b:1", "b:1, A:29550", true},
		{"GOCCL_REDUCERS", "a,b", "a", false},
		{"NCCL_ALGO", "Ring,Tree", "tree,ring", true},
		{"NCCL_ALGO", "", "ring", false},
		{"GOCCL_TIMEOUT", "60", "60.0", true},
		{"GOCCL_TIMEOUT", "", "0", false},
		{"GOCCL_TIMEOUT", "abc", "def", false},
		{"GOCCL_NCCL_VERSION", "22809", "23203", false},
		{"GOCCL_OF_A_LATER_VERSION", "1", "2", false},
	} {
		if got := Equivalent(c.name, c.a, c.b); got != c.want {
			t.Errorf("%s: %q and %q are equivalent: %v, want %v", c.name, c.a, c.b, got, c.want)
		}
	}
}
