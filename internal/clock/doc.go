// Package clock measures the time during which this process could run, and is what every timeout in goccl counts.
//
// A scheduler may stop a whole job for minutes, with SIGSTOP or the cgroup freezer, or by pausing its virtual machines. The
// system's monotonic clock goes on meanwhile, so every timeout based on it would expire the moment the job resumed.
//
// Nothing tells a library that it was stopped, so the package infers it. While the clock is in use, a timer reads it four times a
// second. A longer gap between two readings means that the process was not running, and is left out. So a stop adds at most
// 125 ms to the clock, except that one shorter than 400 ms may go unnoticed.
//
// The clock is in use while a Timer or a context from this package is pending, and for two seconds after a call of Now. At other
// times the package wakes no thread, and does not notice stops. Code that compares two readings must therefore poll at least that
// often, or use a Timer.
//
// The package owns the process's one clock and the timer that samples it. Start reading at clock.go. timer.go, context.go and
// conn.go put timers, contexts and I/O limits on that clock.
package clock
