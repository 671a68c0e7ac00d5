// The two steps of a small all-reduce, fused: give the input to every peer, and reduce all ranks'. Reading steps as
// data costs a few microseconds, which is most of such a call. In LL, a thread takes a word through both in its
// registers. On the connections it looks just like the schedule, so each rank is free to use it or not.
#ifndef GOCCL_ONESHOT_H_
#define GOCCL_ONESHOT_H_

#include "collective.h"

struct OneShotCall {
  Collective c;
  u64 in, out, bytes;
  u32 tileBytes;
  u16 protocol;  // Simple or LL
  u16 fills;     // in Simple, a bit for each rank whose slot is to be filled; several may share one
  Connection connections[2 * mostHeld];  // to each rank, and then from each
};

// OneShotShared is laid out like the connections.
struct OneShotShared {
  u64 lines[2 * mostHeld];
  u32 flags[2 * mostHeld];
  u64 toFill[mostHeld], out;                   // for Simple
  u32 stoppedBeforeSending, stoppedReceiving;  // the threads that the host told to stop in each of a tile's two waits
  StartedTable table;
};

struct OneShot {
  const OneShotCall& call;
  const Collective& c;
  OneShotShared& s;

#define EACH_RANK _Pragma("unroll") for (u32 rank = 0; rank < mostHeld; rank++)
  METHOD bool isPeer(u32 rank) const { return rank < c.ranks && rank != c.rank; }
  METHOD u32 workers() const { return blockDim.x - warp; }
  METHOD u32 bytesIn(u32 tile) const {
    u64 left = call.bytes - (u64)tile * call.tileBytes;
    return left < call.tileBytes ? left : call.tileBytes;
  }

  METHOD void syncBlock() const { syncThreads<0>(blockDim.x); }

  // Waits for the whole block, and returns whether any thread has quit. Two such barriers in a row need different
  // counters, since a thread may come to the second while another still reads the first.
  METHOD bool anyQuit(u32& counter, bool quit) const {
    if (quit) atomicAdd(&counter, 1u);
    syncBlock();
    return counter != 0;
  }

  METHOD void give(u32 i, u64 word) const {
    EACH_RANK if (isPeer(rank)) poke((Pack*)s.lines[rank] + i, flagged(word, s.flags[rank]));
  }

  // Returns whether the host said to stop.
  METHOD bool reduce(u32 i, u64& word) const {
    Pack held[mostHeld][1] = {};
    for (u32 polls = 1;; polls++) {
      bool whole = true;
      EACH_RANK if (isPeer(rank)) held[rank][0] = peek((const Pack*)s.lines[mostHeld + rank] + i);
      EACH_RANK whole &= !isPeer(rank) || bears(held[rank][0], s.flags[mostHeld + rank]);
      if (whole) break;
      if (Waiter{c, {}}.mustStop(polls)) return true;
    }
    EACH_RANK held[rank][0] = {{rank == c.rank ? word : unflagged(held[rank][0])}};
    Move m = {};
    m.sources = c.ranks, m.op = c.op, m.flavor = c.flavor, m.divisor = c.op == average ? c.ranks : 0u;
    withFormat(c.format, [&](auto f) { Fold<decltype(f), 8, 1>::inRegisters(m, held); });
    word = held[0][0].words[0];
    return false;
  }

  METHOD void workOnSlots() const {
#pragma unroll 1
    for (u32 tile = blockIdx.x; tile < c.tiles; tile += c.channels) {
      bool quit = anyQuit(s.stoppedBeforeSending, false);  // There is room.
      if (!quit)
        copyBytes<4>(s.lines[mostHeld + c.rank], s.toFill, __popc(call.fills), bytesIn(tile), threadIdx.x, workers());
      syncBlock();
      if (anyQuit(s.stoppedReceiving, false)) return;  // The peers' tiles have come.
      u32 divisor = c.op == average ? c.ranks : 0u;
      move({s.lines + mostHeld, &s.out, c.ranks, 1, bytesIn(tile), workers(), c.op, c.flavor, divisor}, true, c.format);
      syncBlock();
    }
  }

  METHOD void workOnLines() const {
    bool quit = false;
#pragma unroll 1
    for (u32 tile = blockIdx.x; tile < c.tiles && !quit; tile += c.channels) {
      u64 offset = (u64)tile * call.tileBytes;
      u32 bytes = bytesIn(tile), at = threadIdx.x * 8;
      u64 word = at < bytes ? loadWord(call.in + offset + at, bytes - at) : 0;
      quit = anyQuit(s.stoppedBeforeSending, false);
#pragma unroll 1
      for (u32 each = at; each < bytes && !quit; each += workers() * 8) {  // A proxy sends only whole tiles.
        give(each / 8, each == at ? word : loadWord(call.in + offset + each, bytes - each));
      }
#pragma unroll 1
      while (at < bytes && !quit && !(quit = reduce(at / 8, word))) {
        storeWord(call.out + offset + at, bytes - at, word);
        if ((at += workers() * 8) < bytes) word = loadWord(call.in + offset + at, bytes - at);
      }
      quit = anyQuit(s.stoppedReceiving, quit);
    }
  }

  // The last warp has a thread for each connection. It checks the headers while the others wait for the lines.
  METHOD void runConnections() const {
    const Waiter waiter = {c, {}};
    const Connection& connection = call.connections[inWarp() % (2 * mostHeld)];
    bool active = inWarp() < 2 * mostHeld && isPeer(inWarp() % mostHeld), sends = inWarp() < mostHeld;
    Place place = active ? connection.places[blockIdx.x] : Place{};
    u32 runs = peek(&c.runs->count);
    bool quit = peek(&c.runs->dead) != 0, inLines = call.protocol == ll;
    if (inWarp() == 0) s.stoppedBeforeSending = s.stoppedReceiving = 0;
    __syncwarp();
    if (inWarp() == 0) stampBegin(c), stampPath(c, false);
#pragma unroll 1
    for (u32 tile = blockIdx.x; tile < c.tiles; tile += c.channels) {
      u32 index = connection.index(blockIdx.x, place.count);
      u64 slot = connection.slot(index) + c.linesAt[call.protocol], offset = (u64)tile * call.tileBytes;
      if (inWarp() == mostHeld + c.rank) s.lines[inWarp()] = call.in + offset, s.out = call.out + offset;
      if (active) {
        s.lines[inWarp()] = slot, s.flags[inWarp()] = lineFlag(c, place.count);
        if (call.fills >> inWarp() & 1) s.toFill[__popc(call.fills & ((1u << inWarp()) - 1))] = slot;
        quit = quit || (sends && waiter.awaitRoom(connection, place) != done);
      }
      quit = anyQuit(s.stoppedBeforeSending, quit);
      if (!inLines) syncBlock(), fenceSystem();
      u64 length = call.bytes;
      if (active && sends && !quit) {
        writeHeader(connection.headers + index, place.count, c.stamp, length, c.seq, call.protocol,
                    inLines ? packsFor(ll, bytesIn(tile)) * sizeof(Pack) : bytesIn(tile));
        connection.places[blockIdx.x] = {place.count + 1, place.consumed};
      }
      __syncwarp();  // The headers leave before any thread waits.
      if (active && !quit) {
        quit = (sends ? waiter.awaitFlush(connection) : waiter.awaitTile(connection, place.count, length)) != done;
      }
      if ((quit = anyQuit(s.stoppedReceiving, quit))) break;
      if (!inLines) syncBlock();
      if (active && !sends) {
        if (wipeIfDue(c, connection, place.count)) fenceSystem();
        poke(&connection.credit->consumed[blockIdx.x], place.count + 1);
        connection.places[blockIdx.x].count = place.count + 1;
      }
      place.count++;
    }
    __syncwarp();
    if (inWarp() != 0) return;
    if (c.table) atomicAdd(&c.runs->channelsEnded, 1u);
    stampEnd(c), endBlock(c, {}, quit ? stopped : done, runs);
  }

  METHOD void run() const {
    if (isTableBlock(c)) return runTableBlock(c, {}, gridDim.x - 1, s.table);
    if (threadIdx.x >= workers()) return runConnections();
    call.protocol == ll ? workOnLines() : workOnSlots();
  }
};

#endif
