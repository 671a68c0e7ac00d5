// Package rounds launches a call whose kernel waits for other ranks, in one of three ways.
//
// Usually one launch does, and the kernel spins. But processes take turns on a GPU, so one that spins there wastes its turn. Its call
// then takes several rounds. A round's kernel goes on while it can, and pauses when it would have to wait. The stream waits on a flag in
// pinned memory, lowers it, and runs the next round. The number of rounds is fixed beforehand, so a graph can capture them. If too few
// were enqueued, the last one spins. If too many were, the rest find nothing to do.
//
// Where not even a stream may wait, the host does so instead, and launches each round when it can run.
//
// The peers need not know which way a rank takes. They only ring its bell, which a goroutine of package conn passes to the GPU's
// [Waker]. Start reading at launcher.go.
package rounds
