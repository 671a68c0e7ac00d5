package bench

import (
	"fmt"
	"io"
	"strconv"
	"strings"
	"time"

	"github.com/pkg/errors"

	"goccl/cmd/goccl/internal/units"
	"goccl/internal/netns"
)

const (
	maxDelay    = 10 * time.Second
	ceilingTime = 450 * time.Millisecond
)

// SimulatesNetwork reports whether the hosts are network namespaces.
func (o Options) SimulatesNetwork() bool { return o.Link != "" || len(o.Cables) > 0 }

// checkNetwork reads the flags that describe a simulated network.
func (s *sweep) checkNetwork() error {
	switch {
	case (s.Sites != 0 || s.SiteLink != "") && (s.Sites == 0 || s.SiteLink == "" || s.Link == ""):
		return errors.New("sites need all of --sites, --site-link and --link")
	case !s.SimulatesNetwork() && (s.Delay != 0 || s.Loss != ""):
		return errors.New("--delay and --loss need --link or --cables")
	case !s.SimulatesNetwork():
		return nil
	case s.Link != "" && len(s.Cables) > 0:
		return errors.New("--cables takes the place of --link: give only one of them")
	case s.Hosts == 1 && s.Link != "":
		return errors.New("--link needs --hosts")
	case s.Hosts == 1:
		return errors.New("--cables needs --hosts")
	case len(s.Cables) > netns.MaxCables:
		return errors.Errorf("--cables: want up to %d speeds, not %d", netns.MaxCables, len(s.Cables))
	case s.Sites != 0 && (s.Sites < 2 || s.Hosts%s.Sites != 0):
		return errors.Errorf("--sites %d: want 2 or more, and a divisor of the number of hosts, %d", s.Sites, s.Hosts)
	case s.Delay < 0 || s.Delay > maxDelay:
		return errors.Errorf("--delay %v: want a round trip of 0 to %v", s.Delay, maxDelay)
	}
	loss, err := parseLoss(s.Loss)
	if err != nil {
		return err
	}
	s.network = &netns.Config{Hosts: s.Hosts + s.Reducers, NoIPv6: true, Sites: s.Sites, Delay: s.Delay, Loss: loss}
	return s.parseSpeeds(s.network)
}

func (o Options) parseSpeeds(c *netns.Config) (err error) {
	if o.Link != "" {
		if c.Rate, err = units.ParseSpeed(o.Link); err != nil {
			return errors.Wrap(err, "--link")
		}
	}
	if o.SiteLink != "" {
		if c.SiteRate, err = units.ParseSpeed(o.SiteLink); err != nil {
			return errors.Wrap(err, "--site-link")
		}
	}
	for _, text := range o.Cables {
		rate, err := units.ParseSpeed(text)
		if err != nil {
			return errors.Wrap(err, "--cables")
		}
		c.Cables = append(c.Cables, rate)
	}
	return nil
}

// parseLoss insists on the percent sign, because a bare 0.1 could mean either 10% or 0.1%.
func parseLoss(text string) (float64, error) {
	if text == "" || text == "0" {
		return 0, nil
	}
	number, isPercentage := strings.CutSuffix(strings.TrimSpace(text), "%")
	percent, err := strconv.ParseFloat(strings.TrimSpace(number), 64)
	if isPercentage && err == nil && percent >= 0 && percent < 100 {
		return percent / 100, nil
	}
	return 0, errors.Errorf("--loss %q: want a percentage below 100%%, such as 0.1%%", text)
}

// measureRelay finds what the relay can carry, if the network has one, and warns if that is too little.
func (s *sweep) measureRelay(stderr io.Writer) (err error) {
	if s.network == nil || s.network.RelayLoad() == 0 {
		return nil
	}
	if s.relayCeiling, err = netns.RelayCeiling(ceilingTime); err != nil {
		return errors.Wrap(err, "simulate the network")
	}
	if load := s.network.RelayLoad(); load > s.relayCeiling {
		fmt.Fprintf(stderr, "Warning: these links carry %s GB/s in all, but the relay that delays and loses their packets carries "+
			"only %s GB/s on this machine. The times may show the relay's limit. Ask for slower links or fewer hosts.\n",
			figure(load/1e9), figure(s.relayCeiling/1e9))
	}
	return nil
}

// networkFields is the part of the report that describes a simulated network. Speeds are in the unit of busbw_gbps.
type networkFields struct {
	Link         float64   `json:"link_gbps,omitempty"` // headers included; the sum of Cables, if there are any
	Cables       []float64 `json:"cables_gbps,omitempty"`
	Sites        int       `json:"sites,omitempty"`
	SiteLink     float64   `json:"site_link_gbps,omitempty"`
	Delay        float64   `json:"delay_us,omitempty"`
	Loss         float64   `json:"loss,omitempty"`
	RelayCeiling float64   `json:"relay_ceiling_gbps,omitempty"`
	RelayLimited bool      `json:"relay_limited,omitempty"`
}

func (s *sweep) networkFields() networkFields {
	c := s.network
	if c == nil {
		return networkFields{}
	}
	n := networkFields{Link: c.Rate / 1e9, Sites: c.Sites, SiteLink: c.SiteRate / 1e9, Delay: float64(c.Delay) / 1e3, Loss: c.Loss,
		RelayCeiling: s.relayCeiling / 1e9, RelayLimited: c.RelayLoad() > s.relayCeiling}
	var sum float64
	for _, rate := range c.Cables {
		sum += rate
		n.Link, n.Cables = sum/1e9, append(n.Cables, rate/1e9)
	}
	return n
}

func (n networkFields) describeNetwork(hosts int) string {
	links := "links of " + figure(n.Link)
	if len(n.Cables) > 0 {
		var speeds []string
		for _, speed := range n.Cables {
			speeds = append(speeds, figure(speed))
		}
		links = "cables of " + strings.Join(speeds, " + ")
	}
	parts := []string{fmt.Sprintf("on %s with %s GB/s", plural(hosts, "host"), links)}
	if n.Sites > 0 {
		parts = append(parts, fmt.Sprintf("in %d sites joined by %s GB/s", n.Sites, figure(n.SiteLink)))
	}
	if n.Delay > 0 {
		parts = append(parts, fmt.Sprintf("a round trip of %.6g ms", n.Delay/1e3))
	}
	if n.Loss > 0 {
		parts = append(parts, fmt.Sprintf("%.6g%% loss", 100*n.Loss))
	}
	return strings.Join(parts, ", ")
}
