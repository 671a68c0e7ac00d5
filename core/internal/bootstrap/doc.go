// Package bootstrap gets a communicator's unique id from rank 0 to the other ranks, for programs that do not pass it themselves.
//
// store.go does that through a key-value store, such as torch's. launcher.go does it for processes that torchrun, mpirun or srun has
// started. Each calls a [Join] with the id, and offers the id to the other ranks for as long as that takes. The package keeps only
// what tells a process's successive communicators apart.
package bootstrap
