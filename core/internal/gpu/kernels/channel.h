// A channel is a block of threads that runs a schedule's steps on its share of the tiles, over one lane of each
// connection. peer.go mirrors the structures.
//
// Its warps form a pipeline. The arranger reads the schedule, waits for tiles and for room, and turns each step into a
// job. The workers move the job's data. The signaller then fences, and tells the peers. So a step's waits and fences
// overlap its neighbours' work.
#ifndef GOCCL_CHANNEL_H_
#define GOCCL_CHANNEL_H_

#include "accumulate.h"
#include "collective.h"
#include "inplace.h"

enum { maxOperands = warp / 2, maxVersions = 8, stagingBytes = 44 << 10, inlineBytes = 2304 };

enum Action { copy, accumulate, finish, scale, idle, last };  // the last two are only for jobs
enum Where { input, output, scratch, peer };
enum OperandFlag {
  partial = 1,       // a source of accumulators
  sharesSlot = 2,    // a destination whose slot an earlier one fills
  everyChannel = 4,  // it has a tile on each channel, even an empty one, for a rank that does not know the length
};

struct Operand {
  u16 index;  // of a block, a cell or a connection
  u8 where, flags;
};

struct Step {
  u32 operands;  // the first of its sources, which its destinations follow
  Operand like;  // a block with its length; a peer means that the length comes with the tile
  u8 sources, destinations, action, unused;
};

struct Block {
  u64 addr, bytes;
  u64 cut;  // the bytes of a tile, a multiple of 16, plus its protocol
};

// Side is an input or an output.
struct Side {
  Block first;  // the others follow it, up to `bytes`
  u64 bytes;
  const Block* list;  // in place of those, unless null
};

struct Call {
  Collective c;
  Round round;
  Side sides[2];
  u64 scale, scratch;
  u32 scratchBytes, scratchCell;  // of a channel, and of each of its cells
  u32 stagingCell;
  u8 scaleIsAddress;
  u8 widening;  // the base-2 logarithm of an accumulator's size over an element's
  u8 blocks;    // that run channels; any others move messages
  u8 versions;  // of the schedule, which the channels take in turn
  u32 starts[maxVersions + 1];
  u32 proxied;  // the first so many connections lead to a proxy

  // The program is its connections, its steps and its operands.
  u32 stepsAt, operandsAt;
  const u8* spilled;  // null if it fits below

  const Message* messages;  // started ones, which the peers may need before they can make this call
  u32 messageCount;

  u32 paired;  // if 1, a channel takes two tiles through each step, and so has work while one of them is on its way

  Share share;
  alignas(8) u8 program[inlineBytes];
};

struct Job {
  u64 from[maxOperands], to[maxOperands + 1];
  u64 inbox[maxOperands], outbox[maxOperands];  // slots of lines, by operand; zero for any other operand
  u32 counts[warp];                             // by the arranger's thread: the tile's number in its connection
  u16 connections[warp];                        // likewise, plus one; zero if there is no tile
  u64 bytes, length;
  u32 partial;  // a bit for each source of accumulators
  u32 outcome;  // of the channel, in its last job
  u32 stopped;  // the workers that the host told to stop while they waited for the job's lines
  u8 sources, destinations, action, protocol, unpacks, packs;
};

// Three jobs are under way at once.
struct Shared {
  Job jobs[3];
  union {
    Pack staging[stagingBytes / sizeof(Pack)];  // for lines: a cell for the result, and one for each source
    StartedTable table;
  };
};

struct Channel {
  const Call& call;
  const Collective& c;
  Shared& s;
  u32 jobs;  // that this thread has seen

  METHOD u32 workers() const { return blockDim.x - 2 * warp; }
  METHOD Job& job() const { return s.jobs[jobs % 3]; }
  METHOD void syncBeforeJob() const { syncThreads<1>(workers() + warp); }  // workers and arranger
  METHOD void syncAfterJob() const { syncThreads<2>(workers() + warp); }   // workers and signaller
  METHOD void syncWorkers() const { syncThreads<3>(workers()); }

  METHOD const u8* program() const { return call.spilled ? call.spilled : call.program; }
  METHOD const Connection& connection(u32 i) const { return ((const Connection*)program())[i]; }
  METHOD u64 cell(u32 i) const { return (u64)s.staging + i * call.stagingCell; }
  METHOD u32 resultBytes(const Job& j) const { return j.bytes << (j.action == accumulate ? call.widening : 0); }
};

// In this warp, thread i looks after a step's source i, and thread 16 + i after its destination i.
struct Arranger : Channel {
  Cursor at;

  METHOD u32 tile() const { return at.tile + (at.step & call.paired) * c.channels; }
  METHOD Waiter waiter() const { return {c, call.round}; }
  METHOD u64 scratchCell(u32 i) const {
    return call.scratch + (u64)blockIdx.x * call.scratchBytes + i * call.scratchCell;
  }

  METHOD static Outcome worst(Outcome own) {
    if (!vote(own != done)) return done;
    return vote(own == stopped) ? stopped : paused;
  }

  METHOD Block block(Operand o) const {
    const Side& side = call.sides[o.where];
    if (side.list) return side.list[o.index];
    u64 each = side.first.bytes, start = o.index * each, left = side.bytes > start ? side.bytes - start : 0;
    return {side.first.addr + start, left < each ? left : each, side.first.cut};
  }

  // Hands the job to the workers, once they have done the one before. It returns the outcome of that earlier job.
  METHOD Outcome issue(u32 action) {
    if (inWarp() == 0) job().action = action, job().stopped = 0;
    syncBeforeJob();
    bool quit = jobs > 0 && s.jobs[(jobs - 1) % 3].stopped != 0;
    jobs++;
    return quit ? stopped : done;
  }

  METHOD Outcome issueAlone(u32 action) {
    job().connections[inWarp()] = 0;
    return issue(action);
  }

  // A rank that only passes a block on learns its length from the channel's first tile, and keeps it in scratch memory.
  METHOD Outcome learnLength(const Step& step, Operand source, Block& like) {
    u64* known = (u64*)scratchCell(0) + step.like.index;
    Outcome outcome = done;
    u64 length = 0;
    if (inWarp() == 0 && tile() < c.channels) {
      const Connection& from = connection(source.index);
      outcome = waiter().awaitTile(from, from.places[blockIdx.x].count, length, true);
      *known = length;
    } else if (inWarp() == 0) {
      length = *known;
    }
    like = {0, valueOf(0, length), call.sides[input].first.cut};
    u32 tiles = (like.bytes + like.cut - 1) / like.cut;
    if (tiles > at.tiles) at.tiles = tiles;
    return worst(outcome);
  }

  METHOD Outcome arrange(const Step& step) {
    u32 i = inWarp() % maxOperands;
    bool reads = inWarp() < maxOperands, has = i < (reads ? step.sources : step.destinations);
    const Operand* operands = (const Operand*)(program() + call.operandsAt) + step.operands;
    Operand o = has ? operands[reads ? i : step.sources + i] : Operand{};
    Block like;
    if (step.like.where != peer) {
      like = block(step.like);
    } else if (Outcome outcome = learnLength(step, o, like)) {
      return outcome;
    }
    u32 protocol = like.cut % 16, tileBytes = like.cut - protocol;
    u64 offset = (u64)tile() * tileBytes, left = like.bytes > offset ? like.bytes - offset : 0;
    // An empty block still has a first tile, so that its two ends compare their calls.
    bool crosses =
        has && o.where == peer && (left > 0 || tile() == 0 || (o.flags & everyChannel && tile() < c.channels));
    if (left == 0 && !vote(crosses)) return done;

    Outcome outcome = done;
    Place place = {};
    u64 addr = 0;
    if (crosses) {
      const Connection& end = connection(o.index);
      place = end.places[blockIdx.x];
      outcome = reads ? waiter().awaitTile(end, place.count, like.bytes) : waiter().awaitRoom(end, place);
      addr = end.slot(end.index(blockIdx.x, place.count)) + c.linesAt[protocol];
    } else if (has && o.where != peer) {
      u32 cell = o.index << call.paired | (at.step & call.paired);
      addr = o.where == scratch ? scratchCell(cell) : block(o).addr + offset;
    }
    if ((outcome = worst(outcome))) return outcome;
    if (crosses) connection(o.index).places[blockIdx.x] = {place.count + 1, place.consumed};

    Job& j = job();
    bool lines = crosses && protocol != simple, stores = !reads && addr != 0 && !lines && !(o.flags & sharesSlot);
    u32 inLines = vote(lines), storing = vote(stores), partials = vote(reads && (o.flags & partial));
    j.counts[inWarp()] = place.count, j.connections[inWarp()] = crosses ? o.index + 1 : 0;
    (reads ? j.inbox : j.outbox)[i] = lines ? addr : 0;
    if (reads) j.from[i] = lines ? cell(1 + i) : addr;
    if (stores) j.to[__popc(storing & ((1u << inWarp()) - 1))] = addr;
    if (inWarp() == 0) {
      j.unpacks = inLines % (1 << maxOperands) != 0, j.packs = inLines >> maxOperands != 0 ? step.destinations : 0;
      j.sources = step.sources, j.destinations = __popc(storing), j.partial = partials, j.protocol = protocol;
      if (j.packs) j.to[j.destinations++] = cell(0);
      j.bytes = left < tileBytes ? left : tileBytes, j.length = like.bytes;
    }
    return issue(step.action);
  }

  METHOD Outcome runSteps() {
    u32 version = blockIdx.x % call.versions, begin = call.starts[version], steps = call.starts[version + 1] - begin;
#pragma unroll 1
    for (; at.tile < at.tiles; at.tile += c.channels << call.paired, at.step = 0) {
#pragma unroll 1
      for (; at.step < steps << call.paired; at.step++) {
        if (tile() >= at.tiles) continue;
        const Step& step = ((const Step*)(program() + call.stepsAt))[begin + (at.step >> call.paired)];
        if (Outcome outcome = arrange(step)) return outcome;
      }
    }
    Outcome outcome = done;
    __syncwarp();  // Other threads have counted these connections' tiles.
#pragma unroll 1
    for (u32 i = inWarp(); i < call.proxied && outcome == done; i += warp) outcome = waiter().awaitFlush(connection(i));
    return worst(outcome);
  }

  // Runs this rank's share of the call on all ranks' buffers, if all have offered them.
  METHOD Outcome tryInPlace() {
    InPlace ranks = {c, call.share, waiter(), 0};
    Offer offer = {};
    Outcome outcome = worst(ranks.shakeHands(offer));
    if (outcome == paused) return outcome;
    at.shookHands = true;
    bool accepted = outcome == done && !vote(inWarp() < c.ranks && (offer.in | offer.out) == 0);
    if (inWarp() == 0) stampPath(c, accepted);
    if (accepted) {
      const Share& share = call.share;
      Job& j = job();
      u64 first = blockIdx.x * share.stride, left = share.bytes > first ? share.bytes - first : 0;
      u32 below = (1u << inWarp()) - 1;
      if (share.from >> inWarp() & 1) j.from[__popc(share.from & below)] = offer.in + share.inOffset + first;
      if (share.to >> inWarp() & 1) j.to[__popc(share.to & below)] = offer.out + share.outOffset + first;
      if (inWarp() == 0) {
        j.sources = __popc(share.from), j.destinations = __popc(share.to), j.partial = 0, j.unpacks = j.packs = 0;
        j.bytes = left < share.stride ? left : share.stride;
      }
      issueAlone(share.reduces ? finish : copy);
      issueAlone(idle);  // which returns when the workers are through
      at.tile = at.tiles;
    }
    return worst(ranks.part(accepted, outcome));
  }

  METHOD void run() {
    Cursor* saved = &c.runs->cursors[blockIdx.x];
    at = call.round.resumes ? *saved : Cursor{blockIdx.x, 0, c.tiles, !call.share.startsWithHandshake};
    if (inWarp() == 0 && !call.round.resumes) {
      stampBegin(c);
      if (at.shookHands) stampPath(c, false);
    }
    Outcome outcome = vote(peek(&c.runs->dead) != 0) ? stopped : done;
    if (outcome == done && !at.shookHands) outcome = tryInPlace();
    if (outcome == done) outcome = runSteps();
    if (inWarp() == 0) {
      if (!call.round.isLast()) *saved = at;
      job().outcome = outcome;
    }
    issueAlone(last);
  }
};

struct Worker : Channel {
  // Returns whether the host said to stop.
  METHOD bool unpack(const Job& j) const {
#pragma unroll 1
    for (u32 source = 0, row = threadIdx.x / warp; source < j.sources; source++) {
      if (!j.inbox[source]) continue;
      u32 bytes = j.bytes << (j.partial >> source & 1 ? call.widening : 0), words = (bytes + 7) / 8;
      u32 packs = packsFor(j.protocol, bytes), rows = (packs + warp - 1) / warp, want = lineFlag(c, j.counts[source]);
#pragma unroll 1
      for (; row < rows; row += workers() / warp) {
        u32 i = row * warp + inWarp();
        Pack p = {};
        for (u32 polls = 1;; polls++) {
          __syncwarp();
          if (i < packs) p = peek((const Pack*)j.inbox[source] + i);
          bool whole = j.protocol == ll ? bears(p, want) : i % 8 != 7 || p.words[1] == want;
          if (!vote(i < packs && !whole)) break;
          if (vote(Waiter{c, {}}.mustStop(polls))) return true;
        }
        u64* to = (u64*)j.from[source];
        u32 word = j.protocol == ll ? i : i / 8 * 15 + i % 8 * 2;
        if (word < words) to[word] = j.protocol == ll ? unflagged(p) : p.words[0];
        if (j.protocol == ll128 && i % 8 != 7 && word + 1 < words) to[word + 1] = p.words[1];
      }
      row -= rows;  // The warps that had no row of this source begin the next.
    }
    return false;
  }

  METHOD void pack(const Job& j) const {
    const u64* from = (const u64*)cell(0);
    u32 words = (resultBytes(j) + 7) / 8, packs = packsFor(j.protocol, resultBytes(j));
#pragma unroll 1
    for (u32 i = threadIdx.x; i - inWarp() < packs; i += workers()) {
      u32 word = j.protocol == ll ? i : i / 8 * 15 + i % 8 * 2;
      u64 first = word < words ? from[word] : 0, second = j.protocol == ll128 && word + 1 < words ? from[word + 1] : 0;
#pragma unroll 1
      for (u32 to = 0; to < j.packs; to++) {
        if (!j.outbox[to]) continue;
        u64 flag = lineFlag(c, j.counts[maxOperands + to]);
        Pack p = {{first, i % 8 == 7 ? flag : second}};
        if (j.protocol == ll) p = flagged(first, flag);
        __syncwarp();
        if (i < packs) poke((Pack*)j.outbox[to] + i, p);
      }
    }
  }

  // Returns whether the host said to stop, which is the same for all workers.
  METHOD bool perform(Job& j) const {
    if (j.unpacks) {
      if (unpack(j)) atomicAdd(&j.stopped, 1u);
      syncWorkers();
      if (j.stopped != 0) return true;
    }
    Move m = {j.from, j.to, j.sources, j.destinations, j.bytes, workers(), c.op, c.flavor, 0};
    if (c.op == average && j.action == finish) m.divisor = c.ranks;
    if (j.action == scale) {
      scaleElements(m, c.format, call.scale, call.scaleIsAddress);
    } else if (call.widening != 0 && (j.action == accumulate || j.partial != 0)) {
      reduceMixed(m, c.format, j.partial, j.action == accumulate);
    } else {
      move(m, j.action != copy, c.format);
    }
    if (j.packs) syncWorkers(), pack(j);
    return false;
  }

  METHOD void run() {
#pragma unroll 1
    for (bool quit = false;; jobs++) {
      syncBeforeJob();
      u32 action = job().action;
      if (!quit && action < idle && job().bytes != 0) quit = perform(job());
      syncAfterJob();
      if (action == last) return;
    }
  }
};

// Its threads have the same operands as the arranger's.
struct Signaller : Channel {
  // The barrier before this puts the workers' stores under the fence. As in NCCL, a slot needs none to be freed: the
  // workers have had the values that they loaded from it.
  METHOD void signal(const Job& j) const {
    const Connection& end = connection(j.connections[inWarp()] - 1);
    u32 count = j.counts[inWarp()];
    bool frees = inWarp() < maxOperands, wiped = frees && wipeIfDue(c, end, count);
    if (wiped || (!frees && j.protocol == simple)) fenceSystem();
    if (frees) {
      poke(&end.credit->consumed[blockIdx.x], count + 1);
    } else {
      u32 bytes = j.protocol == simple ? resultBytes(j) : packsFor(j.protocol, resultBytes(j)) * sizeof(Pack);
      writeHeader(end.headers + end.index(blockIdx.x, count), count, c.stamp, j.length, c.seq, j.protocol, bytes);
    }
    if (end.bell) fenceSystem(), end.ring(frees ? room : data);
  }

  METHOD void run() {
    u32 runs = peek(&c.runs->count);
    bool quit = false;
#pragma unroll 1
    for (;; jobs++) {
      syncAfterJob();
      if (job().action == last) break;
      quit |= job().stopped != 0;
      if (!quit && job().connections[inWarp()]) signal(job());
    }
    if (inWarp() != 0) return;
    if (call.round.isLast()) stampEnd(c);
    if (gridDim.x > call.blocks) atomicAdd(&c.runs->channelsEnded, 1u);
    endBlock(c, call.round, quit ? stopped : (Outcome)job().outcome, runs);
  }
};

// The blocks beyond the channels move started messages, for as long as the channels run.
static __device__ __noinline__ void moveOtherMessages(const Call& call) {
  u32 blocks = gridDim.x - call.blocks - (call.c.table != nullptr), runs = peek(&call.c.runs->count);
  u32 index = threadIdx.x / warp * blocks + blockIdx.x - call.blocks, warps = blocks * (blockDim.x / warp);
  Server{call.messages, call.messageCount, index, warps, call.round}.run(
      [] {}, [&] { return Mover::load(&call.c.runs->channelsEnded) == call.blocks; });
  syncThreads<0>(blockDim.x);
  if (threadIdx.x == 0) endBlock(call.c, call.round, done, runs);
}

INLINE void runChannel(const Call& call, Shared& s) {
  if (isTableBlock(call.c)) return runTableBlock(call.c, call.round, call.blocks, s.table);
  if (blockIdx.x >= call.blocks) return moveOtherMessages(call);
  Channel channel = {call, call.c, s, 0};
  if (threadIdx.x < channel.workers()) {
    Worker{channel}.run();
  } else if (threadIdx.x < channel.workers() + warp) {
    Arranger{channel, {}}.run();
  } else {
    Signaller{channel}.run();
  }
}

#endif
