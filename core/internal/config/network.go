package config

import (
	"fmt"
	"slices"
	"strings"

	"goccl/internal/handshake"
)

// Net is NCCL_NET: the kind of link between hosts.
type Net int

// The kinds.
const (
	AnyNet    Net = iota // libfabric where both ends have an RDMA adapter, else TCP
	SocketNet            // TCP
	FabricNet            // libfabric, with any provider
)

// parseNet takes any name, since each cluster has a plugin of its own for NCCL.
func (s *Settings) parseNet(text string) {
	switch word := strings.ToLower(text); {
	case word == "auto":
	case slices.Contains([]string{"socket", "sockets", "tcp"}, word):
		s.Net = SocketNet
	case strings.Contains(word, "libfabric"), slices.Contains([]string{"ib", "ibext", "ofi", "fabric", "efa"}, word):
		s.Net = FabricNet
	default:
		s.Notes = append(s.Notes, Note{true, fmt.Sprintf("NCCL_NET=%q is not Socket, IB or Libfabric, so goccl chooses the link", text)})
	}
}

func (s *Settings) parseTLS(text string) error {
	var on bool
	if err := parseSwitch(&on, text); err != nil {
		return err
	}
	s.TLS = handshake.EncryptNone
	if on {
		s.TLS = handshake.EncryptAll
	}
	return nil
}

// Secret is text that is never shown.
type Secret string

func (Secret) String() string { return "(hidden)" }

// Streams is how many TCP streams the user asks for, or 0.
func (s *Settings) Streams() int {
	if s.SocketThreads+s.SocketsPerThread == 0 {
		return 0
	}
	return max(s.SocketThreads, 1) * max(s.SocketsPerThread, 1)
}
