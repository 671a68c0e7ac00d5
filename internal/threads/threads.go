// Package threads lets the core ask for the threads that its ranks will need, before it needs them.
//
// The Go runtime ends the process when it cannot make a thread. In someone else's process that is not acceptable, so the C
// libraries keep a reserve for it. A Go program has no reserve, and there this package does nothing.
package threads

import "sync/atomic"

var reserver atomic.Pointer[func(ranks int) error]

// SetReserver is called once, by the C library, as the runtime starts.
func SetReserver(reserve func(ranks int) error) { reserver.Store(&reserve) }

// Reserve provides for a process that holds so many ranks of one communicator. Its error names the limit in the way.
func Reserve(ranks int) error {
	reserve := reserver.Load()
	if reserve == nil {
		return nil
	}
	return (*reserve)(ranks)
}
