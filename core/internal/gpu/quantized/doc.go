// Package quantized has the GPU's own work in a quantized reduction. It moves nothing between ranks.
//
// Package gpu runs such a call as ordinary calls on bytes, with these kernels between them, so it works wherever those calls do:
//
//	encode, all-to-all, sum and encode, all-gather, decode
//
// A reduce-scatter ends with the sum. The encodings lie in a [Workspace] of a fixed size, so a large call takes these steps for one
// segment after another. A barrier comes last, and stands for the whole call to whoever waits for it.
//
// Start reading at call.go.
package quantized
