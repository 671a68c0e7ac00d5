package config

import (
	"encoding/binary"
	"math/rand/v2"
	"os"
	"reflect"
	"slices"
	"strings"
	"testing"
)

func wantWarning(t *testing.T, s Settings, part string) {
	t.Helper()
	if !slices.ContainsFunc(s.Notes, func(n Note) bool { return n.Warning && strings.Contains(n.Text, part) }) {
		t.Errorf("no warning has %q: %v", part, s.Notes)
	}
}

// Each value has the effect of the plain one beside it, which is what NCCL 2.30's source makes of it. "" is unset.
func TestAValueThatNCCLStartsWithGetsAWarningAndNCCLsMeaning(t *testing.T) {
	for name, meanings := range map[string]map[string]string{
		"NCCL_DEBUG":            {"WARN,VERSION": "", "loud": ""},
		"NCCL_DEBUG_SUBSYS":     {"INIT;COLL": "", "INIT|NET": ""},
		"NCCL_P2P_LEVEL":        {"NODE": "", "-7": "", "3x": "PHB", "99999999": "SYS", "0x1": "PIX"},
		"NCCL_NET_GDR_LEVEL":    {"NODE": "", "2,": "PXB"},
		"NCCL_P2P_DISABLE":      {"NVL": "0", "2": "0", "1;": "1", "01": "1"},
		"NCCL_SHM_DISABLE":      {"2": "0", "1.0": "1", "0x1": "1"},
		"NCCL_IB_DISABLE":       {"2": "1", "-1": "1", "mlx5_0": "0"},
		"NCCL_PXN_DISABLE":      {"2": "1", "y": "0"},
		"NCCL_LOCAL_REGISTER":   {"2": "1", "auto": "0"},
		"NCCL_COMM_BLOCKING":    {"2": "", "-1": "", "1,": "1"},
		"NCCL_MIN_NCHANNELS":    {"4,": "4", "auto": "0", "99999999999": "1024"},
		"NCCL_MAX_NCHANNELS":    {"8.0": "8"},
		"NCCL_SOCKET_NTHREADS":  {"100000": "1024", "4x": "4"},
		"NCCL_NSOCKS_PERTHREAD": {"auto": "0"},
		"NCCL_SOCKET_FAMILY":    {"AF_UNSPEC": "", "AF_INET4": ""},
		"NCCL_SOCKET_IFNAME":    {"^": "", "1": "", "^,": "", "=eth0:1,ib0": "=eth0,ib0"},
		"NCCL_IB_HCA":           {"^": "", "=": "", ":1": ""},
		"NCCL_ALGO":             {"^": "", ",": "", ":ring": "ring", "ring;allreduce::tree:x": "ring;allreduce:tree"},
		"NCCL_PROTO":            {"^LL,LL128,Simple": "", "LL;allreduce:,": "LL"},
		"NCCL_COMM_ID":          {"node0": "node0:65535", "node0:7000,node1:7000": "node0:7000"},
		"NCCL_HOSTID":           {strings.Repeat("h", 2000): strings.Repeat("h", 1023)},
		RestoreTimeout:          {"soon": "", "0": "", "-1": "", "1.5x": "1.5"},
	} {
		for text, meaning := range meanings {
			got, want := mustLoad(t, "", "", name+"="+text), mustLoad(t, "", "", name+"="+meaning)
			wantWarning(t, got, name+`="`+text+`"`)
			got.Notes, want.Notes = nil, nil
			if !reflect.DeepEqual(got, want) {
				t.Errorf("%s=%s gave\n%+v\nwant that of %q:\n%+v", name, text, got, meaning, want)
			}
		}
	}
}

// NCCL refuses a value only in NCCL_ALGO and NCCL_PROTO. This also covers the settings that are yet to be declared.
func TestNoOtherValueOfNCCLsStopsAJob(t *testing.T) {
	pieces := strings.Fields(`^ = , : ; . - + 0 1 7 0x 99999999999999999999 e eth0 NODE é % / [ ] "`)
	rng := rand.New(rand.NewPCG(1, 2))
	for _, d := range declared {
		if !strings.HasPrefix(d.name, "NCCL_") || d.name == "NCCL_ALGO" || d.name == "NCCL_PROTO" {
			continue
		}
		for range 2000 {
			var text string
			for range 1 + rng.IntN(4) {
				text += pieces[rng.IntN(len(pieces))]
			}
			if _, err := new(Settings).apply(d, value{text: text}); err != nil {
				t.Fatal(err)
			}
		}
	}
}

func TestAConfFileThatCannotBeReadGetsAWarning(t *testing.T) {
	for _, path := range []string{"/no/such/file", "/dev/zero", "/"} {
		s := mustLoad(t, "NCCL_HOSTID=home", "NCCL_DEBUG=INFO", "NCCL_CONF_FILE="+path)
		wantWarning(t, s, `NCCL_CONF_FILE="`+path+`"`)
		if s.HostID != "" || s.Debug != Info { // as in NCCL, it still takes the place of ~/.nccl.conf
			t.Errorf("%s gave %+v", path, s)
		}
	}
	wantWarning(t, mustLoad(t, utf16File(binary.LittleEndian, "NCCL_DEBUG=INFO"), ""), "byte-order mark")
}

func TestAUserWithNoHomeDirectory(t *testing.T) {
	t.Chdir(t.TempDir())
	if os.Mkdir("~", 0o700) != nil || os.WriteFile("~/.nccl.conf", []byte("NCCL_HOSTID=stray"), 0o600) != nil {
		t.Fatal("cannot make a directory named ~")
	}
	for _, home := range []string{"", "/nonexistent", "/dev/null"} {
		s := mustLoad(t, "", "NCCL_DEBUG=INFO", "HOME="+home)
		if s.HostID != "" || s.Debug != Info || slices.ContainsFunc(s.Notes, func(n Note) bool { return n.Warning }) {
			t.Errorf("HOME=%s gave %+v", home, s)
		}
	}
}
