package netif

import (
	"slices"
	"strconv"
	"strings"

	"github.com/pkg/errors"
)

// Choice is what the user's settings allow. The zero value allows everything.
type Choice struct {
	Interfaces Names
	Family     Family
	Ports      Ports
	Advertised Advertised
}

// Names is a set of interfaces or adapters, written as in NCCL: prefixes separated by commas, after "^" to leave them
// out and "=" to match whole names. The zero value holds every name.
type Names struct {
	list          string // so that a Choice is comparable
	exact, except bool
}

// Parse reads the user's text.
func (n *Names) Parse(text string) error {
	text, n.except = strings.CutPrefix(strings.TrimSpace(text), "^")
	text, n.exact = strings.CutPrefix(strings.TrimSpace(text), "=")
	names := strings.Fields(strings.ReplaceAll(text, ",", " "))
	for i := range names {
		names[i], _, _ = strings.Cut(names[i], ":") // NCCL allows a port there
	}
	n.list = strings.Join(names, ",")
	if n.list == "" {
		return errors.New("expected a list of names, such as eth,ib or ^docker")
	}
	return nil
}

// String writes the set as Parse reads it.
func (n Names) String() string {
	text := n.list
	if n.exact {
		text = "=" + text
	}
	if n.except {
		text = "^" + text
	}
	return text
}

// Has reports whether the set holds name.
func (n Names) Has(name string) bool {
	return n.list == "" || n.except != slices.ContainsFunc(strings.Split(n.list, ","), func(entry string) bool {
		return name == entry || !n.exact && strings.HasPrefix(name, entry)
	})
}

// Family is a version of IP.
type Family int

// The families.
const (
	AnyFamily Family = 0
	IPv4      Family = 4
	IPv6      Family = 6
)

// Parse reads the user's text.
func (f *Family) Parse(text string) error {
	switch strings.TrimPrefix(strings.ToLower(text), "af_") {
	case "inet", "ipv4", "4":
		*f = IPv4
	case "inet6", "ipv6", "6":
		*f = IPv6
	default:
		return errors.New("expected AF_INET or AF_INET6")
	}
	return nil
}

// Ports is a range of TCP ports, both ends included. The zero value lets the system choose.
type Ports struct{ First, Last uint16 }

// Parse reads the user's text.
func (p *Ports) Parse(text string) error {
	ends := strings.FieldsFunc(text, func(r rune) bool { return strings.ContainsRune("-–:,. \t", r) })
	if port := strings.TrimSpace(text); len(ends) == 1 && ends[0] == port {
		ends = append(ends, port)
	}
	if len(ends) == 2 {
		first, firstErr := strconv.ParseUint(ends[0], 10, 16)
		last, lastErr := strconv.ParseUint(ends[1], 10, 16)
		if firstErr == nil && lastErr == nil && 0 < first && first <= last {
			*p = Ports{uint16(first), uint16(last)}
			return nil
		}
	}
	return errors.New("expected a range of ports from 1 to 65535, such as 50000-50999")
}
