// What the kernels of peer.cu share: connections, and the ways to wait for one. connection.go mirrors the structures.
//
// A connection carries tiles one way between two ranks. It has lanes, each a ring of slots with a header for every
// slot. The sender fills a slot and writes its header. The receiver empties it and counts it as consumed. Each end
// keeps its place in its own GPU's memory, so a graph can replay a launch unchanged. The kernels do not know where a
// connection lies: in a peer's GPU, in host memory that both have pinned, or in front of a proxy.
#ifndef GOCCL_CONNECTION_H_
#define GOCCL_CONNECTION_H_

#include "hold.h"
#include "move.h"

#define METHOD __device__ __forceinline__

enum { warp = 32, maxLanes = 128, maxTags = 1024 };
enum Protocol { simple, ll, ll128, protocols };
enum : u32 { stopBit = 1u << 31 };

#ifdef __CUDA_ARCH__
enum { pollsPerLook = 1024 };
#define ACCESS(name, type, suffix, letter)                                            \
  INLINE type name(const type* at) {                                                  \
    type value;                                                                       \
    asm volatile("ld." suffix " %0, [%1];" : "=" letter(value) : "l"(at) : "memory"); \
    return value;                                                                     \
  }
ACCESS(peek, u32, "relaxed.sys.u32", "r")
ACCESS(peek, u64, "relaxed.sys.u64", "l")
ACCESS(acquire, u32, "acquire.sys.u32", "r")
ACCESS(acquire, u64, "acquire.sys.u64", "l")
INLINE void poke(u32* at, u32 v) { asm volatile("st.relaxed.sys.u32 [%0], %1;" ::"l"(at), "r"(v) : "memory"); }
INLINE void poke(u64* at, u64 v) { asm volatile("st.relaxed.sys.u64 [%0], %1;" ::"l"(at), "l"(v) : "memory"); }
INLINE Pack peek(const Pack* at) {
  Pack p;
  asm volatile("ld.relaxed.sys.global.v2.u64 {%0, %1}, [%2];"
               : "=l"(p.words[0]), "=l"(p.words[1])
               : "l"(at)
               : "memory");
  return p;
}
INLINE Pack acquire(const Pack* at) {
  Pack p;
  asm volatile("ld.acquire.sys.global.v2.u64 {%0, %1}, [%2];"
               : "=l"(p.words[0]), "=l"(p.words[1])
               : "l"(at)
               : "memory");
  return p;
}
INLINE void poke(Pack* at, Pack p) {
  asm volatile("st.relaxed.sys.global.v2.u64 [%0], {%1, %2};" ::"l"(at), "l"(p.words[0]), "l"(p.words[1]) : "memory");
}
INLINE void fenceGPU() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }
INLINE void fenceSystem() { asm volatile("fence.acq_rel.sys;" ::: "memory"); }
INLINE void fenceInOrder() { asm volatile("fence.sc.sys;" ::: "memory"); }
INLINE void relax() {}
INLINE void nap() { __nanosleep(500); }

// Waits for so many threads. Warps of different roles come to one barrier from different places in the code, which PTX
// allows of `barrier` and not of `bar`. It carries no vote, because compute-sanitizer takes `barrier.red` for
// `bar.red`.
template <int Barrier>
INLINE void syncThreads(u32 threads) {
  __syncwarp();  // Lanes that waited for different peers go on as one.
  asm volatile("barrier.sync %0, %1;" ::"n"(Barrier), "r"(threads) : "memory");
}

// These two also order the warp's accesses to memory.
INLINE u32 vote(bool yes) { return __syncwarp(), __ballot_sync(~0u, yes); }
INLINE u64 valueOf(u32 thread, u64 value) { return __syncwarp(), __shfl_sync(~0u, value, thread); }
#endif

INLINE u32 inWarp() { return threadIdx.x % warp; }

// Header describes the tile in a slot. Each word is stored whole, and has low bits of the tile's number on top. So a
// reader can tell that it has all of them, even if no fence came between.
struct alignas(32) Header {
  u64 stamp;   // of the call, or the tag of a message
  u64 length;  // of the whole block or message; bits 48 to 55 are a message's type
  u64 seq;     // of a collective, or the order of a small message
  u64 wire;    // for a proxy: the bytes in the slot; bits 28 and 29 are their protocol
};

// Need is what a kernel can wait for. A rank's bell has a word for each, which others set when they have provided it.
enum Need { data, room, needs };

// Credit is what the sender polls.
struct Credit {
  u32 consumed[maxLanes];
  u32 flushed[maxLanes];  // by a proxy: the tiles that would arrive even if this process ended now

  // The rest is only for messages.
  u32 proxyBell[needs];
  u32 manyTags;                      // entries beyond the first few have been used
  alignas(128) u32 posted[maxTags];  // one more than the tag of each receive that waits for a large message
};

// Place is one end's in one lane.
struct Place {
  u32 count;     // of tiles so far
  u32 consumed;  // at a sender: as it last saw
};

// Connection is one end's view.
struct Connection {
  Header* headers;  // lane by lane
  Credit* credit;
  Place* places;
  u32* bell;  // of whoever must hear of this end's progress; null if they poll
  u32 peer;
  u32 slotsAt;  // from the headers
  u32 slotBytes;
  u16 depth;  // slots in a lane, a power of two
  u8 lanes, proxied;

  METHOD u32 index(u32 lane, u32 count) const { return lane * depth + (count & (depth - 1)); }
  METHOD u64 slot(u32 index) const { return (u64)headers + slotsAt + (u64)index * slotBytes; }

  METHOD bool hasRoom(u32 lane, Place& place) const {
    if (place.count - place.consumed >= depth) place.consumed = acquire(&credit->consumed[lane]);
    return place.count - place.consumed < depth;
  }

  METHOD bool hasFlushed(u32 lane) const {
    return !proxied || (int)(peek(&credit->flushed[lane]) - peek(&places[lane].count)) >= 0;
  }

  // A fence must come between the progress and this.
  METHOD void ring(Need provided) const {
    if (bell) poke(&bell[provided], 1);
  }
};

INLINE void writeHeader(Header* at, u32 count, u32 stamp, u64 length, u32 seq, u32 protocol, u32 bytes) {
  u64 number = (u64)(count + 1) << 32;
  poke((Pack*)at + 1, Pack{{number | seq, number | protocol << 28 | bytes}});
  poke((Pack*)at, Pack{{number | stamp, number << 24 | length}});
}

// Arrival is what a receiver reads of a header.
struct Arrival {
  bool there;
  u32 stamp;
  u64 length;
};

INLINE Arrival readHeader(const Header* at, u32 count) {
  Pack both = acquire((const Pack*)at);  // Over PCIe, every load of a poll slows all others down.
  u64 stamp = both.words[0], length = both.words[1];
  return {stamp >> 32 == count + 1 && length >> 56 == (u8)(count + 1), (u32)stamp, length << 8 >> 8};
}

// Wake is in pinned host memory. A stream waits on it between the rounds of a call.
struct alignas(8) Wake {
  u32 go, released;  // one word to the stream's wait
  u32 wants[needs];  // the host sets go once one of these has been provided
  u32 outcome;       // of the last round, plus one
};

enum Outcome { done, paused, stopped };

// Round is one launch of a call that takes several, so that its kernels need not spin. The last round does wait, so
// the call ends however few came before it.
struct Round {
  Wake* wake;   // null if there is only one round
  u32 linger;   // nanoseconds that it waits before it pauses; zero in the last round
  u32 resumes;  // it is not the first

  METHOD bool isLast() const { return linger == 0; }

  // Once nothing is left to do, the remaining rounds follow at once.
  METHOD void end(bool anyPaused) const {
    if (!wake) return;
    if (!anyPaused) poke(&wake->go, !isLast());
    poke(&wake->outcome, 1 + (anyPaused ? paused : done));
  }
};

// Status is a communicator's, in pinned host memory.
struct Status {
  // The low half has stopBit, and then a bit for each rank whose kernel is not worth waiting for. The high half counts
  // the host's questions. A kernel quotes it when it says that it waits, so the host knows how recent that is.
  u64 orders;
  u32 bell[needs];  // rung by this rank's own kernels

  u32 endedRuns;
  u32 quit;             // a collective has ended unfinished, so no later one touches its buffers
  u64 waiting;          // the run of the last long wait, above its call's sequence number
  u64 ended, finished;  // the last eager collective that ended, and the last that ended well
  u64 stray;            // one more than a rank whose tile belongs to another call, above that call's sequence number
  Wake wake;            // of the collectives
  u64 waitsFor[1];      // by rank: the run that waited for it, above the question
};

#endif
