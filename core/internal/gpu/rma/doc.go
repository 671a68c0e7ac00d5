// Package rma has remote memory access on CUDA memory: windows, puts and signals on streams, and the device communicators with
// which users' own kernels communicate. Its Comm is the executor of one-sided calls.
//
// A team is consecutive ranks of one host. Each rank has a page of pinned memory with its signals (page.go). The members of a team
// map each other's pages and, where they can, each other's windows (window.go). A put is then one kernel that copies and signals,
// and a wait is a stream's wait on the page (calls.go).
//
// Anything else goes through the hosts, in chunks. A kernel fills a send queue in pinned memory, a goroutine sends from it
// (send.go), and a goroutine on the other side fills that rank's receive queue (receive.go). The waiter's own kernel empties that,
// so no stream depends on a driver call of a background thread.
//
// A Comm owns its pages, its windows' mappings and its goroutines. Start reading at group.go for calls, and at Comm.Register for
// windows.
package rma
