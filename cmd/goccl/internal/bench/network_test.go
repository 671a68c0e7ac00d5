package bench

import (
	"encoding/json"
	"strings"
	"testing"
	"time"
)

func TestBadNetworksAreRefused(t *testing.T) {
	const link = "1Gbit/s"
	for want, o := range map[string]Options{
		"--link needs --hosts":   {Hosts: 1, Link: link},
		`--link: "fast"`:         {Hosts: 2, Link: "fast"},
		"need --link":            {Hosts: 2, Delay: time.Second},
		"--delay -1s":            {Hosts: 2, Link: link, Delay: -time.Second},
		"--delay 1h":             {Hosts: 2, Link: link, Delay: time.Hour},
		"--cables needs --hosts": {Hosts: 1, Cables: []string{link}},
		"only one of them":       {Hosts: 2, Link: link, Cables: []string{link}},
		`--cables: ""`:           {Hosts: 2, Cables: []string{link, ""}},
		"up to 8 speeds":         {Hosts: 2, Cables: make([]string, 9)},
		"sites need all of":      {Hosts: 2, Link: link, Sites: 2},
		"--sites 3":              {Hosts: 4, Link: link, Sites: 3, SiteLink: link},
		"--sites 1":              {Hosts: 4, Link: link, Sites: 1, SiteLink: link},
		`--site-link: "10"`:      {Hosts: 4, Link: link, Sites: 2, SiteLink: "10"},
		`--loss "0.1"`:           {Hosts: 2, Link: link, Loss: "0.1"},
		`--loss "100%"`:          {Hosts: 2, Link: link, Loss: "100%"},
		`--loss "-1%"`:           {Hosts: 2, Link: link, Loss: "-1%"},
		`--loss "NaN%"`:          {Hosts: 2, Link: link, Loss: "NaN%"},
	} {
		s := sweep{Options: o}
		if err := s.checkNetwork(); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func TestTheReportDescribesTheNetwork(t *testing.T) {
	for _, c := range []struct {
		Options
		ceiling       float64
		title, fields string
	}{
		{Options{Hosts: 2, Link: "1GB/s"}, 0, "on 2 hosts with links of 1.00 GB/s", `{"link_gbps":1}`},
		{Options{Hosts: 2, Link: "1GB/s", Delay: 40 * time.Millisecond, Loss: "0.5%"}, 1.5e9,
			"on 2 hosts with links of 1.00 GB/s, a round trip of 40 ms, 0.5% loss",
			`{"link_gbps":1,"delay_us":40000,"loss":0.005,"relay_ceiling_gbps":1.5,"relay_limited":true}`},
		{Options{Hosts: 2, Cables: []string{"2GB/s", "1GB/s"}}, 0, "on 2 hosts with cables of 2.00 + 1.00 GB/s",
			`{"link_gbps":3,"cables_gbps":[2,1]}`},
		{Options{Hosts: 4, Link: "9GB/s", Sites: 2, SiteLink: "1GB/s"}, 3e9,
			"on 4 hosts with links of 9.00 GB/s, in 2 sites joined by 1.00 GB/s",
			`{"link_gbps":9,"sites":2,"site_link_gbps":1,"relay_ceiling_gbps":3}`},
	} {
		s := sweep{Options: c.Options, relayCeiling: c.ceiling}
		if err := s.checkNetwork(); err != nil {
			t.Fatal(err)
		}
		fields, _ := json.Marshal(s.networkFields())
		if title := s.networkFields().describeNetwork(c.Hosts); title != c.title || string(fields) != c.fields {
			t.Errorf("got %q and %s, want %q and %s", title, fields, c.title, c.fields)
		}
	}
}
