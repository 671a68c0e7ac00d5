// Package call describes one communication call, checked and ready to run, in the terms that every executor shares. It holds
// types and pure functions, and owns no resource.
//
// A [Call] is one rank's part in an operation: a [Signature], on which the ranks must agree, and this rank's buffers. Start
// reading at call.go.
//
//   - signature.go: comparing two ranks' calls, and the errors that show both.
//   - journal.go: the recent calls that a rank remembers, for dumps and for goccl status.
//   - view.go and strided.go: host memory that is not contiguous, which a call packs and unpacks.
package call
