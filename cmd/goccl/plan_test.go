package main

import (
	"bytes"
	"strings"
	"testing"
)

func plan(flags string) (string, error) {
	var out bytes.Buffer
	root := rootCommand()
	root.SetArgs(strings.Fields("plan " + flags))
	root.SetOut(&out)
	root.SetErr(&out)
	err := root.Execute()
	return strings.Join(strings.Fields(out.String()), " "), err
}

func TestPlans(t *testing.T) {
	for flags, want := range map[string]string{
		"--ranks 8 --bytes 14GB --link 450GB/s --algo ring":                          "connections ring other 0.0547 s 24.5 GB",
		"--ranks 8 --bytes 14GB --link 32GB/s --algo Ring":                           "ring other 0.766 s 24.5 GB",
		"--ranks 4 --hosts 2 --bytes 1GB --link 8Gbit/s --algo halving,hierarchical": "hierarchical halving fixed 1 s 1.5 GB 1 GB 4 1 chosen",
		"--ranks 4 --op AllGather --bytes 4GB --link 1GB/s --algo ring --json":       `"bytes_sent_per_rank": 3000000000`,
		"--ranks 2 --type bfloat16 --op reduce-scatter --bytes 2MB --algo nvls":      "would fall back",
		"--ranks 1 --bytes 0": "chosen",

		"--ranks 2 --bytes 1GB --link 1GB/s --algo allreduce:tree": "needs --any-order butterfly fixed",
		"--ranks 2 --bytes 1GB --link 1GB/s --algo ring":           "unless GOCCL_REPRODUCIBLE=0",
		"--bytes 14GB --link 450GB/s --algo ring --any-order":      "ring other 0.0547 s 24.5 GB 24.5 GB 14 2 chosen",
	} {
		if got, err := plan(flags); err != nil || !strings.Contains(got, want) {
			t.Errorf("%s: %v\n%s\nwant %s", flags, err, got, want)
		}
	}
}

func TestPlanRefusesBadFlags(t *testing.T) {
	for flags, want := range map[string]string{
		"--ranks 16385": "16384", "--ranks 0": "16384", "--bytes lots": "--bytes", "--link 10": "--link", "--op send": "--op",
		"--algo star": "butterfly", "--hosts 3": "divisor", "--latency -1s": "negative", "--ranks-per-host 0": "a host",
	} {
		if _, err := plan(flags); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %q", flags, err, want)
		}
	}
}

func TestListenAddresses(t *testing.T) {
	for text, want := range map[string]string{
		"7000": "127.0.0.1:7000", " :0 ": "127.0.0.1:0", "0.0.0.0": "0.0.0.0:29550", "::1": "[::1]:29550", "[::]:9": "[::]:9",
	} {
		if got := completeAddress(text); got != want {
			t.Errorf("%q: got %s", text, got)
		}
	}
}
