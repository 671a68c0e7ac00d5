// Package netif chooses the addresses and ports at which a process offers itself to other hosts, and the routes by which it
// reaches them. Its only state is the socket on a forwarded port (advertise.go).
//
// A [Choice] is what the user's settings allow. [Choice.Listen] opens a port and returns an [Address], which travels to the
// peers. A peer turns that into a list with [Address.Routes], and tries those with [Race]. Start reading at listener.go.
package netif
