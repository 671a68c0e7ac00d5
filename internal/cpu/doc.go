// Package cpu has two hints to a core that Go does not offer: a pause for spin loops, and a prefetch. They are written in
// assembly.
package cpu
