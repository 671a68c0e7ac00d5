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

// layers lists the Go packages from the top. Each, with its subpackages, may import only those in lower layers.
// When this test fails, fix the import.
var layers = [][]string{
	{"tests"},
	{"capi", "cmd/goccl"},
	{"core/inspect"},
	{"core", "core/planner", "core/server"},
	{"core/internal/elastic", "core/internal/recovery", "core/internal/bootstrap"},
	{"core/internal/monitor"},
	{"core/internal/member"},
	{"core/internal/mesh"},
	{"core/internal/collnet", "core/internal/gpu"},
	{"core/internal/host"},
	{"core/internal/exec", "core/internal/tunnel"},
	{"core/internal/control", "core/internal/redisstore", "core/internal/status", "core/internal/trace"},
	{"core/internal/topo"},
	{"core/internal/cuda"},
	{"core/internal/logs"},
	{"core/internal/config"},
	{"core/internal/plan"},
	{"core/internal/call", "core/internal/quantize", "core/internal/thread"},
	{"core/internal/reduce"},
	{"core/internal/backoff", "core/internal/fault", "core/internal/launcher"},
	{"transport/shm", "transport/tcp", "transport/fabric", "transport/linktest"},
	{"transport", "internal/fdpass", "internal/relay", "internal/sharedmem"},
	{"internal/handshake", "internal/memfile", "internal/netif"},
	{"internal/align", "internal/compare", "internal/cpu", "internal/fork", "internal/netns", "internal/redistest"},
	{"internal/clock", "internal/codec", "internal/exit", "internal/random", "internal/threads"},
}

// confined lists imports that only some layers may have.
var confined = map[string][]string{
	"github.com/NVIDIA/go-nvml": {"core/internal/topo"},
	"github.com/redis/go-redis": {"core/internal/redisstore"},
	"google.golang.org/grpc":    {"core/internal/control", "core/server"},
	"goccl/transport": {
		"core", "core/inspect", "core/internal/monitor", "core/internal/mesh", "core/internal/collnet", "core/internal/gpu", "core/internal/host",
		"transport/shm", "transport/tcp", "transport/fabric", "transport/linktest",
	},
}

// pure packages take values and return values.
var pure, impure = []string{"core/internal/plan"}, []string{"C", "net", "os", "sync", "syscall", "time", "unsafe"}

func within(path, root string) bool { return path == root || strings.HasPrefix(path, root+"/") }

// layerOf finds the longest entry that covers a package. Only "core" and "transport" do not cover their subpackages.
func layerOf(path string) (entry string, depth int) {
	path = strings.TrimPrefix(path, "goccl/")
	for i, layer := range layers {
		for _, root := range layer {
			if path == root || within(path, root) && root != "core" && root != "transport" {
				entry, depth = root, i
			}
		}
	}
	return entry, depth
}

func objection(importer, imported string) string {
	from, fromDepth := layerOf(importer)
	if slices.Contains(pure, from) && slices.Contains(impure, imported) {
		return "it must stay pure"
	}
	for root, allowed := range confined {
		if within(imported, root) && !slices.Contains(allowed, from) {
			return "only " + strings.Join(allowed, ", ") + " may"
		}
	}
	if to, toDepth := layerOf(imported); within(imported, "goccl") && to != from && toDepth <= fromDepth {
		return "imports must point down"
	}
	return ""
}

func TestImportsPointDown(t *testing.T) {
	listing, err := exec.CommandContext(t.Context(), "go", "list", "-json=ImportPath,Imports", "goccl/...").Output()
	if err != nil {
		t.Fatal(err)
	}
	seen := map[string]bool{}
	for packages := json.NewDecoder(strings.NewReader(string(listing))); packages.More(); {
		var p struct {
			ImportPath string
			Imports    []string
		}
		if err := packages.Decode(&p); err != nil {
			t.Fatal(err)
		}
		entry, _ := layerOf(p.ImportPath)
		seen[entry] = true
		if entry == "" {
			t.Errorf("%s is in no layer", p.ImportPath)
		}
		for _, imported := range p.Imports {
			if why := objection(p.ImportPath, imported); why != "" {
				t.Errorf("%s imports %s: %s", p.ImportPath, imported, why)
			}
		}
	}
	for _, entry := range slices.Concat(layers...) {
		if !seen[entry] {
			t.Errorf("there is no package %s", entry)
		}
	}
}

func TestWrongImportsAreCaught(t *testing.T) {
	for _, edge := range [][2]string{
		{"goccl/transport/shm", "goccl/core"}, {"goccl/core/internal/host", "goccl/core/internal/gpu/shared"},
		{"goccl/core/internal/plan", "time"}, {"goccl/capi", "google.golang.org/grpc/codes"},
		{"goccl/core/internal/control", "goccl/transport/shm"},
	} {
		if objection(edge[0], edge[1]) == "" {
			t.Errorf("%s may import %s", edge[0], edge[1])
		}
	}
}

// The torch backend reaches the core through goccl.h alone: it borrows no other backend, and needs no CUDA headers.
func TestTorchBackendUsesOnlyTheCAPI(t *testing.T) {
	foreign := regexp.MustCompile(`(?im)^#include.*(nccl|gloo|mpi\b|cuda)`)
	files, _ := filepath.Glob("../torchext/*.[ch]*")
	if len(files) == 0 {
		t.Fatal("no sources found")
	}
	for _, file := range files {
		source, err := os.ReadFile(file)
		if err != nil {
			t.Fatal(err)
		}
		if line := foreign.Find(source); line != nil {
			t.Errorf("%s: %s", file, line)
		}
	}
}
