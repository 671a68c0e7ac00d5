package netif

import (
	"io"
	"net"
	"testing"
)

func TestAdvertisedAddressesAsPeopleWriteThem(t *testing.T) {
	for text, want := range map[string]Advertised{
		"203.0.113.7": {"203.0.113.7", 0}, "home.example:29600": {"home.example", 29600}, "2001:db8::1": {"2001:db8::1", 0},
		"[2001:db8::1]": {"2001:db8::1", 0}, "[2001:db8::1]:5": {"2001:db8::1", 5},
		":29600": {}, "a:0": {}, "a:70000": {}, "a:http": {}, "tcp://a:5": {}, "a b": {},
	} {
		var got Advertised
		if err := got.Parse(text); got != want || (err != nil) != (want == Advertised{}) {
			t.Errorf("%q gives %+v, %v", text, got, err)
		}
	}
}

func TestListenersShareOneForwardedPort(t *testing.T) {
	free, err := net.ListenTCP("tcp", nil)
	if err != nil {
		t.Fatal(err)
	}
	_ = free.Close()
	choice := Choice{Advertised: Advertised{"127.0.0.1", portOf(free)}}
	routes := map[string]Route{}
	for _, name := range []string{"data", "control"} {
		l, address, err := choice.Listen()
		if err != nil || address.Forwarded.Port() != portOf(free) {
			t.Fatal(address, err)
		}
		defer l.Close()
		routes[name] = Route{address.Forwarded, address.Port}
		go func() {
			if conn, err := l.Accept(); err == nil {
				_, _ = io.WriteString(conn, name)
				_ = conn.Close()
			}
		}()
	}
	for name, route := range routes {
		conn, err := route.Dial(t.Context())
		if err != nil {
			t.Fatal(err)
		}
		if text, _ := io.ReadAll(conn); string(text) != name {
			t.Errorf("%q answered for %s", text, name)
		}
		_ = conn.Close()
	}
}
