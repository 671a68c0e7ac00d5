package gpu

import (
	"os"
	"path/filepath"
	"testing"
)

func TestViewsOfOneCardDifferOnlyBetweenItsMIGInstances(t *testing.T) {
	view := func(visible string, files ...string) string {
		devices := t.TempDir()
		for _, file := range append(files, "nvidia0") {
			path := filepath.Join(devices, file)
			if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
				t.Fatal(err)
			}
			if err := os.WriteFile(path, nil, 0o600); err != nil {
				t.Fatal(err)
			}
		}
		return viewOfGPUs(devices, visible)
	}
	if view("") != view("0") {
		t.Error("naming the only GPU changes the view")
	}
	if view("MIG-a") == view("MIG-b") {
		t.Error("instances that CUDA_VISIBLE_DEVICES names look alike")
	}
	if view("", "nvidia-caps/nvidia-cap12", "nvidia-caps/nvidia-cap13") == view("", "nvidia-caps/nvidia-cap21", "nvidia-caps/nvidia-cap22") {
		t.Error("instances in containers look alike")
	}
}
