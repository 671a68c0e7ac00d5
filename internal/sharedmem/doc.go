// Package sharedmem allocates host memory that the other ranks of this host can read and write directly.
//
// All of a process's allocations are ranges of one sparse file in memory, the heap. A peer gets that file once, with its link, and
// maps it as a [View]. So an allocation needs no descriptor and no message, and is named between processes by its offset. Freeing
// punches a hole in the file, which gives the pages back whoever has them mapped. The file never shrinks, so no peer can fault on it.
//
// Start reading at heap.go. cache.go reuses what has just been freed, and forks.go keeps a range for as long as a forked child has it.
package sharedmem
