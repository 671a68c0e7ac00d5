package config

import (
	"strings"
	"testing"
)

func TestProto(t *testing.T) {
	const simple, ll, ll128 = 1, 2, 4
	for text, want := range map[string][3]uint8{ // banned for all-reduce, all-gather and all-to-all
		"LL":                         {simple | ll128, simple | ll128, simple | ll128},
		"^ll128":                     {ll128, ll128, ll128},
		"Simple, LL;allreduce:LL128": {simple | ll, ll128, ll128},
		"allgather:^LL":              {0, ll, 0},
	} {
		p := mustLoad(t, "", "", "NCCL_PROTO="+text).Peers.Proto
		if got := [3]uint8{p.Banned("AllReduce"), p.Banned("AllGather"), p.Banned("AllToAll")}; got != want {
			t.Errorf("%q bans %v, want %v", text, got, want)
		}
	}
	for text, want := range map[string]string{"LL64": "simple, ll, ll128", "^LL,LL128,Simple": "no protocol", "allreduce:": "no protocol"} {
		if err := new(Proto).parse(text); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q gave %v", text, err)
		}
	}
}
