// Package thread tells which thread of a C or Python program is calling goccl, and whether a thread is blocked. The monitor
// uses that to find calls that wait for each other in a cycle.
//
// [Current] returns the calling thread's id. An [Observer] reads /proc to see how long a thread has been blocked, and owns
// only its own notes. All the code is in thread.go.
package thread
