// How a graph's kernels move the messages that the program has started outside the graph. Their peers may need those
// first, and no other kernel may be able to run meanwhile. An eager launch has such messages in its argument, but a
// graph's arguments are fixed. So each captured kernel has one more block, which reads them from a table.
// messages.go mirrors the table.
#ifndef GOCCL_STARTED_H_
#define GOCCL_STARTED_H_

#include "mover.h"

enum { mostInTable = 128 };

// StartedTable is a GPU's, in pinned host memory. The host rewrites it at any time, so a block works on a copy.
struct StartedTable {
  u64 state;  // a version, which is odd during a change, above the count of messages
  Message messages[mostInTable];
};

// A warp calls this.
INLINE void copyTable(const StartedTable* table, StartedTable& copy) {
  for (;; relax()) {
    u64 state = Mover::load(&table->state);
    if (state >> 32 & 1) continue;
    u32 words = (u32)state * (sizeof(Message) / sizeof(u64));
#pragma unroll 1
    for (u32 i = inWarp(); i < words; i += warp) ((u64*)copy.messages)[i] = acquire((const u64*)table->messages + i);
    __syncwarp();
    if (words != 0 && Mover::load(&table->state) != state) continue;
    if (Mover::first()) copy.state = state;
    return;
  }
}

// A whole block calls this. It moves the table's messages until they are over, or until `ended` reaches `all`.
static __device__ __noinline__ void moveStarted(const StartedTable* table, StartedTable& copy, Round round,
                                                const u32* ended, u32 all) {
  if (threadIdx.x < warp) copyTable(table, copy);
  syncThreads<0>(blockDim.x);
  if ((u32)copy.state == 0) return;
  Server{copy.messages, (u32)copy.state, threadIdx.x / warp, blockDim.x / warp, round}.run(
      [] {}, [&] { return Mover::load(ended) == all; });
  syncThreads<0>(blockDim.x);
}

#endif
