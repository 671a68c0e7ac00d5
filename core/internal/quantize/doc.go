// Package quantize sums values that travel in 8 or 4 bits. docs/reference/numerics.md states the format, and the result to the last bit.
//
// A reduction has three steps, each of which is a method of [Job]:
//
//  1. Every rank adds its error feedback to its values and encodes them. What the encoding leaves out is the new feedback.
//  2. One rank decodes everyone's, and sums them in float32 in the fixed order. For an all-reduce it encodes the sum, and adds what that
//     leaves out to its own feedback.
//  3. Every rank decodes the sum.
//
// The package keeps no state and moves no data between ranks. Start reading at job.go. block.h has the arithmetic of one value.
package quantize
