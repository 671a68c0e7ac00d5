// Package memfile makes memfds within the limit on a file's size (ulimit -f). The kernel holds them to it like any
// other file, and answers an attempt to pass it with SIGXFSZ, which kills a program that does not handle that signal.
//
// Start reading at [Create]. The caller owns the file that it returns.
package memfile
