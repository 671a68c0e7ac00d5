// The kernel that posts sends and receives, or waits for them. mover.h explains how they travel. messages.go mirrors
// the structures.
#ifndef GOCCL_MESSAGES_H_
#define GOCCL_MESSAGES_H_

#include "started.h"

enum { inlineMessages = 24, messageThreads = 256 };

// Tally is GPU memory in which a launch's warps count themselves.
struct Tally {
  u32 finished;  // with the launch's own messages
  u32 left;      // with those that paused counted again from bit 10, and those that stopped from bit 20
};

struct MessageCall {
  Tally* tally;
  u64* ended;  // in pinned memory; set by the last round
  Hold hold;
  Round round;
  const Message* spilled;     // null if they fit below
  const StartedTable* table;  // null unless the last block moves its messages
  u32 count;
  u8 posts;  // the stream has now reached the launch's own messages
  u8 waits;  // for them
  u8 hasOthers;
  Message messages[inlineMessages];
};

// The warp that leaves last tells the host, and holds the stream if any has stopped.
INLINE void leaveMessages(const MessageCall& c, u32 warps, Outcome outcome) {
  u32 left = 1 | (outcome == paused) << 10 | (outcome == stopped) << 20;
  if (warps > 1) {
    fenceGPU();
    left += atomicAdd(&c.tally->left, left);
    if (left % 1024 < warps) return;
  }
  poke(&c.tally->left, 0), poke(&c.tally->finished, 0);
  c.round.end(left >> 10 & 1023);
  if (c.waits && !c.round.isLast()) return;
  fenceSystem();
  poke(c.ended, 1);
  if (left >> 20) holdStream(c.hold);
}

INLINE void serveMessages(const MessageCall& c, StartedTable& copy) {
  u32 blocks = gridDim.x - (c.table != nullptr), warps = blocks * (blockDim.x / warp);
  u32 allWarps = gridDim.x * (blockDim.x / warp);
  if (blockIdx.x == blocks) {
    moveStarted(c.table, copy, c.round, &c.tally->finished, warps);
    if (Mover::first()) leaveMessages(c, allWarps, done);
    return;
  }
  Server server = {c.spilled ? c.spilled : c.messages, c.count, threadIdx.x / warp * blocks + blockIdx.x, warps,
                   c.round};
  if (c.posts && !c.round.resumes) server.post();
  Outcome outcome = done;
  if (c.posts && !c.waits) {
    server.pass(false, 0);
    server.handOver();
  } else {
    outcome = server.run(
        [&] {
          if ((c.hasOthers || c.table) && Mover::first()) atomicAdd(&c.tally->finished, 1u);
        },
        [&] { return c.waits && Mover::load(&c.tally->finished) == warps; });
  }
  if (Mover::first()) leaveMessages(c, allWarps, outcome);
}

#endif
