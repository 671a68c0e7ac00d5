// How warps move sends and receives. messages.go mirrors the structures.
//
// Tags match in any order, so a message may enter a connection's rings only when its receive will take it out. The
// receiver posts its tag in the connection's credit, and the sender waits to see it there. A small message needs none
// of that: it takes one of the small lanes, which have one slot each and are read in any order. It waits only for
// an earlier message with its tag that is still in the rings.
//
// A message is spread over lanes, and a warp moves each. No warp waits for any one message: it polls all that it has.
// A message's progress lies in GPU memory, so any launch can go on with it. A launch also moves the started messages
// that are not its own, since its peers may need those first, and no other kernel may be able to run meanwhile.
#ifndef GOCCL_MOVER_H_
#define GOCCL_MOVER_H_

#include "connection.h"

enum { smallLanes = warp, smallBytes = 8 << 10, fewTags = 4 * warp };

enum : u32 { severalTags = ~0u };

// MessagePlaces is one end's state in a connection for messages. The small lanes follow the others.
struct MessagePlaces {
  Place lanes[maxLanes];
  u32 smallTags[smallLanes];  // at the sender: what it last put in each
  u32 smallCount;             // likewise, how many
  u32 owner;                  // likewise, the message that has the rings
  u32 lastInRings;            // likewise, one more than the tag of what may still be in them, or severalTags
  u32 claims[maxTags];        // by entry: the one message with that tag that is under way
};

// MessageState is in GPU memory. Ids only grow, so a kernel can tell if another message has taken it over.
struct MessageState {
  u64 active;    // the id, once all lanes may move
  u64 finished;  // the id, once all have
  u32 lanesFinished, runs;
  u32 inSmallLane;  // of a send: that lane, plus one
  u32 tagPosted;    // of a receive
  u64 lanes[1];     // the id, above these bits and the count of tiles
};

enum : u64 { idShift = 24, finishedBit = 1 << 23, lockedBit = 1 << 22, tilesMask = lockedBit - 1 };

// Report is in pinned host memory.
struct Report {
  u64 phase;   // the id, above a Phase
  u64 waited;  // the low half of the id, above the host's question and whether nothing of the message has moved
  u64 stray;   // of a receive: the length and type of a message that does not fit it, with the top bit set
  u64 runs;
  u64 began, ended;
};

enum Phase { reached = 1, over };

struct Message {
  Connection connection;  // zero if it does not exist yet
  Status* status;
  MessageState *state, *earlier;  // the latter is of an unfinished message with the same tag, or null
  Report* report;
  u64 addr, bytes, id, earlierID;
  u32 tag, tileBytes;
  u32 firstLane;  // counted over the launch's messages
  u16 entry;      // in claims and in posted
  u8 lanes, type;
  u8 sends, own, started, captured;
};

// Mover is a warp's turn at one lane of a message. Only its first thread has side effects, apart from the copies.
struct Mover {
  const Message& m;
  const Connection& c;
  u32 lane, tiles;
  bool moved;      // something has changed that the peer must hear of
  bool activated;  // the message's other lanes may now move
  bool needsPeer;  // to go on

  METHOD static bool first() { return inWarp() == 0; }
  METHOD static u64 load(const u64* at) { return valueOf(0, first() ? acquire(at) : 0); }
  METHOD static u32 load(const u32* at) { return valueOf(0, first() ? acquire(at) : 0); }
  METHOD static bool swap(u32* at, u32 from, u32 to) { return vote(first() && atomicCAS(at, from, to) == from); }

  METHOD MessagePlaces* places() const { return (MessagePlaces*)c.places; }
  METHOD u32 key() const { return (u32)m.id << 1 | 1; }
  METHOD u64 length() const { return (u64)m.type << 48 | m.bytes; }
  METHOD u64 offset() const { return ((u64)tiles * m.lanes + lane) * m.tileBytes; }
  METHOD bool hasTiles() const { return offset() < m.bytes || offset() == 0; }
  METHOD u32 tileBytes() const { return m.bytes - offset() < m.tileBytes ? m.bytes - offset() : m.tileBytes; }

  METHOD Header* smallHeader(u32 small) const { return c.headers + c.lanes * c.depth + small; }
  METHOD u64 smallSlot(u32 small) const { return c.slot(c.lanes * c.depth) + small * smallBytes; }

  METHOD static void copy(u64 to, u64 from, u32 bytes) {
    copyBytes<8>(from, &to, 1, bytes, inWarp(), warp);
    __syncwarp();
  }

  // Messages with one tag go one at a time, in the order of their calls.
  METHOD bool claim() const {
    if (m.earlier) {
      u64 finished = load(&m.earlier->finished);
      if (m.captured ? finished != m.earlierID : finished < m.earlierID) return false;
    }
    u32 holder = valueOf(0, first() ? atomicCAS(&places()->claims[m.entry], 0u, key()) : 0);
    fenceGPU();
    return holder == 0 || holder == key();
  }

  METHOD void activate() {
    if (m.lanes > 1) fenceGPU();
    if (first()) poke(&m.state->active, m.id);
    activated = true;
  }

  // Returns the small lanes that are free, and sets this thread's count of one.
  METHOD u32 freeSmallLanes(u32& count) const {
    u32 consumed = acquire(&c.credit->consumed[c.lanes + inWarp()]);
    count = peek(&c.places[c.lanes + inWarp()].count);
    return vote(count == consumed);
  }

  METHOD bool sendSmall(u32 free, u32 counts) {
    for (; free != 0; free &= free - 1) {
      u32 small = __ffs(free) - 1, count = valueOf(small, counts);
      if (!swap(&c.places[c.lanes + small].count, count, count + 1)) continue;
      u32 order = first() ? atomicAdd(&places()->smallCount, 1u) : 0;
      copy(smallSlot(small), m.addr, m.bytes);
      if (first()) {
        poke(&places()->smallTags[small], m.tag), poke(&m.state->inSmallLane, small + 1);
        fenceSystem();
        writeHeader(smallHeader(small), count, m.tag, length(), order, simple, m.bytes);
      }
      return tiles = 1, moved = true;
    }
    return false;
  }

  METHOD bool firstLaneIsEmpty() const { return load(&c.credit->consumed[0]) == load(&c.places[0].count); }

  // A receive looks at the small lanes first. So a small message must wait while the rings have one with its tag.
  METHOD bool wouldOvertake() const {
    u32 last = peek(&places()->lastInRings);
    return vote(last == m.tag + 1 || last == severalTags) && !firstLaneIsEmpty();
  }

  METHOD bool findsTag(u32 firstEntry) const {
    Pack p = peek((const Pack*)&c.credit->posted[firstEntry] + inWarp());
    u32 want = m.tag + 1;
    return vote((u32)p.words[0] == want || p.words[0] >> 32 == want || (u32)p.words[1] == want ||
                p.words[1] >> 32 == want);
  }

  // A receive takes its tag back before it frees its first slot. So once earlier messages have been taken, a tag that
  // is posted belongs to this message's receive.
  METHOD bool receiveIsPosted(u32 freeSmall) const {
    if (vote(peek(&places()->smallTags[inWarp()]) == m.tag) & ~freeSmall) return false;
    if (!firstLaneIsEmpty()) return false;
    if (findsTag(0)) return true;
    u32 end = load(&c.credit->manyTags) ? (u32)maxTags : (u32)fewTags;
    for (u32 entry = fewTags; entry < end; entry += fewTags) {
      if (findsTag(entry)) return true;
    }
    return false;
  }

  METHOD bool beginSend() {
    u32 counts, free = freeSmallLanes(counts);
    if (m.bytes > smallBytes || wouldOvertake() || !sendSmall(free, counts)) {
      needsPeer = !receiveIsPosted(free);
      if (needsPeer || !swap(&places()->owner, 0, key())) return false;
    }
    activate();
    return true;
  }

  // Returns whether the lane has finished.
  METHOD bool send(u32 most) {
    if (u32 small = m.bytes <= smallBytes ? load(&m.state->inSmallLane) : 0) return flushed(c.lanes + small - 1);
    Place place = {load(&c.places[lane].count), 0};
    place.consumed = place.count - c.depth;
    for (; hasTiles() && most > 0; most--, tiles++, moved = true) {
      needsPeer = !vote(first() && c.hasRoom(lane, place));
      if (needsPeer) break;
      u32 index = c.index(lane, place.count), bytes = tileBytes();
      copy(c.slot(index), m.addr + offset(), bytes);
      if (first()) {
        if (offset() == 0) poke(&places()->lastInRings, place.consumed == place.count ? m.tag + 1 : severalTags);
        fenceSystem();
        writeHeader(c.headers + index, place.count, m.tag, length(), 0, simple, bytes);
        poke(&c.places[lane].count, place.count + 1);
      }
      place.count++;
    }
    return !hasTiles() && flushed(lane);
  }

  METHOD bool flushed(u32 ofLane) {
    needsPeer = !vote(first() && c.hasFlushed(ofLane));
    return !needsPeer;
  }

  METHOD bool fits(u64 theirs) const {
    if (theirs != length() && first()) poke(&m.report->stray, theirs | 1ull << 63);
    return theirs == length();
  }

  METHOD void takeTagBack() const {
    if (!peek(&m.state->tagPosted)) return;
    poke(&c.credit->posted[m.entry], 0), poke(&m.state->tagPosted, 0);
  }

  METHOD void postTag() {
    if (load(&m.state->tagPosted)) return;
    if (first()) {
      if (m.entry >= fewTags) poke(&c.credit->manyTags, 1);
      poke(&c.credit->posted[m.entry], m.tag + 1), poke(&m.state->tagPosted, 1);
    }
    moved = true;
  }

  // Returns the small lanes that have a message with the tag. Each thread looks at one.
  METHOD u32 findSmall(u32& count, Arrival& arrival) const {
    count = acquire(&c.places[c.lanes + inWarp()].count);
    arrival = readHeader(smallHeader(inWarp()), count);
    return vote(arrival.there && arrival.stamp == m.tag);
  }

  METHOD bool receiveSmall() {
    u32 count;
    Arrival arrival;
    if (!findSmall(count, arrival)) return false;
    u32 found = findSmall(count, arrival);  // The first look may have seen a message, and missed an earlier one.
    u32 small = __ffs(found) - 1;
    if (found & (found - 1)) {
      u32 order = peek(&smallHeader(inWarp())->seq);
      for (; found != 0; found &= found - 1) {
        u32 other = __ffs(found) - 1;
        if ((int)((u32)valueOf(other, order) - (u32)valueOf(small, order)) < 0) small = other;
      }
    }
    count = valueOf(small, count);
    if (!fits(valueOf(small, arrival.length))) return false;
    copy(m.addr, smallSlot(small), m.bytes);
    if (first()) {
      poke(&c.places[c.lanes + small].count, count + 1);
      takeTagBack();
      fenceSystem();
      poke(&c.credit->consumed[c.lanes + small], count + 1);
    }
    return moved = true;
  }

  // Returns whether the lane has finished.
  METHOD bool receive(u32 most) {
    if (offset() == 0 && receiveSmall()) return true;
    u32 before = load(&c.places[lane].count), count = before;
    for (; hasTiles(); most--, tiles++, count++, moved = true) {
      u32 index = c.index(lane, count);
      Arrival arrival = first() ? readHeader(c.headers + index, count) : Arrival{};
      needsPeer = !vote(arrival.there);
      if (!vote(arrival.there && arrival.stamp == m.tag) || most == 0 || !fits(valueOf(0, arrival.length))) break;
      copy(m.addr + offset(), c.slot(index), tileBytes());
      if (first()) {
        if (offset() == 0) takeTagBack(), fenceSystem();
        poke(&c.credit->consumed[lane], count + 1);
      }
    }
    if (offset() == 0) postTag();
    if (count != before && first()) {  // Only now may another message's warp go on in this lane.
      fenceGPU();
      poke(&c.places[lane].count, count);
    }
    return !hasTiles();
  }

  // Returns whether the lane has finished. Unless the message is small, it moves at most so many tiles.
  METHOD bool advance(bool isActive, u32 most) {
    if (!isActive && !claim()) return false;
    if (!isActive && m.sends && !beginSend()) return false;
    if (!isActive && !m.sends) activate();
    return m.sends ? send(most) : receive(most);
  }

  // The first thread calls this after a fence. The last lane to finish ends the message.
  METHOD void finish() const {
    MessageState* p = m.state;
    if (m.lanes > 1) {
      if (atomicAdd(&p->lanesFinished, 1u) + 1 < m.lanes) return;
      poke(&p->lanesFinished, 0);
      fenceGPU();
    }
    u32 runs = peek(&p->runs) + 1;
    if (m.sends && !peek(&p->inSmallLane)) poke(&places()->owner, 0);
    if (m.earlier && m.captured) poke(&m.earlier->finished, 0);  // for the next replay
    poke(&p->active, 0), poke(&p->inSmallLane, 0), poke(&p->runs, runs), poke(&p->finished, m.id);
    poke(&places()->claims[m.entry], 0);
    poke(&m.report->runs, runs), poke(&m.report->ended, now());
    fenceSystem();  // The host may then give the state to another message.
    poke(&m.report->phase, m.id << 2 | over);
    poke(&m.status->bell[data], 1), poke(&m.status->bell[room], 1);
  }
};

// Server is one warp of a launch. It has every so many of the lanes of all the launch's messages.
struct Server {
  const Message* messages;
  u32 count, index, warps;
  const Round& round;

  // What a pass over the lanes has found.
  bool ownLeft = false, othersLeft = false, moved = false, ownStopped = false;
  bool sawLock = false;  // of another launch. That is no progress: two launches that both only poll would never pause.

  template <typename Body>
  METHOD void eachLane(Body body) {
#pragma unroll 1
    for (u32 base = 0; base < count; base += warp) {
      u32 i = base + inWarp(), lanes = i < count ? (index + warps - messages[i].firstLane % warps) % warps : 0;
#pragma unroll 1
      for (u32 set = vote(i < count && lanes < messages[i].lanes); set != 0; set &= set - 1) {
        const Message& m = messages[base + __ffs(set) - 1];
#pragma unroll 1
        for (u32 lane = valueOf(__ffs(set) - 1, lanes); lane < m.lanes; lane += warps) body(m, lane);
      }
    }
  }

  METHOD void post() {
    eachLane([&](const Message& m, u32 lane) {
      if (!m.own || !Mover::first()) return;
      if (lane == 0) poke(&m.report->began, now()), poke(&m.report->phase, m.id << 2 | reached);
      if (m.started) fenceSystem();  // Another kernel may finish it, and its report must come second.
      poke(&m.state->lanes[lane], m.id << idShift);
    });
  }

  // Wakes the launches that have paused for messages which this one has posted, and which it now leaves.
  METHOD void handOver() {
    eachLane([&](const Message& m, u32) {
      if (Mover::first()) fenceSystem(), poke(&m.status->bell[data], 1), poke(&m.status->bell[room], 1);
    });
  }

  METHOD void sayWhatItWants(const Message& m) const {
    if (Mover::first() && !round.isLast() && round.wake) poke(&round.wake->wants[m.sends ? room : data], 1);
  }

  // For a warp that leaves other messages unfinished, because the rest of its round is over. If that has paused, the
  // stream waits, and only a later round may be able to move them.
  METHOD void askForAnotherRound() {
    eachLane([&](const Message& m, u32) { sayWhatItWants(m); });
    if (moved) handOver();  // They may be able to move with no news from their peers.
  }

  METHOD bool leaveToOther(const Message& m, bool looks) {
    if (looks) sayWhatItWants(m);
    sawLock = true;
    return false;
  }

  // Returns whether the lane has finished, or its communicator has failed. If looks is set, it reads the host's orders,
  // and tells the host if it needs the peer.
  METHOD bool serve(const Message& m, u32 lane, bool looks, u32 most) {
    u64* at = &m.state->lanes[lane];
    u64 orders = looks ? Mover::load(&m.status->orders) : 0, word = Mover::load(at);
    if (word >> idShift > m.id || (word >> idShift == m.id && (word & finishedBit))) return true;
    bool ready = word >> idShift == m.id && m.connection.headers;
    if (ready && (word & lockedBit)) return leaveToOther(m, looks);
    bool isActive = ready && Mover::load(&m.state->active) == m.id;
    ready = ready && (isActive || lane == 0) && !(orders & stopBit);
    if (ready && m.started) {
      if (!vote(Mover::first() && atomicCAS(at, word, word | lockedBit) == word)) return leaveToOther(m, looks);
      fenceInOrder();  // Either a launch that stops sees the lock, or this one sees the order to stop.
      orders = Mover::load(&m.status->orders);
      isActive = Mover::load(&m.state->active) == m.id;
    }
    Mover mover = {m, m.connection, lane, (u32)(word & tilesMask), false, false, false};
    bool finished = ready && !(orders & stopBit) && mover.advance(isActive, most);
    if (ready && Mover::first()) record(mover, word, finished);
    if (looks && !finished && Mover::first()) {
      u64 unmoved = (peek(&m.state->lanes[0]) & tilesMask) == 0;
      if (mover.needsPeer) poke(&m.report->waited, m.id << 32 | (u32)(orders >> 32 << 1) | unmoved);
      sayWhatItWants(m);
    }
    moved |= mover.moved || finished;
    ownStopped |= m.own && !finished && (orders & stopBit);
    return finished || (orders & stopBit);
  }

  METHOD static void record(const Mover& mover, u64 word, bool finished) {
    const Message& m = mover.m;
    if (m.started || mover.moved) {
      fenceSystem();
    } else if (mover.activated || finished) {
      fenceGPU();
    }
    if (mover.moved) m.connection.ring(m.sends ? data : room);
    if (mover.activated && m.lanes > 1) poke(&m.status->bell[m.sends ? room : data], 1);
    poke(&m.state->lanes[mover.lane], (word & ~tilesMask) | mover.tiles | finished * finishedBit);
    if (finished) mover.finish();
  }

  METHOD void pass(bool looks, u32 most) {
    ownLeft = othersLeft = moved = sawLock = false;
    eachLane([&](const Message& m, u32 lane) {
      if (!serve(m, lane, looks, most)) (m.own ? ownLeft : othersLeft) = true;
    });
  }

  // Serves until the warp's own lanes have finished. It then calls ownOver, and goes on with the other lanes until
  // mayLeave says that the whole launch is over.
  template <typename OwnOver, typename MayLeave>
  METHOD Outcome run(OwnOver ownOver, MayLeave mayLeave) {
    enum { tilesInATurn = 16, passesPerLook = pollsPerLook / 4 };
    bool told = false, lingered = false;
    u64 idleSince = 0;
#pragma unroll 1
    for (u32 idle = 0;;) {
      pass(lingered || idle % passesPerLook == passesPerLook - 1, tilesInATurn);
      bool pauses = lingered && !moved && !ownStopped, quits = ownStopped && !moved && !sawLock;
      if (!told && (!ownLeft || pauses || quits)) told = true, ownOver();
      if (pauses || quits || (!ownLeft && (!othersLeft || mayLeave()))) {
        if (othersLeft && !pauses && !round.isLast()) askForAnotherRound();
        return ownStopped ? stopped : ownLeft ? paused : done;
      }
      idle = moved ? 0 : idle + 1;
      relax();
      if (idle > warp) nap();
      if (round.isLast()) continue;
      u64 time = valueOf(0, now());
      if (idle <= 1) idleSince = time;
      lingered = idle > 0 && time - idleSince >= round.linger;
    }
  }
};

#endif
