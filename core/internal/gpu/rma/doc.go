// Package rma has windows of CUDA memory, puts and signals on streams, and the communicators of users' kernels.
//
// A team is consecutive ranks of one host. Its members map each other's pages (page.go) and, where they can, each other's
// windows (window.go). A put is then one kernel that copies and signals, and a wait is a stream's wait on the page.
//
// Anything else goes through the hosts, in parcels: a kernel fills a queue in pinned memory, a goroutine sends from it
// (outbox.go), and one on the other side fills that rank's inbox (inbox.go). The waiter's own kernel empties that, so no
// stream depends on a driver call of a background thread.
package rma
