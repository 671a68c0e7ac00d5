// The kernels of one-sided calls. `make kernels` compiles them to onesided.ptx; onesided.go mirrors their arguments.

#include "goccl_device.h"

using namespace goccl::detail;

// A rank's puts to one peer run one at a time, so they share a count of finished blocks.
struct Put {
  Status* status;
  u32* blocksDone;
  u64 from;
  Label label;  // `value` is the signal's new count

  // Through the host:
  Queue* queue;
  u64* tickets;

  // Or straight into the peer's memory, at the address `label.offset`, while its gate holds the key:
  const volatile u64* gate;
  u64 key;
  volatile u64 *active, *signal, *finished;
  u64 number;
};

struct Land {
  Status* status;
  Drain* drain;
  Hold hold;
};

#define ONE_SIDED extern "C" __global__ void __launch_bounds__(256)

GOCCL_INLINE bool isLastBlock(u32* blocksDone) {
  return firstThread([&] {
    __threadfence_system();
    if (atomicAdd(blocksDone, 1u) + 1 < gridDim.x) return false;
    *blocksDone = 0;
    __threadfence_system();
    return true;
  });
}

// A peer closes its gate and then reads `active`, so either it sees that this may be running, or this does nothing.
ONE_SIDED putDirectly(const __grid_constant__ Put p) {
  const bool open = firstThread([&] {
    *p.active = p.number;
    __threadfence_system();
    if (p.status->failed) return false;
    if (*p.gate == p.key) return true;
    if (p.label.bytes > 0) p.status->refused = (u64)p.label.rank << 32 | p.label.window;
    return false;
  });
  const u64 share = (p.label.bytes / gridDim.x / 4096 + 1) * 4096, first = share * blockIdx.x;
  if (open && first < p.label.bytes) {
    copyBytes(p.label.offset + first, p.from + first, p.label.bytes - first < share ? p.label.bytes - first : share);
  }
  if (isLastBlock(p.blocksDone) && threadIdx.x == 0) {
    if (open && p.signal && !p.status->failed && !p.status->refused) *p.signal = p.label.value;
    __threadfence_system();
    *p.active = 0, *p.finished = p.number;
  }
}

// The last chunk has no data, so that its place in the queue follows every block's.
ONE_SIDED putThroughHost(const __grid_constant__ Put p) {
  for (u64 at = (u64)blockIdx.x * chunkBytes; at < p.label.bytes; at += (u64)gridDim.x * chunkBytes) {
    const u64 bytes = p.label.bytes - at < chunkBytes ? p.label.bytes - at : (u64)chunkBytes;
    const Label part = {p.label.offset + at, bytes, 0, p.label.rank, p.label.window, goccl::none, goccl::none};
    if (!post(p.status, p.queue, p.tickets, part, (const void*)(p.from + at))) break;
  }
  if (isLastBlock(p.blocksDone)) {
    post(p.status, p.queue, p.tickets, {p.number, 0, p.label.value, p.label.rank, 0, p.label.signal, 0}, nullptr);
  }
}

// A failure ends the wait that this follows, and empties the chunks that had not been delivered.
ONE_SIDED land(const __grid_constant__ Land l) {
  drain(l.status, l.drain);
  if (threadIdx.x == 0 && l.status->failed) holdStream(l.hold);
}
