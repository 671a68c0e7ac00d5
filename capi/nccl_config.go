package main

/*
#include "bridge.h"
#include "include/nccl.h"
*/
import "C"

import (
	"maps"
	"slices"
	"strings"
	"unsafe"

	"goccl/core"
)

// ncclConfig is what goccl takes from an ncclConfig_t.
type ncclConfig struct {
	name             string
	nonblocking      bool
	minCTAs, maxCTAs int // 0 if unset
}

const unset = C.NCCL_CONFIG_UNDEF_INT

// readConfig takes any release's structure. An older one is shorter, and may have padding where a later one has a field.
func readConfig(given unsafe.Pointer) (c ncclConfig, err error) {
	config := C.ncclConfig_t{blocking: unset, minCTAs: unset, maxCTAs: unset, splitShare: unset}
	if given != nil {
		size := min(uintptr(*(*C.size_t)(given)), unsafe.Sizeof(config))
		copy(unsafe.Slice((*byte)(unsafe.Pointer(&config)), size), unsafe.Slice((*byte)(given), size))
		if size <= unsafe.Offsetof(config.blocking) || config.magic != C.NCCL_API_MAGIC {
			return c, badArgument("the ncclConfig_t was not initialized with NCCL_CONFIG_INITIALIZER")
		}
	}
	if config.version < 21400 {
		config.blocking = unset
	}
	isSwitch := func(value C.int) bool { return value == unset || value == 0 || value == 1 }
	isCount := func(value C.int) bool { return value == unset || value > 0 }
	switch {
	case !isSwitch(config.blocking):
		return c, badArgument("the ncclConfig_t has blocking = %d; it must be 0 or 1", config.blocking)
	case !isSwitch(config.splitShare):
		return c, badArgument("the ncclConfig_t has splitShare = %d; it must be 0 or 1", config.splitShare)
	case config.version >= 21700 && (!isCount(config.minCTAs) || !isCount(config.maxCTAs) ||
		config.maxCTAs != unset && config.minCTAs > config.maxCTAs):
		return c, badArgument("the ncclConfig_t's minCTAs and maxCTAs must be positive, and in that order")
	}
	c = ncclConfig{name: C.GoString(config.commName), nonblocking: config.blocking == 0}
	if config.version >= 21700 {
		c.minCTAs, c.maxCTAs = max(int(config.minCTAs), 0), max(int(config.maxCTAs), 0)
	}
	settings, err := core.Settings()
	if text := settings["NCCL_COMM_BLOCKING"]; text != "" {
		c.nonblocking = asNumber(text) == "0"
	}
	return c, err
}

// asNumber writes a switch as 0 or 1, and leaves other text as it is.
func asNumber(text string) string {
	switch strings.ToLower(text) {
	case "false", "off", "no", "none", "never":
		return "0"
	case "true", "on", "yes":
		return "1"
	default:
		return text
	}
}

//export goNcclSettings
func goNcclSettings(list **C.char) (status C.Status) {
	defer guard(&status)
	reserveStack(false)
	settings, err := core.Settings()
	if err != nil {
		return report(err)
	}
	var text strings.Builder
	for _, name := range slices.Sorted(maps.Keys(settings)) {
		value := settings[name]
		if !strings.HasSuffix(name, "_PLUGIN") && name != "NCCL_DEBUG" { // where "none" is a name
			value = asNumber(value)
		}
		text.WriteString(name + "\x00" + strings.ReplaceAll(value, "\x00", "") + "\x00")
	}
	*list = C.CString(text.String())
	return 0
}
