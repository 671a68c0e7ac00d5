// Package plan turns a collective into a schedule, as data, and proves schedules right. It takes values and returns values: it
// does no I/O, reads no clock and keeps no lock.
//
// A [Schedule] is one rank's list of steps. A step copies or reduces its sources, and gives the result to its destinations.
// Each of those is a block of the call's input or output, a cell of scratch memory, or a message to or from a peer. The host
// engine and the GPU kernels run the same schedules.
//
// A schedule does not depend on the count. Its runner cuts every block into tiles that fit a link's slots. It runs all the
// steps on the first tile of each block, then on the second, and so on. It may work on several tiles at once, if each has
// links and scratch memory of its own.
//
// A [Planner] serves one communicator. [Planner.Choose] picks the cheapest [Shape] for a call: an algorithm, and the form that
// it takes. [Planner.Schedule] then makes a rank's steps for that shape. All ranks choose alike, because they hold the same
// [Cluster] and [Rules].
//
// Start reading at schedule.go, and then at allReduce in direct.go, which is a whole algorithm in four lines.
//
//   - algorithms.go: the table of all algorithms. A new algorithm needs one function and one row there.
//   - direct.go, pxn.go, collnet.go and pieces.go: the algorithms. Those in pieces.go are built from flow.go and tree.go.
//   - choose.go, cost.go and cluster.go: the choice, the cost model, and what that assumes of the hardware.
//   - load.go and narrow.go: what a runner with its own cost model, and a limit on a step's operands, needs.
//   - check.go: the checker, which runs schedules on symbols. The tests give it every row of the table.
package plan
