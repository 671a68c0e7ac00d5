// How a kernel keeps its stream from running on the output of a failed call. Package hold is the host's side.
#ifndef GOCCL_HOLD_H_
#define GOCCL_HOLD_H_

#include "formats.h"

// HoldState is in pinned host memory.
struct HoldState {
  volatile u64 trapBelow;  // A failed call with a lower number traps.
  volatile u32 released;   // Any other lets its stream go on.
  volatile u32 holding;    // Some kernel has come here.
  volatile u32 trapping;   // A kernel is about to trap,
  volatile u32 mayTrap;    // and the host has logged why, and has got its turn.
};

struct Hold {
  HoldState* state;  // null on a stream of goccl's own, which no work of the program follows
  u64 call;          // its number among the communicator's calls
};

INLINE void sleepBriefly() {
#ifndef __CUDACC__
  relax();
#elif __CUDA_ARCH__ >= 700
  __nanosleep(10000);
#endif
}

// This stores to an address that is never mapped. The trap instruction will not do: when several processes on one GPU
// execute it at once, the driver can lose one of the exceptions, and that process then waits for ever.
INLINE void faultContext() {
#ifdef __CUDACC__
  for (;; __threadfence_system()) *(volatile u32*)8 = 0;
#else
  __trap();
#endif
}

// One thread calls this after its call has failed. It returns if the host releases the stream. Otherwise it faults the
// context, so that the program's next synchronisation fails.
INLINE void holdStream(const Hold& hold) {
  HoldState* state = hold.state;
  if (!state) return;
  state->holding = 1;
  for (;; sleepBriefly()) {
    // The host writes trapBelow before released, so they are read in the other order.
    const bool released = state->released;
    __threadfence_system();
    if (hold.call < state->trapBelow) break;
    if (released) return;
  }
  // The program may exit as soon as it sees the fault. So the host first gets five seconds in which to log the cause,
  // and to wait for the faults of the GPU's other processes.
  state->trapping = 1;
  for (const u64 start = now(); !state->mayTrap && now() - start < 5000000000;) sleepBriefly();
  faultContext();
}

#endif
