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

// checkNetwork reads the flags that describe a simulated network.
func (s *sweep) checkNetwork() (err error) {
	switch {
	case s.Link == "" && (s.Delay != 0 || s.Loss != ""):
		return errors.New("--delay and --loss need --link")
	case s.Link == "":
		return nil
	case s.Hosts == 1:
		return errors.New("--link needs --hosts")
	case s.Delay < 0 || s.Delay > maxDelay:
		return errors.Errorf("--delay %v: want a round trip of 0 to %v", s.Delay, maxDelay)
	}
	s.network = &netns.Config{Hosts: s.Hosts, NoIPv6: true, Delay: s.Delay}
	if s.network.Rate, err = units.ParseSpeed(s.Link); err != nil {
		return errors.Wrap(err, "--link")
	}
	s.network.Loss, err = parseLoss(s.Loss)
	return err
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
	Link         float64 `json:"link_gbps,omitempty"` // headers included
	Delay        float64 `json:"delay_us,omitempty"`
	Loss         float64 `json:"loss,omitempty"`
	RelayCeiling float64 `json:"relay_ceiling_gbps,omitempty"`
	RelayLimited bool    `json:"relay_limited,omitempty"`
}

func (s *sweep) networkFields() networkFields {
	c := s.network
	if c == nil {
		return networkFields{}
	}
	return networkFields{Link: c.Rate / 1e9, Delay: float64(c.Delay) / 1e3, Loss: c.Loss,
		RelayCeiling: s.relayCeiling / 1e9, RelayLimited: c.RelayLoad() > s.relayCeiling}
}

func (n networkFields) describeNetwork(hosts int) string {
	parts := []string{fmt.Sprintf("on %s with links of %s GB/s", plural(hosts, "host"), figure(n.Link))}
	if n.Delay > 0 {
		parts = append(parts, fmt.Sprintf("a round trip of %.6g ms", n.Delay/1e3))
	}
	if n.Loss > 0 {
		parts = append(parts, fmt.Sprintf("%.6g%% loss", 100*n.Loss))
	}
	return strings.Join(parts, ", ")
}
