// Package exit lets the core ask to be told when the process exits. Only a C library can know that, so in a Go program it does nothing.
package exit
