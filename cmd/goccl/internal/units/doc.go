// Package units reads and writes the sizes and speeds in the flags and output of every goccl subcommand. It has no state.
//
// GB is 10^9 bytes and GiB is 2^30, as on a data sheet. A bare G is 2^30, as in nccl-tests. The same goes for the other
// prefixes. Start with ParseSize.
package units
