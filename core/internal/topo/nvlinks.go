package topo

import (
	"fmt"
	"slices"
	"sync"
	"time"

	"goccl/internal/clock"
)

// maxLinks is NVML_NVLINK_MAX_LINKS.
const maxLinks = 36

// LinkState is what NVML says of one of a GPU's links. What it does not say is zero.
type LinkState struct {
	Active      bool
	Remote      string // the bus id of the other end
	TypeIsKnown bool
	IsSwitch    bool
}

// PCIAddress is the bus id in an nvmlPciInfo_t.
func PCIAddress(domain, bus, device uint32) string {
	return BusID(fmt.Sprintf("%x:%x:%x.0", domain, bus, device))
}

// CountLinks asks about each link that a GPU may have, and groups the active ones by their other end.
func CountLinks(ask func(index int) LinkState) (links []NVLink) {
	for index := range maxLinks {
		state := ask(index)
		toSwitch := state.Remote == "" // a virtual machine hides its switches
		if state.TypeIsKnown {
			toSwitch = state.IsSwitch
		}
		if !state.Active || state.Remote == "" && !toSwitch {
			continue
		}
		i := slices.IndexFunc(links, func(l NVLink) bool { return l.Target == state.Remote && l.Switch == toSwitch })
		if i < 0 {
			i = len(links)
			links = append(links, NVLink{Target: state.Remote, Switch: toSwitch})
		}
		links[i].Count++
	}
	return links
}

// OwnLinks asks NVML for the NVLinks of one of this process's GPUs, which it finds by UUID or else by bus id. NVML names the other
// ends even if the process cannot see them. A MIG instance has no links. known is false if NVML is missing, fails, or does not
// have the GPU. Each GPU is asked about once, so the answer never changes.
func OwnLinks(uuid [16]byte, busID string) (links []NVLink, known bool) {
	return ownLinks.get(gpuIdentity{uuid, BusID(busID)})
}

var ownLinks = linkCache{library: "libnvidia-ml.so.1", timeout: time.Minute}

type gpuIdentity struct {
	uuid  [16]byte
	busID string
}

type linkAnswer struct {
	links []NVLink
	known bool
}

// linkCache remembers NVML's answers.
type linkCache struct {
	library string
	timeout time.Duration
	answers sync.Map // from gpuIdentity to a func() linkAnswer that asks once
}

func (c *linkCache) get(gpu gpuIdentity) (links []NVLink, known bool) {
	once, _ := c.answers.LoadOrStore(gpu, sync.OnceValue(func() linkAnswer { return c.ask(gpu) }))
	answer := once.(func() linkAnswer)()
	return slices.Clone(answer.links), answer.known
}

// ask gives up after the timeout, because NVML can hang when any of the machine's GPUs has fallen off its bus. A call into C
// cannot be cancelled, so its thread is then left behind.
func (c *linkCache) ask(gpu gpuIdentity) linkAnswer {
	done := make(chan linkAnswer, 1)
	go func() { done <- queryNVML(c.library, gpu) }()
	timer := clock.NewTimer(c.timeout)
	defer timer.Stop()
	select {
	case answer := <-done:
		return answer
	case <-timer.C:
		return linkAnswer{}
	}
}
