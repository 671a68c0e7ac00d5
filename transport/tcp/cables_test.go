package tcp

import (
	"testing"
	"time"

	"goccl/internal/netif"
)

func usedCable(name string, speed float64, roundTrip time.Duration) *cable {
	return &cable{Offer: netif.Offer{Name: name, Speed: speed}, roundTrip: roundTrip, offered: name != "", used: true}
}

var (
	lan, twin       = usedCable("lan", 10e9, 20*time.Microsecond), usedCable("twin", 10e9, time.Millisecond)
	management, vpn = usedCable("management", 125e6, 100*time.Microsecond), usedCable("vpn", 1.25e9, 30*time.Millisecond)
	noSpeed         = usedCable("cloud", 0, time.Millisecond)
	notOffered      = usedCable("", 0, 10*time.Microsecond)
)

func TestWhichOfTwoSetsIsBetter(t *testing.T) {
	type cables = []*cable
	for name, c := range map[string]struct {
		these, those cables
		better       bool // otherwise neither is
	}{
		"the same cable":                     {cables{lan}, cables{lan}, false},
		"a cable for its like":               {cables{twin}, cables{lan}, false},
		"one more cable":                     {cables{lan, twin}, cables{lan}, true},
		"one more of unknown speed":          {cables{lan, noSpeed}, cables{lan}, true},
		"one more path to an interface":      {cables{lan, lan}, cables{lan}, true},
		"one more that is slow":              {cables{management, lan}, cables{lan}, false},
		"one more that is far":               {cables{vpn, lan}, cables{lan}, false},
		"a fast cable for two poor ones":     {cables{lan}, cables{management, vpn}, true},
		"a near cable for a faster detour":   {cables{management}, cables{vpn}, true},
		"the user's choice for a nearer one": {cables{vpn}, cables{notOffered}, true},
	} {
		if got, reverse := isBetter(c.these, c.those), isBetter(c.those, c.these); got != c.better || reverse {
			t.Errorf("%s: better is %v, want %v; the reverse is %v", name, got, c.better, reverse)
		}
	}
}

func linkOver(c *cable) *link {
	return &link{resumes: true, sender: sender{epoch: 2, out: []*pipe{{}}}, watcher: watcher{paths: []path{{cable: c}}}}
}

func TestOnlyAGoodCableCountsAsLost(t *testing.T) {
	for other, want := range map[*cable]bool{lan: false, twin: true, management: false, vpn: false, notOffered: false} {
		l := linkOver(lan)
		l.cables = map[string]*cable{lan.Name: lan, other.Name: other}
		if got := l.hasLostCable(); got != want {
			t.Errorf("%q: got %v, want %v", other.Name, got, want)
		}
	}
}

func TestAnOptionalSetFromBeforeAFailureIsRefused(t *testing.T) {
	begunIn := func(epoch uint64) set {
		return set{{cable: lan, assignment: assignment{Optional: true, Replaces: epoch}}}
	}
	l := linkOver(management)
	if !l.wants(begunIn(l.epoch)) {
		t.Error("a better set is refused")
	}
	if l.wants(begunIn(l.epoch - 1)) {
		t.Error("a set is taken that was begun before the present streams")
	}
	l.searches[sends] = new(search)
	if l.wants(begunIn(l.epoch)) {
		t.Error("a set is taken in place of a repair")
	}
}
