// Package poll is how a host waits for something that cannot wake it, such as a flag that the GPU writes in pinned memory.
//
// Every polling loop of the GPU packages is paced by a [Backoff], either directly or through [Until] and [Every]. Where another
// goroutine or another process can say that the wait is over, a loop sleeps on an [Event] or a [Doorbell] instead.
//
// The package holds no state of its own. Start reading at backoff.go.
package poll
