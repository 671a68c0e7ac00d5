// Package threads lets the core ask for the threads that its ranks will need, before it needs them.
//
// The Go runtime ends the process when it cannot make a thread. In someone else's process that is not acceptable, so the C
// libraries keep a reserve for it. A Go program has no reserve, and there this package does nothing.
//
// The package owns only the function that the C library has given to [SetReserver]. The core calls [Reserve].
package threads
