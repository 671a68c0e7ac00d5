package mesh

import (
	"fmt"

	"goccl/core/internal/fault"
	"goccl/internal/netif"
)

// maxInDomain is the limit on ranks that share memory, since every pair of them has a link.
const maxInDomain = 1024

// domain is what ranks must have in common to share memory, which they pass over an abstract Unix socket. Schedules call it a host.
type domain struct {
	hostID    string
	namespace netif.NetworkID
	user      uint32
	alone     int  // one more than the rank, if it shares with nobody
	limited   bool // it is alone because of its limit on a file's size
}

// difference says why another domain is not this one.
func (d domain) difference(other domain) string {
	switch {
	case d.hostID != other.hostID:
		return "it is on another host"
	case d.namespace != other.namespace:
		return "it is in another network namespace"
	case d.user != other.user:
		return "it runs as another user"
	case d.limited || other.limited:
		return "the limit on a file's size (ulimit -f) leaves no room for shared memory"
	default:
		return "NCCL_SHM_DISABLE is set"
	}
}

// findDomains returns the number of each rank's domain. Domains are numbered in the order of their first ranks.
func (m *Mesh) findDomains(peers []PeerInfo) ([]int32, error) {
	numbers, sizes := map[domain]int32{}, map[domain]int{}
	domains, byRank := make([]domain, len(peers)), make([]int32, len(peers))
	for rank, info := range peers {
		d := domain{hostID: m.ranks.HostID(rank), namespace: info.Namespace, user: info.User}
		if info.NoSharedMemory || info.NoRoomToShare {
			d.alone, d.limited = rank+1, !info.NoSharedMemory
		}
		sizes[d]++
		if sizes[d] > maxInDomain {
			return nil, fault.New(fault.InvalidUsage, "at most %d ranks can share a host; %s is one more", maxInDomain, m.ranks.Describe(rank))
		}
		if sizes[d] == 1 {
			numbers[d] = int32(len(numbers))
		}
		domains[rank], byRank[rank] = d, numbers[d]
	}
	m.logDomains(domains)
	return byRank, nil
}

// logDomains gives each reason for using a network once, with the first rank that it applies to.
func (m *Mesh) logDomains(domains []domain) {
	own := domains[m.rank]
	if own.limited && len(domains) > 1 {
		m.WarnOnce("shared memory", fmt.Sprint("using TCP in place of shared memory: ", m.endpoint.CannotShare()))
	}
	said := map[string]bool{}
	for rank, d := range domains {
		if why := d.difference(own); d != own && !said[why] {
			said[why] = true
			m.log.Named("NET").Sugar().Infof("%s is reached over the network: %s", m.ranks.Describe(rank), why)
		}
	}
}
