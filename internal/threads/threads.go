package threads

import "sync/atomic"

var reserver atomic.Pointer[func(ranks int) error]

// SetReserver is called once, by the C library, as the runtime starts.
func SetReserver(reserve func(ranks int) error) { reserver.Store(&reserve) }

// Reserve sets aside threads for a process that holds the given number of ranks of one communicator. Its error names the limit
// that prevents it.
func Reserve(ranks int) error {
	reserve := reserver.Load()
	if reserve == nil {
		return nil
	}
	return (*reserve)(ranks)
}
