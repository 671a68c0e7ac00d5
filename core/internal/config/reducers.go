package config

import (
	"net"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"unicode"

	"github.com/pkg/errors"
)

// MostReducers is how many servers GOCCL_REDUCERS may name.
const MostReducers = 64

// defaultServerPort is where `goccl serve` listens unless it is told otherwise.
const defaultServerPort = "29550"

// parseReducers sorts the servers, so that the ranks need not list them in one order.
func (s *Settings) parseReducers(text string) error {
	s.Reducers = nil
	for entry := range strings.FieldsFuncSeq(text, func(r rune) bool { return r == ',' || r == ';' || unicode.IsSpace(r) }) {
		entry = strings.TrimSuffix(strings.TrimPrefix(entry, "goccl://"), "/")
		host, port, err := net.SplitHostPort(entry)
		if err != nil {
			host, port = strings.Trim(entry, "[]"), defaultServerPort
		}
		number, err := strconv.ParseUint(port, 10, 16)
		if _, notIP := netip.ParseAddr(host); err != nil || number == 0 || host == "" || notIP != nil && strings.ContainsAny(host, ":/") {
			return errors.Errorf("%q is not host:port", entry)
		}
		s.Reducers = append(s.Reducers, net.JoinHostPort(strings.ToLower(host), port))
	}
	s.Reducers = slices.Compact(slices.Sorted(slices.Values(s.Reducers)))
	if len(s.Reducers) > MostReducers {
		return errors.Errorf("it names %d servers, and the limit is %d", len(s.Reducers), MostReducers)
	}
	return nil
}
