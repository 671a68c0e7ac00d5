package fabric

/*
#cgo LDFLAGS: -ldl
#include <stdlib.h>
#include "shim.h"
*/
import "C"

import (
	"os"
	"regexp"
	"slices"
	"strings"
	"sync"

	"github.com/pkg/errors"

	"goccl/internal/netif"
)

// ErrAbsent is the cause when there is no library, or no adapter that the settings allow.
var ErrAbsent = errors.New("no usable libfabric provider")

// Providers, by the part of their name before any ";". Those that are in neither list stay inside one host, or are
// unknown to goccl.
var (
	hardware = []string{"efa", "cxi", "verbs", "opx", "psm3", "psm2"}
	software = []string{"tcp", "net", "sockets", "udp"}
)

// byDefault has the whole names of the providers that may be used when the user has not asked for libfabric.
var byDefault = []string{"verbs;ofi_rxm", "efa"}

// library is what the process's first network has settled.
var library struct {
	mu       sync.Mutex // held while a network starts
	settings []setting
}

// load is put off until there is an adapter to use, since the library takes long to start.
var load = sync.OnceValue(func() error {
	if problem := C.ofiLoad(); problem != nil {
		return errors.Wrap(ErrAbsent, C.GoString(problem))
	}
	return nil
})

// HasAdapters reports whether this host has any for RDMA.
func HasAdapters() bool {
	return slices.ContainsFunc([]string{"/sys/class/infiniband", "/sys/class/cxi"}, func(class string) bool {
		devices, _ := os.ReadDir(class)
		return len(devices) > 0
	})
}

func failure(call string, code C.ssize_t) error {
	return errors.Errorf("%s: %s", call, C.GoString(C.ofiDescribe(C.int(-code))))
}

// offer is a provider and a domain on which libfabric offers to open an endpoint.
type offer struct{ provider, domain string }

// core is the provider's name without those of the layers over it.
func (f offer) core() string {
	name, _, _ := strings.Cut(f.provider, ";")
	return name
}

// mayUseTCP is also true of psm3, which falls back to sockets by itself.
func (f offer) mayUseTCP() bool { return slices.Contains(software, f.core()) || f.core() == "psm3" }

// domainSuffix is what libfabric may have after an adapter's name.
var domainSuffix = regexp.MustCompile(`-(rdm|dgram|dgrm|xrc)$`)

func (o *Options) allowedAdapters() (adapters netif.Names, err error) {
	if o.Adapters != "" {
		err = adapters.Parse(o.Adapters)
	}
	return adapters, errors.Wrap(err, "NCCL_IB_HCA")
}

// choose returns the index of the best offer that the options allow, or -1. libfabric lists the better ones first.
func (o *Options) choose(offers []offer) (int, error) {
	adapters, err := o.allowedAdapters()
	if err != nil {
		return -1, err
	}
	among := func(providers []string, allowed func(domain string) bool) int {
		return slices.IndexFunc(offers, func(f offer) bool {
			permitted := o.Requested || slices.Contains(byDefault, f.provider)
			return permitted && slices.Contains(providers, f.core()) && allowed(domainSuffix.ReplaceAllString(f.domain, ""))
		})
	}
	for _, wanted := range append(strings.Split(o.Nearby, ","), "") {
		i := among(hardware, func(domain string) bool { return adapters.Has(domain) && (domain == wanted || wanted == "") })
		if i >= 0 && !o.NoRDMA {
			return i, nil
		}
	}
	for _, candidate := range o.Sockets.Offers() {
		if i := among(software, func(domain string) bool { return domain == candidate.Name }); i >= 0 {
			return i, nil
		}
	}
	return among(software, o.Sockets.Interfaces.Has), nil
}

// withProvider calls use with the chosen provider's description, and with the library set up for a job of so many ranks.
func (o *Options) withProvider(ranks int, use func(*C.Info, offer) error) error {
	switch {
	case o.Requested:
	case o.NoRDMA:
		return errors.Wrap(ErrAbsent, "NCCL_IB_DISABLE is set")
	case !HasAdapters():
		return errors.Wrap(ErrAbsent, "this host has no RDMA adapter")
	}
	library.mu.Lock()
	defer library.mu.Unlock()
	if library.settings == nil {
		library.settings = defaultSettings(universeFor(ranks, o.longestQueue()))
	}
	defer lend(library.settings)()
	if err := load(); err != nil {
		return err
	}
	var list *C.Info
	if code := C.ofiList(&list); code != 0 {
		return errors.Wrap(ErrAbsent, failure("fi_getinfo", C.ssize_t(code)).Error())
	}
	defer C.ofiFree(list)
	var infos []*C.Info
	var offers []offer
	for info := list; info != nil; info = info.next {
		if info.endpoint.largestMessage >= C.size_t(largeSize) {
			infos = append(infos, info)
			offers = append(offers, offer{C.GoString(info.fabric.provider), C.GoString(info.domain.name)})
		}
	}
	i, err := o.choose(offers)
	if err != nil {
		return err
	}
	if i < 0 && !o.Requested {
		return errors.Wrapf(ErrAbsent, "without NCCL_NET=Libfabric only %s are used, on the adapters of NCCL_IB_HCA; this host has %v",
			strings.Join(byDefault, " and "), slices.Compact(offers))
	}
	if i < 0 {
		return errors.Wrapf(ErrAbsent, "the settings allow none of %v", slices.Compact(offers))
	}
	if offers[i].core() == "efa" {
		// Or efa opens the provider shm too, which takes over signals and leaves files in /dev/shm. A hint would have the same
		// effect, but would also hide loopback from the providers that run over TCP.
		infos[i].caps = infos[i].caps&^C.OFI_LOCAL_COMM | C.OFI_REMOTE_COMM
	}
	return use(infos[i], offers[i])
}
