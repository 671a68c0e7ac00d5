// Package exec is the interface between a communicator and the code that runs its calls. It holds types only.
//
// An [Executor] runs calls. There is one for host memory (package host), one for ranks that share a GPU (gpu/shared), and two for
// any other ranks (gpu/sched and gpu/message). Package gpu is an Executor too: it hands each call on CUDA memory to the right one.
//
// Calls reach an executor in groups, and a single call is a group of one. A group goes through these steps:
//
//  1. [Executor.Post] takes each call, and returns the [Op] that stands for the group so far.
//  2. [Op.Launch] starts them all.
//  3. A caller that blocks then calls [Op.Finish]. Any other keeps the Op, and may join, poll or wait for it.
//
// Outside the data path, the monitor and recovery read the state of a rank's calls through an [Inspector].
//
// Start reading at executor.go.
package exec
