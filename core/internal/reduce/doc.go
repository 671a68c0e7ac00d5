// Package reduce defines the element types and the operators, and reduces host memory in goccl's fixed order. It owns no
// memory and starts no thread.
//
// The fixed order is a binary tree over the ranks, which [Split] defines. Narrow floating-point types are summed as float32
// and rounded once. So a result depends only on the inputs and the number of ranks.
//
// Start reading at types.go, and then at reference.go. [Reference] is slow and plain, and defines the bits that every kernel
// must produce, on a CPU or a GPU. [Job.Run] in run.go is the fast form. It calls the C kernels in kernels.h, which are
// compiled once for each instruction set and chosen in dispatch.c.
package reduce
