// What the two kernels for collectives share. peer.go mirrors the structures.
#ifndef GOCCL_COLLECTIVE_H_
#define GOCCL_COLLECTIVE_H_

#include "started.h"

enum { maxChannels = 64, blockThreads = 512, durationsKept = 256 };

// Cursor is where a channel has paused.
struct Cursor {
  u32 tile, step;  // with paired tiles, the first of the two, and each step counted twice
  u32 tiles;       // in the longest block that it knows of
  u32 shookHands;
};

// Runs is a communicator's, in GPU memory. Its collectives run one at a time.
struct Runs {
  u32 dead, count;
  u32 blocksEnded;    // with those that paused counted again from bit 10, and those that stopped from bit 20
  u32 channelsEnded;  // counted only if other blocks move messages meanwhile
  u64 began;
  Cursor cursors[maxChannels];
};

// ChannelStamp is in pinned host memory.
struct ChannelStamp {
  u64 began, ended;
  u64 path;  // 1 through the connections, 2 in place
};

struct Collective {
  Status* status;
  Runs* runs;
  ChannelStamp* stamps;  // null unless the call is traced
  u64* durations;        // null, or a ring in pinned memory: the low half of a call's number, above its microseconds
  const StartedTable* table;  // null unless the last block moves its messages
  Hold hold;
  u64 seq;
  u32 stamp;  // a hash of the call, so ranks that disagree take nothing from each other
  u32 tiles;
  u32 lap;                 // the mask of the count in a line's flag
  u32 linesAt[protocols];  // in a slot
  u32 rank, ranks;
  u8 channels;  // they take the tiles in turn
  u8 eager, format, op, flavor;
};

// Waiter is how one thread of a collective's kernel waits for other ranks.
struct Waiter {
  const Collective& c;
  Round round;

  // It pauses if the round lingers no longer, and stops if the host says so.
  template <typename Condition>
  METHOD Outcome await(Condition met, u32 peer, Need need, u32 giveUp = stopBit) const {
    u64 since = 0;
    for (u32 polls = 1; !met(); polls++) {
      relax();
      if (polls == 1 && !round.isLast()) since = now();
      bool lingered = !round.isLast() && now() - since >= round.linger;
      if (polls % pollsPerLook != 0 && !lingered) continue;  // The host is far away.
      u64 orders = acquire(&c.status->orders), run = (u64)(peek(&c.runs->count) + 1) << 32;
      if (met()) break;
      poke(&c.status->waitsFor[peer], run | orders >> 32), poke(&c.status->waiting, run | (u32)c.seq);
      if (orders & giveUp) return stopped;
      if (lingered) return poke(&round.wake->wants[need], 1), paused;
    }
    return done;
  }

  METHOD Outcome awaitRoom(const Connection& to, Place& place) const {
    return await([&] { return to.hasRoom(blockIdx.x, place); }, to.peer, room);
  }

  // A tile of another call, or of another length, is reported and never taken. With learns set, any length will do.
  METHOD Outcome awaitTile(const Connection& from, u32 count, u64& length, bool learns = false) const {
    const Header* header = from.headers + from.index(blockIdx.x, count);
    return await(
        [&] {
          Arrival arrival = readHeader(header, count);
          if (!arrival.there) return false;
          if (learns) length = arrival.length;
          if (arrival.stamp == c.stamp && arrival.length == length) return true;
          u64 seq = peek(&header->seq);
          if (seq >> 32 == count + 1) poke(&c.status->stray, (u64)(from.peer + 1) << 32 | (u32)seq);
          return false;
        },
        from.peer, data);
  }

  // A process may exit as soon as its stream is done, so a call ends only when its proxy has let go of its tiles.
  METHOD Outcome awaitFlush(const Connection& to) const {
    return await([&] { return to.hasFlushed(blockIdx.x); }, to.peer, room);
  }

  // For a thread that waits for lines, whose header has come or is awaited by another.
  METHOD bool mustStop(u32 polls) const {
    relax();
    return polls % pollsPerLook == 0 && (peek(&c.status->orders) & stopBit);
  }
};

// Lines: LL puts a flag beside every 4 bytes, in a word that is stored whole. LL128 puts it after every 15 words, and
// counts on the 128 bytes that eight threads store together being whole. Neither needs a fence.

INLINE u32 lineFlag(const Collective& c, u32 count) { return 1u << 31 | (count & c.lap); }
INLINE Pack flagged(u64 word, u64 flag) { return {{(u32)word | flag << 32, word >> 32 | flag << 32}}; }
INLINE bool bears(Pack p, u32 flag) { return p.words[0] >> 32 == flag && p.words[1] >> 32 == flag; }
INLINE u64 unflagged(Pack p) { return (u32)p.words[0] | p.words[1] << 32; }
INLINE u32 packsFor(u32 protocol, u32 bytes) {
  u32 words = (bytes + 7) / 8;
  return protocol == ll ? words : (words + 14) / 15 * 8;
}

// A line that no tile has covered for a whole lap would pass for new. So a receiver wipes each slot twice a lap, before
// it frees it. This returns whether it has, and then a fence must follow.
INLINE bool wipeIfDue(const Collective& c, const Connection& from, u32 count) {
  if (c.lap / 2 - (count & c.lap / 2) >= from.depth) return false;
  u64 slot = from.slot(from.index(blockIdx.x, count));
#pragma unroll 1
  for (u32 at = c.linesAt[ll]; at < from.slotBytes; at += sizeof(Pack)) poke((Pack*)(slot + at), Pack{});
  return true;
}

// One thread of each block calls this. The last to do so tells the host. Nothing is loaded after the fence, which is
// most of a small call's end.
INLINE void endBlock(const Collective& c, const Round& round, Outcome outcome, u32 earlierRuns) {
  u32 ended = 1 | (outcome == paused) << 10 | (outcome == stopped) << 20;
  if (outcome == stopped) poke(&c.runs->dead, 1);
  if (gridDim.x > 1) {
    fenceGPU();
    ended += atomicAdd(&c.runs->blocksEnded, ended);
    if (ended % 1024 < gridDim.x) return;
    poke(&c.runs->blocksEnded, 0), poke(&c.runs->channelsEnded, 0);
  }
  round.end(ended >> 10 & 1023);
  if (!round.isLast()) return;
  if (c.durations)
    poke(&c.durations[c.seq % durationsKept], c.seq << 32 | (u32)((now() - peek(&c.runs->began)) / 1000));
  bool quit = ended >> 20;
  poke(&c.runs->count, earlierRuns + 1);  // before the fence: a kernel on another stream may start once `ended` shows
  fenceSystem();
  if (c.eager && !quit) poke(&c.status->finished, c.seq);
  poke(&c.status->endedRuns, earlierRuns + 1);
  if (c.eager) poke(&c.status->ended, c.seq);
  if (quit) {
    poke(&c.status->quit, 1);
    holdStream(c.hold);
  }
}

INLINE bool isTableBlock(const Collective& c) { return c.table && blockIdx.x == gridDim.x - 1; }

// The block moves the table's messages for as long as so many channels run.
INLINE void runTableBlock(const Collective& c, const Round& round, u32 channels, StartedTable& copy) {
  u32 runs = peek(&c.runs->count);
  moveStarted(c.table, copy, round, &c.runs->channelsEnded, channels);
  if (threadIdx.x == 0) endBlock(c, round, done, runs);
}

INLINE void stampBegin(const Collective& c) {
  if (c.durations && blockIdx.x == 0) poke(&c.runs->began, now());
  if (c.stamps) poke(&c.stamps[blockIdx.x].began, now());
}

INLINE void stampPath(const Collective& c, bool inPlace) {
  if (c.stamps) poke(&c.stamps[blockIdx.x].path, (u64)1 + inPlace);
}

INLINE void stampEnd(const Collective& c) {
  if (c.stamps) poke(&c.stamps[blockIdx.x].ended, now()), fenceSystem();
}

#endif
