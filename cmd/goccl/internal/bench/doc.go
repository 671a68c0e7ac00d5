// Package bench is `goccl bench`. It starts ranks of goccl and of the libraries that goccl is compared with, times the
// same calls on each in turn, checks their results, and prints a report.
//
// This process only coordinates. Each rank is a worker process, which takes simple commands over a socket (worker.go).
// The package owns those processes, a scratch directory, and any network namespaces, and leaves none of them behind.
//
// These are its terms:
//
//   - An implementation is goccl or another library (implementation.go).
//   - A problem is one call to time: an operation, a type, a size and a number of ranks (problem.go).
//   - A sweep is all the problems that the flags ask for (options.go).
//   - A job is the worker processes of one implementation (job.go).
//   - A testbed has the jobs of all implementations, for one number of ranks (testbed.go).
//
// Start at Run, in measure.go.
package bench
