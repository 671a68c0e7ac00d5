package bench

import (
	"fmt"
	"os"
	"runtime"
	"strconv"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"
)

// cores lists the physical cores that this process may use, each as the set of its hardware threads.
func cores() []unix.CPUSet {
	var allowed unix.CPUSet
	if unix.SchedGetaffinity(0, &allowed) != nil {
		return nil
	}
	var list []unix.CPUSet
	position := map[string]int{}
	for cpu := range 8 * int(unsafe.Sizeof(allowed)) {
		if !allowed.IsSet(cpu) {
			continue
		}
		siblings, err := os.ReadFile(fmt.Sprintf("/sys/devices/system/cpu/cpu%d/topology/thread_siblings_list", cpu))
		if err != nil {
			siblings = []byte(strconv.Itoa(cpu))
		}
		if _, seen := position[string(siblings)]; !seen {
			position[string(siblings)] = len(list)
			list = append(list, unix.CPUSet{})
		}
		list[position[string(siblings)]].Set(cpu)
	}
	return list
}

func oversubscribed(ranks int) bool { return ranks > runtime.NumCPU() }

// procValue returns what follows the colon on a file's first line with the given key, or "".
func procValue(path, key string) string {
	text, _ := os.ReadFile(path)
	for line := range strings.Lines(string(text)) {
		if name, value, _ := strings.Cut(line, ":"); strings.TrimSpace(name) == key {
			return strings.TrimSpace(value)
		}
	}
	return ""
}

func cpuModel() string {
	if model := procValue("/proc/cpuinfo", "model name"); model != "" {
		return model
	}
	return runtime.GOARCH
}

// availableMemory is in bytes, and 0 if unknown.
func availableMemory() int64 {
	kib, _ := strconv.ParseInt(strings.TrimSuffix(procValue("/proc/meminfo", "MemAvailable"), " kB"), 10, 64)
	return kib << 10
}
