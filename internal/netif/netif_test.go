package netif

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"testing"
	"testing/synctest"
	"time"
)

func TestNames(t *testing.T) {
	for text, want := range map[string]string{
		"eth": "eth0 eth10", "=eth1,ib0": "ib0", " ^ eth , docker": "ib0", "^=eth0": "eth10 ib0 docker0",
	} {
		var names Names
		var got []string
		err := names.Parse(text)
		for _, name := range []string{"eth0", "eth10", "ib0", "docker0"} {
			if names.Has(name) {
				got = append(got, name)
			}
		}
		if err != nil || fmt.Sprint(got) != "["+want+"]" {
			t.Errorf("%q has %v; %v", text, got, err)
		}
	}
}

func TestPorts(t *testing.T) {
	for text, want := range map[string]Ports{
		"50000-50999": {50000, 50999}, "7 : 7": {7, 7}, "10..20": {10, 20}, "9-8": {}, "0-5": {}, "1-65536": {}, "80": {80, 80}, "80-": {},
	} {
		var got Ports
		if err := got.Parse(text); got != want || (err != nil) != (want == Ports{}) {
			t.Errorf("%q: got %v, %v", text, got, err)
		}
	}
}

func TestAnAddressThatBothHaveIsNoRoute(t *testing.T) {
	docker, theirs := netip.MustParseAddr("172.17.0.1"), netip.MustParseAddr("192.0.2.7")
	peer, own := MakeAddress(NetworkID{1}, 9, docker, theirs), MakeAddress(NetworkID{2}, 9, docker)
	if got := fmt.Sprint(peer.Routes(own), own.Routes(own)); got != "[192.0.2.7:9] [127.0.0.1:9 [::1]:9]" {
		t.Error(got)
	}
}

func TestRacePrefersTheFirstRouteButDoesNotWaitForIt(t *testing.T) {
	const never, fails = time.Hour, -1
	for _, c := range []struct {
		delays []time.Duration
		winner int
	}{{[]time.Duration{attemptDelay / 2, 0}, 0}, {[]time.Duration{never, fails, 0}, 2}, {[]time.Duration{fails, fails}, -1}} {
		synctest.Test(t, func(t *testing.T) {
			start, routes := time.Now(), []int{0, 1, 2}[:len(c.delays)]
			winner, failures := Race(t.Context(), routes, func(ctx context.Context, route int) (*int, error) {
				if c.delays[route] == fails {
					return nil, errors.New("refused")
				}
				select {
				case <-time.After(c.delays[route]):
					return &route, nil
				case <-ctx.Done():
					return nil, ctx.Err()
				}
			}, func(*int) {})
			if (winner == nil) != (c.winner < 0) || winner != nil && *winner != c.winner || time.Since(start) > attemptDelay {
				t.Errorf("%v: got %v after %v; %v", c.delays, winner, time.Since(start), failures)
			}
		})
	}
}
