package topo

import (
	"os"
	"slices"

	"goccl/core/internal/cuda"
)

// virtualTopology is where NVIDIA's topology daemon writes its file.
const virtualTopology = "/var/run/nvidia-topologyd/virtualTopology.xml"

// Discover describes this machine, with a file laid over it if one is named or the daemon has written one.
func Discover(file string, cards []Card) (*Machine, error) {
	found := Probe("/sys", cards)
	if file == "" {
		if _, err := os.Stat(virtualTopology); err != nil {
			return found, nil //nolint:nilerr // most machines have none
		}
		file = virtualTopology
	}
	m, err := Read(file)
	if err == nil {
		m.Overlay(found)
	}
	return m, err
}

// Merge adds what the driver knows to what NVML does. Their orders differ, and the driver shows only the visible GPUs. A
// MIG instance has a UUID of its own, and its GPU's bus id.
func Merge(cards []Card, devices []cuda.Device) []Card {
	for ordinal, d := range devices {
		i := slices.IndexFunc(cards, func(c Card) bool { return c.UUID == d.Name() })
		if i < 0 {
			i = slices.IndexFunc(cards, func(c Card) bool { return c.BusID == BusID(d.BusID) })
		}
		if i < 0 {
			i, cards = len(cards), append(cards, Card{UUID: d.Name(), Model: d.Model, BusID: BusID(d.BusID), SM: d.SM})
		}
		cards[i].Ordinals = append(cards[i].Ordinals, ordinal)
	}
	return cards
}
