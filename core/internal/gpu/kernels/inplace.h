// A call in place has each rank read and write all ranks' own buffers. This file has how the channels of one host's
// ranks tell each other where those are, and that they are through with them. peer.go mirrors the structures.
#ifndef GOCCL_INPLACE_H_
#define GOCCL_INPLACE_H_

#include "collective.h"

enum { maxInPlace = 16 };  // ranks

// Offer is where a peer finds this rank's buffers.
struct Offer {
  u64 in, out;
};

struct Handshake {
  Offer offer;
  u64 arrived, offered, closed;
};

// Handshakes is one channel's for one peer, in this rank's GPU memory.
struct alignas(128) Handshakes {
  Handshake theirs[2];  // two, since the peer may begin the next before this rank has read the last
  u32 count;
};

// Share is this rank's part of the call.
struct Share {
  Handshakes* handshakes[maxInPlace];  // of each rank
  Offer offers[maxInPlace];
  u64 inOffset, outOffset, bytes, stride;  // a channel takes `stride` bytes
  u16 from, to;                            // a bit for each rank, this one included
  u8 reduces, startsWithHandshake, offersBuffers;
};

// InPlace is run by a warp, in which each thread looks after the rank of its number.
struct InPlace {
  const Collective& c;
  const Share& share;
  Waiter waiter;
  u32 count;

  enum : u64 { workedBit = 1u << 31 };

  METHOD bool hasPeer() const { return inWarp() < c.ranks && inWarp() != c.rank; }
  METHOD Handshakes* own() const { return share.handshakes[c.rank] + blockIdx.x * maxInPlace + inWarp(); }
  METHOD Handshake* in() const { return &own()->theirs[count % 2]; }
  METHOD Handshake* out() const {
    return &share.handshakes[inWarp()][blockIdx.x * maxInPlace + c.rank].theirs[count % 2];
  }
  METHOD u64 flag() const { return (u64)c.stamp << 32 | workedBit | count; }

  // Sets the offer of this thread's rank. A launch that can pause offers nothing, and so may repeat this.
  METHOD Outcome shakeHands(Offer& offer) {
    if (inWarp() < c.ranks) offer = share.offers[inWarp()];
    if (!hasPeer()) return done;
    count = own()->count + 1;
    poke(&out()->offer.in, offer.in), poke(&out()->offer.out, offer.out), poke(&out()->arrived, flag());
    fenceInOrder();
    poke(&out()->offered, flag());
    Outcome outcome = waiter.await([&] { return acquire(&in()->offered) == flag(); }, inWarp(), data);
    offer = {peek(&in()->offer.in), peek(&in()->offer.out)};
    return outcome;
  }

  // Says that this channel touches the peer's buffers no more, and waits for the same word from it. A rank that stops
  // takes its offer back and then looks for the peer, which did the reverse: so the peer never sees the offer, or is
  // waited for.
  METHOD Outcome part(bool worked, Outcome outcome) const {
    if (!hasPeer()) return outcome;
    own()->count = count;
    if (worked) fenceSystem();
    poke(&out()->closed, worked ? flag() : flag() ^ workedBit);
    if (worked) outcome = waiter.await([&] { return acquire(&in()->closed) == flag(); }, inWarp(), data);
    if (outcome == stopped && share.offersBuffers) {
      poke(&out()->offered, 0);
      fenceInOrder();
      if (peek(&in()->arrived) == flag()) {
        waiter.await([&] { return (acquire(&in()->closed) | workedBit) == flag(); }, inWarp(), data, 1u << inWarp());
      }
    }
    return outcome;
  }
};

#endif
