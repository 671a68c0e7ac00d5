package netif

import (
	"fmt"
	"net"
	"strings"

	"github.com/pkg/errors"
)

// Check returns an error if NCCL_SOCKET_IFNAME leaves this host no interface, not even loopback. Other hosts could never
// reach it, and would only find that out by waiting.
func (c Choice) Check() error {
	if c.Interfaces.Has("lo") || len(c.Offers()) > 0 {
		return nil
	}
	usable := Choice{Family: c.Family}.Offers()
	if c.Interfaces.except && len(usable) == 0 {
		return nil // the host has only loopback, whatever the list leaves out
	}
	family := ""
	if c.Family != AnyFamily {
		family = fmt.Sprintf("IPv%d ", c.Family)
	}
	return errors.Errorf("NCCL_SOCKET_IFNAME=%s matches no interface of this host that is up and has an %saddress; "+
		"its interfaces are %s. Name one of those, or unset it", c.Interfaces, family, describeInterfaces())
}

func describeInterfaces() string {
	interfaces, err := net.Interfaces()
	if err != nil {
		return fmt.Sprintf("unknown (%v)", err)
	}
	states := map[string]string{}
	for _, offer := range (Choice{}).Offers() {
		states[offer.Name] = strings.Trim(fmt.Sprint(offer.IPs), "[]")
	}
	var descriptions []string
	for _, i := range interfaces {
		state := states[i.Name]
		switch {
		case i.Flags&net.FlagUp == 0:
			state = "down"
		case i.Flags&net.FlagLoopback != 0:
			state = "this host only"
		case state == "":
			state = "no address"
		}
		descriptions = append(descriptions, fmt.Sprintf("%s (%s)", i.Name, state))
	}
	return strings.Join(descriptions, ", ")
}
