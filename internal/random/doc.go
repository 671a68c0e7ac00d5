// Package random makes numbers that must differ between processes. It keeps no state.
//
// math/rand cannot serve. Go seeds it from bytes that the kernel gives a process at exec. goccl's runtime starts inside someone else's
// process, often after a fork, so all the children of one parent would draw the same numbers.
package random
