package tcp

import (
	"testing"
	"time"

	"goccl/internal/netif"
)

func TestWhichCablesImproveALink(t *testing.T) {
	of := func(speed float64, roundTrip time.Duration) *cable {
		return &cable{Offer: netif.Offer{Speed: speed}, roundTrip: roundTrip, used: true}
	}
	lan, twin, unknown := of(10e9, 20*time.Microsecond), of(10e9, time.Millisecond), of(0, time.Millisecond)
	management, vpn := of(125e6, 100*time.Microsecond), of(1.25e9, 30*time.Millisecond)
	for name, c := range map[string]struct {
		present, other *cable
		want           bool
	}{
		"the same cable":                        {lan, lan, false},
		"a like cable":                          {lan, twin, true},
		"a cable of unknown speed":              {lan, unknown, true},
		"a slow cable":                          {lan, management, false},
		"the way back from a slow cable":        {management, lan, true},
		"a detour that claims to be faster":     {management, vpn, false},
		"the way back from a detour, if slower": {vpn, management, true},
	} {
		l := &link{cables: map[string]*cable{"present": c.present, "other": c.other}, watcher: watcher{paths: []path{{cable: c.present}}}}
		if improves, lost := l.isImprovedBy(set{{cable: c.other}}), l.hasLostCable(); improves != c.want || lost != c.want {
			t.Errorf("%s: improves the link: %v, and counts as lost: %v; want %v", name, improves, lost, c.want)
		}
	}
}
