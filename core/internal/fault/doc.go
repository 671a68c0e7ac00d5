// Package fault classifies goccl's errors, so that every front end and every rank reports one cause the same way.
//
// An [Error] has a [Code] and fields for programs, and a message for people. Nothing decides anything from the message. A [Latch]
// keeps a communicator's first failure. [Go] and [Guard] keep a panic from ending the host process. Start reading at fault.go.
package fault
