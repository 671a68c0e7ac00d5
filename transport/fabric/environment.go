package fabric

// This file has the settings that goccl gives libfabric. The library reads them only from the environment: some as it starts,
// and some as it opens an endpoint.

/*
#include <stdlib.h>
#include <string.h>

extern char** environ;

// Unlike setenv, this frees nothing that another thread's getenv may be reading. The entry must never be freed.
static void addToEnvironment(char* entry) {
	static char** ours;
	static size_t capacity;
	size_t count = 0;
	char** list = environ;
	while (list && list[count]) count++;
	if (!list || list != ours || count + 2 > capacity) {
		char** grown = calloc(count + 16, sizeof *grown);
		if (!grown) return;
		if (count) memcpy(grown, list, count * sizeof *grown);
		ours = grown;
		capacity = count + 16;
	}
	ours[count + 1] = NULL;
	__atomic_store_n(&ours[count], entry, __ATOMIC_RELEASE);
	__atomic_store_n(&environ, ours, __ATOMIC_RELEASE);
}
*/
import "C"

import (
	"slices"
	"strconv"
	"strings"
	"unsafe"
)

// getenv reads what libfabric would. Go's own copy of the environment is from when goccl was loaded.
func getenv(name string) string {
	text := C.CString(name)
	defer C.free(unsafe.Pointer(text))
	return C.GoString(C.getenv(text))
}

// setting is a variable of the environment. Its strings are never freed.
type setting struct{ name, entry *C.char }

func defaultSettings(universe int) (settings []setting) {
	values := map[string]string{
		"FI_UNIVERSE_SIZE": strconv.Itoa(universe),

		// rxm would cut a frame of 16 to 128 KiB into segments. If the peer goes between two of them, rxm_close_conn loops for
		// ever inside fi_cq_read. Without segments, the receiver reads such a frame from the sender, as it does a larger one.
		"FI_OFI_RXM_SAR_LIMIT": "0",

		// To cache registrations, verbs would rewrite libc's mmap and munmap while other threads may be running them. goccl
		// registers its memory once.
		"FI_MR_CACHE_MAX_COUNT": "0",

		// Under rxd, a host's first process would answer anyone on TCP port 5678, in a thread that closing waits for. That wait
		// never ends if a client has stalled, or if localhost cannot be reached. goccl's addresses come from the rendezvous.
		"FI_VERBS_DGRAM_USE_NAME_SERVER": "0",
	}
	// Without a shared receive queue, rxm_close_conn crashes if any message has arrived unread, even one of rxm's own: it posts the
	// message's buffer again on the connection that it has just freed. The size is a quarter of rxm's, which would lock 64 MiB.
	if getenv("FI_OFI_RXM_USE_SRX") == "" {
		values["FI_OFI_RXM_USE_SRX"], values["FI_OFI_RXM_MSG_RX_SIZE"] = "1", "1024"
	}
	// Before Linux 5.13, efa aborts a process that forks without this. It also aborts one that asks for both this and huge pages.
	if !slices.Contains([]string{"1", "true", "yes", "on"}, strings.ToLower(getenv("FI_EFA_USE_HUGE_PAGE"))) {
		values["FI_EFA_FORK_SAFE"] = "1"
	}
	for name, value := range values {
		settings = append(settings, setting{C.CString(name), C.CString(name + "=" + value)})
	}
	return settings
}

// lend makes those of the settings that the user has not made. They are taken back, so that the host program's children do not
// inherit them. The caller holds library.mu.
func lend(settings []setting) (takeBack func()) {
	lent := slices.DeleteFunc(slices.Clone(settings), func(s setting) bool { return C.getenv(s.name) != nil })
	for _, s := range lent {
		C.addToEnvironment(s.entry)
	}
	return func() {
		for _, s := range lent {
			C.unsetenv(s.name)
		}
	}
}
