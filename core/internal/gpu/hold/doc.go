// Package hold decides what becomes of a CUDA stream whose call has failed.
//
// A program enqueues work behind a call long before the call runs, and that work must not run on a failed call's output. So on
// every path, the last kernel of a failed call waits in holdStream (kernels/hold.h) until the host gives one of two answers:
//
//   - Release. The program has dealt with the failure, so its stream goes on and the GPU stays usable.
//   - Trap. The kernel faults the CUDA context, so that nothing behind it runs and the next synchronisation fails.
//
// The answers travel through pinned memory. They need no driver call, since the driver may block every thread while a stream is
// held. trap.go then makes sure that a trap takes effect.
//
// A [Controller] owns that memory for one rank of a communicator. device/guard.go enqueues the kernels. Start reading at
// Controller.Fail.
package hold
