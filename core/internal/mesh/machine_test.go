package mesh

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"testing"

	"goccl/core/internal/config"
	"goccl/core/internal/cuda"
)

func TestARankAsksForTheAdapterBesideItsGPU(t *testing.T) {
	box, gpus := "<system>", []cuda.Device{{BusID: "00FF:00:00.0"}, {UUID: [16]byte{1}, BusID: "00FF:01:00.0"}}
	for i := range gpus {
		box += fmt.Sprintf(`<cpu numaid="%d"><pci busid="00fe:0%[1]d:00.0" class="0x060400"><pci busid="00ff:0%[1]d:00.0" class="0x030200"/>
			<pci busid="00fd:0%[1]d:00.0" class="0x020700"><nic><net name="rail%[1]d"/></nic></pci></pci></cpu>`, i)
	}
	settings := &config.Settings{TopologyFile: filepath.Join(t.TempDir(), "box.xml")}
	if err := os.WriteFile(settings.TopologyFile, []byte(box+"</system>"), 0o600); err != nil {
		t.Fatal(err)
	}
	var ordinal int
	mc := NewMachine(Hardware{HasAdapters: func() bool { return true }, CurrentGPU: func() ([]cuda.Device, int) { return gpus, ordinal }})
	for _, want := range []string{"rail0", "rail1", "rail1"} { // The third thread has no GPU.
		got := mc.optionsOf(settings).fabric.Nearby // This machine's own adapters are among them.
		if regexp.MustCompile(`rail\d`).FindString(got) != want {
			t.Errorf("GPU %d asks for %q, want %s first", ordinal, got, want)
		}
		ordinal++
	}
}
