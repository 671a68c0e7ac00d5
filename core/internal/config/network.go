package config

import (
	"fmt"
	"slices"
	"strings"

	"github.com/pkg/errors"

	"goccl/internal/codec"
	"goccl/internal/handshake"
	"goccl/internal/netif"
)

// Net is NCCL_NET: the kind of link between hosts.
type Net int

// The kinds.
const (
	AnyNet    Net = iota // libfabric between hosts that all have a verbs or EFA adapter, else TCP
	SocketNet            // TCP
	FabricNet            // libfabric, with any provider
)

// parseNet refuses no name, since many clusters set NCCL_NET to a plugin of their own for NCCL.
func (s *Settings) parseNet(text string) error {
	switch word := strings.ToLower(text); {
	case word == "auto":
	case slices.Contains([]string{"socket", "sockets", "tcp"}, word):
		s.Net = SocketNet
	case strings.Contains(word, "libfabric"), slices.Contains([]string{"ib", "ibext", "ofi", "fabric", "efa"}, word):
		s.Net = FabricNet
	default:
		s.Notes = append(s.Notes, Note{true, fmt.Sprintf("NCCL_NET=%q is not Socket, IB or Libfabric, so goccl chooses the link", text)})
	}
	return nil
}

// longestHostID is how much of NCCL_HOSTID NCCL reads.
const longestHostID = 1023

func (s *Settings) parseHostID(text string) error {
	if len(text) > longestHostID {
		return errors.Errorf("expected at most %d bytes", longestHostID)
	}
	s.HostID = text
	return nil
}

func (s *Settings) parseInterfaces(text string) error {
	if len(text) < 2 || strings.Contains(text, ":") {
		return errors.New("expected names of interfaces, such as eth,ib or ^docker")
	}
	return s.Sockets.Interfaces.Parse(text)
}

// parseAdapters keeps the text, ports included, for the libfabric link to read.
func (s *Settings) parseAdapters(text string) error {
	s.Adapters = text
	return new(netif.Names).Parse(withoutPortSuffixes(text))
}

// parseServer refuses only the forms that NCCL reads in a way of its own. The address is checked where it is used.
func (s *Settings) parseServer(text string) error {
	if looseAddress.MatchString(text) {
		return errors.New("expected host:port")
	}
	s.Server = text
	return nil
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

func (s *Settings) parseCompression(text string) error {
	var on bool
	switch {
	case strings.EqualFold(text, "auto"):
		s.Compression = codec.Auto
	case parseSwitch(&on, text) != nil:
		return errors.New("expected auto, on or off")
	case on:
		s.Compression = codec.On
	default:
		s.Compression = codec.Off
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
