// The kernel of the path for ranks that have a GPU each. `make kernels` compiles it to peer.ptx; peer.go mirrors its
// structures. Each block is a channel, which runs a schedule's steps on its share of the tiles.
//
// Every pair of ranks has, in each channel and direction, a queue of slots in the receiver's arena. A rank only stores
// to its peers' arenas, and only polls its own. All counters live on the GPU, so a graph can replay a launch unchanged.

#include "hold.h"
#include "move.h"

enum { maxPeers = 16, maxSteps = 64, maxPrograms = 4, slots = 4, stagingBytes = 44 << 10, none = 0xff };
enum { warp = 32, blockThreads = 512 };
enum Protocol { simple, ll, ll128, protocols };
enum Action { copy, accumulate, finish };
enum : u32 { stopBit = 1u << 31, flagBit = 1u << 31 };

struct Step {
  u64 order;     // four bits for each rank: its place among the sources. This rank's is that of `input`.
  u16 from, to;  // a bit for each peer
  u8 action;
  u8 like, input, output;  // blocks; the last two may be none
};

struct Block {
  u64 addr, bytes;
};

// Offer is where a peer finds this rank's buffers.
struct Offer {
  u64 in, out;
};

// Share is this rank's part of a call that runs on every rank's own buffers.
struct Share {
  u64 inOffset, outOffset, bytes, stride;  // a channel takes `stride` bytes
  u16 from, to;                            // a bit for each rank, this one included
  u8 reduces, startsWithHandshake, offers;
};

// Status is in pinned host memory.
struct Status {
  u32 stop;  // the host sets stopBit, and then a bit for each rank whose kernel is not worth waiting for
  u32 endedRuns, finishedRuns;
  u32 quit;             // a run has ended unfinished, so no later one touches its buffers
  u64 waiting;          // the run of the last long wait, above its call's sequence number
  u64 ended, finished;  // the last eager call that ended, and the last that ended well
};

// ChannelStamp is in pinned host memory too.
struct ChannelStamp {
  u64 began, ended;
  u64 path;  // 1 through the queues, 2 in place
};

struct Call {
  u64 arenas[maxPeers];
  Status* status;
  ChannelStamp* stamps;  // null unless the call is traced
  Hold hold;
  u64 seq, scale;
  u32 slotBytes[protocols], slotsAt[protocols], queueBytes, queuesAt, cellBytes;
  u32 lap;  // the mask of the count in a flag
  u32 tiles;
  u8 rank, ranks, channels, eager;
  u8 format, op, flavor, scaleIsAddress;
  u8 widening;  // the base-2 logarithm of a float32's size over an element's, if partial results travel as float32
  u8 oneShot;   // the steps are those that OneShot fuses
  u8 programs, starts[maxPrograms + 1];
  Share share;
  u32 cuts[2 * maxPeers];      // by block: the bytes of a tile, a multiple of 16, plus its protocol
  Block blocks[2 * maxPeers];  // inputs, then outputs
  Offer offers[maxPeers];
  Step steps[maxSteps];
};

struct Handshake {
  Offer offer;
  u32 arrived, offered, closed;
};

// Link is one channel's state for one peer.
struct alignas(128) Link {
  // The peer writes these.
  u32 consumed, ready[slots];
  Handshake handshakes[2];  // two, since a peer may begin the next handshake before this rank has read the last

  alignas(128) u32 sent;
  u32 received, handshakeCount;
};

// Arena is followed by the links, and from queuesAt by their slots.
struct alignas(256) Arena {
  u32 dead, runs;
  u32 blocksEnded;  // with those that quit counted again from bit 16
};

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
INLINE void poke(Pack* at, Pack p) {
  asm volatile("st.relaxed.sys.global.v2.u64 [%0], {%1, %2};" ::"l"(at), "l"(p.words[0]), "l"(p.words[1]) : "memory");
}
INLINE void fenceGPU() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }
INLINE void fenceSystem() { asm volatile("fence.acq_rel.sys;" ::: "memory"); }
INLINE void fenceInOrder() { asm volatile("fence.sc.sys;" ::: "memory"); }
INLINE void relax() {}

// Waits for the first so many threads, and returns whether any of them said yes.
template <int Barrier>
INLINE bool meet(u32 threads, bool yes) {
  u32 any;
  __syncwarp();  // Lanes that waited for different peers go on as one.
  asm volatile("{ .reg .pred p, q; setp.ne.u32 p, %1, 0; bar.red.or.pred q, %2, %3, p; selp.u32 %0, 1, 0, q; }"
               : "=r"(any)
               : "r"((u32)yes), "n"(Barrier), "r"(threads)
               : "memory");
  return any;
}
INLINE bool anyInWarp(bool yes) { return __any_sync(~0u, yes); }
#endif

// Shared is what the first warp works out for the others.
struct Shared {
  u64 from[maxPeers], to[maxPeers + 1];   // of the Move
  u64 inbox[maxPeers], outbox[maxPeers];  // slots of lines
  u32 inFlag[maxPeers], outFlag[maxPeers], inCell[maxPeers];
  Pack staging[stagingBytes / sizeof(Pack)];  // a cell for each source; the first also takes the result
};

// Channel is one thread's view of its block. The last warp only signals, so that its fences overlap the next step. In
// that warp and in the first, each lane looks after the peer of its number.
struct Channel {
  const Call& c;
  Shared& s;
  u32 sent, received, consumed;

#define METHOD __device__ __forceinline__
  METHOD u32 workers() const { return blockDim.x - warp; }
  METHOD u32 peer() const { return threadIdx.x % warp; }
  METHOD bool hasPeer() const { return peer() < c.ranks && peer() != c.rank; }
  METHOD bool isIn(u32 set) const { return set >> peer() & 1; }
  METHOD u32 placeIn(u32 set) const { return __popc(set & ((1u << peer()) - 1)); }
  METHOD bool meetAll(bool yes) const { return meet<0>(blockDim.x, yes); }
  METHOD bool meetWorkers(bool yes) const { return meet<1>(workers(), yes); }
  METHOD u64 cell(u32 i) const { return (u64)s.staging + i * c.cellBytes; }

  METHOD Arena* arena() const { return (Arena*)c.arenas[c.rank]; }
  METHOD u32 index(u32 owner, u32 other) const { return blockIdx.x * (c.ranks - 1) + other - (other > owner); }
  METHOD Link* link(u32 owner, u32 other) const {
    return (Link*)(c.arenas[owner] + sizeof(Arena)) + index(owner, other);
  }
  METHOD Link* ours() const { return link(c.rank, peer()); }
  METHOD Link* theirs() const { return link(peer(), c.rank); }
  METHOD u64 slot(u32 owner, u32 other, u32 protocol, u32 count) const {
    return c.arenas[owner] + c.queuesAt + (u64)index(owner, other) * c.queueBytes + c.slotsAt[protocol] +
           count % slots * c.slotBytes[protocol];
  }

  // A flag also names its call, so ranks that replay different graphs take nothing from each other.
  METHOD u32 flag(u32 count) const { return flagBit | (u32)c.seq << 16 | (count & c.lap); }

  // The host is far away, so a wait looks there only now and then.
  METHOD u32 orders(u32 polls) const {
    relax();
    if (polls % pollsPerLook != 0) return 0;
    if (polls == pollsPerLook) poke(&c.status->waiting, (u64)(peek(&arena()->runs) + 1) << 32 | (u32)c.seq);
    return peek(&c.status->stop);
  }

  // Returns true if the host said to give up first.
  template <typename Condition>
  METHOD bool await(Condition met, u32 giveUp = stopBit) const {
    for (u32 polls = 1; !met(); polls++) {
      if (orders(polls) & giveUp) return true;
    }
    return false;
  }

  // Lines: LL puts the flag beside every 4 bytes, in a word that is stored whole. LL128 puts it after every 15 words,
  // and counts on the 128 bytes that eight lanes store together being whole. Neither needs a fence.

  METHOD Pack marked(u64 word, u64 mark) const { return {{(u32)word | mark << 32, word >> 32 | mark << 32}}; }
  METHOD bool bears(Pack p, u32 mark) const { return p.words[0] >> 32 == mark && p.words[1] >> 32 == mark; }
  METHOD u64 unmarked(Pack p) const { return (u32)p.words[0] | p.words[1] << 32; }
  METHOD u32 packsFor(u32 protocol, u32 words) const { return protocol == ll ? words : (words + 14) / 15 * 8; }

  METHOD bool unpack(u32 protocol, u32 sources, u32 words) const {
    u32 packs = packsFor(protocol, words), rows = (packs + warp - 1) / warp;
#pragma unroll 1
    for (u32 row = threadIdx.x / warp; row < sources * rows; row += workers() / warp) {
      u32 source = row / rows, i = row % rows * warp + peer(), want = s.inFlag[source];
      Pack p = {};
      for (u32 polls = 1;; polls++) {
        __syncwarp();
        if (i < packs) p = peek((const Pack*)s.inbox[source] + i);
        bool whole = protocol == ll ? bears(p, want) : i % 8 != 7 || p.words[1] == want;
        if (!anyInWarp(i < packs && !whole)) break;
        if (anyInWarp(orders(polls) & stopBit)) return true;
      }
      u64* to = (u64*)cell(s.inCell[source]);
      u32 word = protocol == ll ? i : i / 8 * 15 + i % 8 * 2;
      if (word < words) to[word] = protocol == ll ? unmarked(p) : p.words[0];
      if (protocol == ll128 && i % 8 != 7 && word + 1 < words) to[word + 1] = p.words[1];
    }
    return false;
  }

  METHOD void pack(u32 protocol, u32 destinations, u32 words) const {
    const u64* from = (const u64*)cell(0);
    u32 packs = packsFor(protocol, words);
#pragma unroll 1
    for (u32 i = threadIdx.x; i - peer() < packs; i += workers()) {
      u32 word = protocol == ll ? i : i / 8 * 15 + i % 8 * 2;
      u64 first = word < words ? from[word] : 0, second = protocol == ll128 && word + 1 < words ? from[word + 1] : 0;
#pragma unroll 1
      for (u32 to = 0; to < destinations; to++) {
        u64 mark = s.outFlag[to];
        Pack p = {{first, i % 8 == 7 ? mark : second}};
        if (protocol == ll) p = marked(first, mark);
        __syncwarp();
        if (i < packs) poke((Pack*)s.outbox[to] + i, p);
      }
    }
  }

  // Puts this rank's elements in a cell as they travel: scaled for PreMulSum, and as float32 in a widened call.
  METHOD void prepare(u64 from, u64 to, u32 bytes, bool scales) const {
    withFormat(c.format, [&](auto f) {
      typedef decltype(f) F;
      typedef typename F::Element Element;
      auto factor = c.scaleIsAddress ? F::widen(loadElement<Element>(c.scale), plain) : F::factor(c.scale);
#pragma unroll 1
      for (u32 i = threadIdx.x; i < bytes / sizeof(Element); i += workers()) {
        auto value = F::widen(loadElement<Element>(from + i * sizeof(Element)), c.flavor);
        if (scales) value = F::times(value, factor);
        if constexpr (!F::bitwise && sizeof(Element) < sizeof(float)) {
          ((float*)to)[i] = value;
        } else {
          ((Element*)to)[i] = F::round(value);
        }
      }
    });
  }

  METHOD void narrow(u64 to, u32 bytes) const {
    withFormat(c.format, [&](auto f) {
      typedef decltype(f) F;
      typedef typename F::Element Element;
      if constexpr (!F::bitwise && sizeof(Element) < sizeof(float)) {
#pragma unroll 1
        for (u32 i = threadIdx.x; i < bytes / sizeof(Element); i += workers()) {
          storeElement(to + i * sizeof(Element), F::round(((const float*)cell(0))[i]));
        }
      }
    });
  }

  METHOD bool prepares(const Step& step) const {
    return step.input != none && (c.widening != 0 || (c.op == preMulSum && step.input < maxPeers));
  }

  METHOD bool awaitRoom() {
    return sent - consumed >= slots && await([&] { return sent - (consumed = acquire(&ours()->consumed)) < slots; });
  }

  // The first warp waits for room and for fenced data, and says where a step's operands are.
  METHOD bool arrange(const Step& step, u32 protocol, u64 offset, u32 plainPeers, bool viaCell) {
    bool quit = false, lines = protocol != simple;
    u32 place = step.order >> peer() % maxPeers * 4 & 15;
    if (isIn(step.to)) {
      quit = awaitRoom();
      (lines ? s.outbox : s.to)[placeIn(step.to)] = slot(peer(), c.rank, protocol, sent);
      s.outFlag[placeIn(step.to)] = flag(sent);
    }
    if (isIn(step.from)) {
      u64 inbox = slot(c.rank, peer(), protocol, received);
      u32 i = placeIn(step.from);
      s.from[place] = lines ? cell(place) : inbox;
      s.inbox[i] = inbox, s.inFlag[i] = flag(received), s.inCell[i] = place;
      if (!lines) quit |= await([&] { return acquire(&ours()->ready[received % slots]) == flag(received); });
    }
    if (peer() == c.rank) {
      if (step.input != none) s.from[place] = prepares(step) ? cell(place) : c.blocks[step.input].addr + offset;
      if (viaCell) s.to[plainPeers] = cell(0);
      if (step.output != none && c.widening == 0) s.to[plainPeers + viaCell] = c.blocks[step.output].addr + offset;
    }
    return quit;
  }

  // Everything in a step before its Move.
  METHOD bool fetch(const Step& step, u32 protocol, u64 offset, u32 bytes, Move& m) {
    bool lines = protocol != simple, writes = step.output != none;
    bool viaCell = (lines && step.to != 0) || (writes && c.widening != 0);
    u32 plainPeers = lines ? 0 : __popc(step.to);
    m.sources = __popc(step.from) + (step.input != none);
    m.destinations = plainPeers + viaCell + (writes && c.widening == 0);
    m.bytes = bytes << c.widening;
    if (prepares(step)) {
      prepare(c.blocks[step.input].addr + offset, cell(step.order >> c.rank * 4 & 15), bytes,
              c.op == preMulSum && step.input < maxPeers);
    }
    if (meetWorkers(threadIdx.x < warp && arrange(step, protocol, offset, plainPeers, viaCell))) return true;
    return lines && step.from != 0 && meetWorkers(unpack(protocol, __popc(step.from), (m.bytes + 7) / 8));
  }

  // Everything in a step after its Move.
  METHOD void deliver(const Step& step, u32 protocol, u64 offset, u32 bytes) const {
    bool packs = protocol != simple && step.to != 0, narrows = step.output != none && c.widening != 0;
    if (packs || narrows) meetWorkers(false);
    if (packs) pack(protocol, __popc(step.to), ((bytes << c.widening) + 7) / 8);
    if (narrows) narrow(c.blocks[step.output].addr + offset, bytes);
  }

  // A line that no message has covered for a whole lap would pass for new. So each slot is wiped twice a lap.
  METHOD void wipe() const {
    poke(&ours()->ready[received % slots], 0);
#pragma unroll 1
    for (u32 protocol = ll; protocol <= ll128; protocol++) {
      Pack* lines = (Pack*)slot(c.rank, peer(), protocol, received);
#pragma unroll 1
      for (u32 i = 0; i < c.slotBytes[protocol] / sizeof(Pack); i++) poke(lines + i, Pack{});
    }
  }

  // The barrier before this puts the workers' loads and stores under the fence. Lines need none to be freed: a load
  // that saw the next message would have seen its flag too, and would not have led here.
  METHOD void signal(bool wrote, bool frees, u32 protocol) const {
    bool announces = protocol == simple && wrote;
    bool wipes = frees && (received & c.lap / 2) >= c.lap / 2 + 1 - slots;
    if (wipes) wipe();
    if (announces || wipes || (frees && protocol == simple)) fenceSystem();
    if (announces) poke(&theirs()->ready[sent % slots], flag(sent));
    if (frees) poke(&theirs()->consumed, received + 1);
  }

  // The handshake: the ranks tell each other where their buffers are. Returns whether the host said to stop.
  METHOD bool shakeHands(u32 count, bool& declined) const {
    Offer offer = c.offers[peer()];
    if (hasPeer()) {
      Handshake *out = &theirs()->handshakes[count % 2], *in = &ours()->handshakes[count % 2];
      poke(&out->offer.in, offer.in), poke(&out->offer.out, offer.out), poke(&out->arrived, flag(count));
      fenceInOrder();
      poke(&out->offered, flag(count));
      if (await([&] { return acquire(&in->offered) == flag(count); })) return true;
      offer = {peek(&in->offer.in), peek(&in->offer.out)};
    }
    declined = (offer.in | offer.out) == 0;
    u64 first = blockIdx.x * c.share.stride;
    if (isIn(c.share.from)) s.from[placeIn(c.share.from)] = offer.in + c.share.inOffset + first;
    if (isIn(c.share.to)) s.to[placeIn(c.share.to)] = offer.out + c.share.outOffset + first;
    return false;
  }

  // Says that this channel touches the peer's buffers no more, and waits for the same word from it. A rank that quits
  // takes its offer back and then looks for the peer, which did the reverse: so the peer never sees the offer, or is
  // waited for.
  METHOD bool part(u32 count, bool worked, bool quit) const {
    Handshake *out = &theirs()->handshakes[count % 2], *in = &ours()->handshakes[count % 2];
    if (worked) fenceSystem();
    poke(&out->closed, worked ? flag(count) : flag(count) ^ flagBit);
    if (worked) quit = await([&] { return acquire(&in->closed) == flag(count); });
    if (quit && c.share.offers) {
      poke(&out->offered, 0);
      fenceInOrder();
      if (peek(&in->arrived) == flag(count)) {
        await([&] { return (acquire(&in->closed) | flagBit) == flag(count); }, 1u << peer());
      }
    }
    return quit;
  }

  // The last block to end tells the host. Nothing is loaded after the fence, which is most of a small call's end.
  METHOD void report(bool quit, u32 earlierRuns) const {
    Arena* a = arena();
    if (c.stamps) poke(&c.stamps[blockIdx.x].ended, now()), fenceSystem();
    if (quit) poke(&a->dead, 1);
    if (gridDim.x > 1) {
      fenceGPU();
      u32 others = atomicAdd(&a->blocksEnded, 1u | quit << 16);
      if (others % (1 << 16) + 1 < gridDim.x) return;
      poke(&a->blocksEnded, 0);
      quit |= others >> 16 != 0;
    }
    u32 runs = earlierRuns + 1;
    poke(&a->runs, runs);  // before the fence: a kernel on another stream may start as soon as `ended` shows
    fenceSystem();
    if (!quit) {
      poke(&c.status->finishedRuns, runs);
      if (c.eager) poke(&c.status->finished, c.seq);
    }
    poke(&c.status->endedRuns, runs);
    if (c.eager) poke(&c.status->ended, c.seq);
    if (quit) {
      poke(&c.status->quit, 1);
      holdStream(c.hold);
    }
  }

  METHOD void stampWay(bool inPlace) const {
    if (c.stamps && threadIdx.x == 0) poke(&c.stamps[blockIdx.x].path, (u64)1 + inPlace);
  }

  // One loop serves both a share and steps, so that the kernel has one copy of the arithmetic.
  METHOD void run() {
    bool first = threadIdx.x < warp, signals = threadIdx.x >= workers();
    u32 handshakeCount = 0, runs = first ? peek(&arena()->runs) : 0;
    if ((first || signals) && hasPeer()) {
      sent = ours()->sent, received = ours()->received,
      handshakeCount = ours()->handshakeCount + c.share.startsWithHandshake;
      if (first) consumed = acquire(&ours()->consumed);
    }
    bool quit = meetAll(signals && peek(&arena()->dead) != 0), inPlace = false;
    if (c.share.startsWithHandshake && !quit) {
      bool declined = false;
      quit = meetAll(first && peer() < c.ranks && shakeHands(handshakeCount, declined));
      inPlace = !meetAll(declined) && !quit;
      if (!inPlace && first && hasPeer()) part(handshakeCount, false, quit);
    }
    stampWay(inPlace);
    u32 program = blockIdx.x % c.programs, begin = c.starts[program], end = c.starts[program + 1];
#pragma unroll 1
    for (u32 tile = blockIdx.x, i = begin; !quit && (inPlace || tile < c.tiles);) {
      const Step& step = c.steps[i];
      if (++i == end) i = begin;
      u32 protocol = c.cuts[step.like] % 16, tileBytes = c.cuts[step.like] - protocol;
      u64 offset = inPlace ? blockIdx.x * c.share.stride : (u64)tile * tileBytes;
      u64 length = inPlace ? c.share.bytes : c.blocks[step.like].bytes, most = inPlace ? c.share.stride : tileBytes;
      u64 bytes = offset >= length ? 0 : length - offset < most ? length - offset : most;
      if (i == begin) tile += c.channels;
      if (bytes == 0 && !inPlace) continue;
      if (!signals) {
        Move m = {s.from,   s.to, (u32)__popc(c.share.from), (u32)__popc(c.share.to), bytes, workers(), c.op,
                  c.flavor, 0};
        if (c.op == average && (inPlace || step.action == finish)) m.divisor = c.ranks;
        quit = !inPlace && fetch(step, protocol, offset, bytes, m);
        if (!quit)
          move(m, inPlace ? c.share.reduces : step.action != copy, c.widening && !inPlace ? (u8)float32 : c.format);
        if (!quit && !inPlace) deliver(step, protocol, offset, bytes);
      }
      quit = meetAll(quit);
      if (inPlace) {
        quit = meetAll(first && hasPeer() && part(handshakeCount, true, false));
        break;
      }
      if (signals && !quit) signal(isIn(step.to), isIn(step.from), protocol);
      sent += isIn(step.to), received += isIn(step.from);
    }
    if (signals && hasPeer()) ours()->sent = sent, ours()->received = received, ours()->handshakeCount = handshakeCount;
    meetAll(false);
    if (threadIdx.x == 0) report(quit, runs);
  }
};

// OneShot fuses the two steps of a small all-reduce in LL: give the input to every peer, and reduce all ranks'. A
// thread takes a word through both in its registers. Reading steps as data costs a few microseconds, which is most of
// such a call.
struct OneShot : Channel {
#define EACH_RANK _Pragma("unroll") for (u32 rank = 0; rank < mostHeld; rank++)
  METHOD bool isPeer(u32 rank) const { return rank < c.ranks && rank != c.rank; }

  METHOD bool exchange(u32 i, u64& word) const {
    EACH_RANK if (isPeer(rank)) poke((Pack*)s.outbox[rank] + i, marked(word, s.outFlag[rank]));
    Pack held[mostHeld][1] = {};
    bool quit = await([&] {
      bool whole = true;
      EACH_RANK if (isPeer(rank)) held[rank][0] = peek((const Pack*)s.inbox[rank] + i);
      EACH_RANK whole &= !isPeer(rank) || bears(held[rank][0], s.inFlag[rank]);
      return whole;
    });
    EACH_RANK held[rank][0] = {{rank == c.rank ? word : unmarked(held[rank][0])}};
    Move m = {nullptr, nullptr, c.ranks, 0, 0, 0, c.op, c.flavor, c.op == average ? c.ranks : 0u};
    withFormat(c.format, [&](auto f) { Fold<decltype(f), 8, 1>::inRegisters(m, held); });
    word = held[0][0].words[0];
    return quit;
  }

  // The first warp looks after the peers, and signals too.
  METHOD void run() {
    bool first = threadIdx.x < warp, tends = first && hasPeer();
    if (tends) sent = ours()->sent, received = ours()->received;
    u32 runs = first ? peek(&arena()->runs) : 0, tileBytes = c.cuts[0] - ll;
    bool quit = first && peek(&arena()->dead) != 0;
    if (tends) consumed = acquire(&ours()->consumed);
    stampWay(false);
#pragma unroll 1
    for (u32 tile = blockIdx.x; tile < c.tiles; tile += c.channels) {
      u64 offset = (u64)tile * tileBytes, left = c.blocks[0].bytes - offset, in = c.blocks[0].addr + offset;
      u32 bytes = left < tileBytes ? left : tileBytes, at = threadIdx.x * 8;
      u64 word = at < bytes ? loadWord(in + at, bytes - at) : 0;
      if (tends) {
        quit = quit || awaitRoom();
        s.outbox[peer()] = slot(peer(), c.rank, ll, sent), s.outFlag[peer()] = flag(sent);
        s.inbox[peer()] = slot(c.rank, peer(), ll, received), s.inFlag[peer()] = flag(received);
      }
      quit = meetAll(quit);
#pragma unroll 1
      while (at < bytes && !quit && !(quit = exchange(at / 8, word))) {
        storeWord(c.blocks[maxPeers].addr + offset + at, bytes - at, word);
        if ((at += blockDim.x * 8) < bytes) word = loadWord(in + at, bytes - at);
      }
      if ((quit = meetAll(quit))) break;
      if (tends) signal(true, true, ll);
      sent++, received++;
    }
    if (tends) ours()->sent = sent, ours()->received = received;
    if (first) __syncwarp();
    if (threadIdx.x == 0) report(quit, runs);
  }
};

INLINE void runChannel(const Call& c, Shared& s) {
  if (c.stamps && threadIdx.x == 0) poke(&c.stamps[blockIdx.x].began, now());
  if (c.oneShot) {
    OneShot{{c, s, 0, 0, 0}}.run();
  } else {
    Channel{c, s, 0, 0, 0}.run();
  }
}

extern "C" __global__ void __launch_bounds__(blockThreads, 1) runChannels(const __grid_constant__ Call c) {
  __shared__ Shared s;
  runChannel(c, s);
}
