// The three steps of a quantized reduction, as package quantize has them for host memory. quantize.go mirrors the
// argument. A warp takes one block at a time.
#ifndef GOCCL_KERNELS_QUANTIZE_H_
#define GOCCL_KERNELS_QUANTIZE_H_

#include "block.h"
#include "formats.h"

#ifdef __CUDACC__
enum { blockLanes = 32 };
INLINE u32 largestInWarp(u32 own) {
  for (u32 apart = blockLanes / 2; apart > 0; apart /= 2) own = max(own, __shfl_xor_sync(~0u, own, apart));
  return own;
}
#else
enum { blockLanes = 1 };
INLINE u32 largestInWarp(u32 own) { return own; }
#endif

enum QuantizeStep { encodeInput, sumAndEncode, sumToOutput, decodeToOutput };

// A call's buffer has a piece for each rank. One launch works on the same segment of each.
struct Quantize {
  u64 input, output, feedback;
  u64 sent, received;  // each has `stride` bytes of blocks for each rank
  u64 scale;
  u64 count, piece, first;  // elements: in the input, in a piece, and before the segment in its piece
  u32 blocks, stride, rank, ranks;
  u8 bits, step, op, scaleIsAddress;
};

#define EACH_HELD _Pragma("unroll") for (u32 k = 0; k < held; k++)

template <typename F>
struct Quantizer {
  typedef typename F::Element Element;
  enum { held = BLOCK_LEN / blockLanes, half = BLOCK_LEN / 2, mostLevels = 17 };

  const Quantize& q;
  u32 piece, block, lane;

  __device__ __forceinline__ u32 place(u32 k) const { return lane + k * blockLanes; }
  __device__ __forceinline__ u64 inPiece(u32 k) const { return q.first + (u64)block * BLOCK_LEN + place(k); }
  __device__ __forceinline__ u64 index(u32 k) const { return piece * q.piece + inPiece(k); }
  __device__ __forceinline__ bool exists(u32 k) const { return inPiece(k) < q.piece && index(k) < q.count; }
  __device__ __forceinline__ u8* blockOf(u64 buffer, u32 rank) const {
    return (u8*)buffer + (u64)rank * q.stride + (u64)block * block_bytes(q.bits);
  }

  // Replaces x with what the encoding leaves out. It returns false, and leaves zeros, if some value is not finite.
  __device__ __forceinline__ bool encode(float (&x)[held], u8* to) const {
    const int top = top_code(q.bits);
    u32 most = 0, special = 0;
    EACH_HELD {
      const u32 magnitude = __float_as_uint(x[k]) & 0x7fffffff;
      special |= !is_finite(x[k]);
      most = is_finite(x[k]) && magnitude > most ? magnitude : most;
    }
    most = largestInWarp(most), special = largestInWarp(special);
    const float largest = __uint_as_float(most);
    int codes[held];
    EACH_HELD {
      codes[k] = special ? special_code_of(x[k], largest, top) : most == 0 ? 0 : code_of(x[k], largest, top);
      x[k] = special ? 0 : most == 0 ? x[k] : x[k] - value_of(codes[k], largest, top);
    }
    if (lane == 0) *(u32*)to = most | special << 31;
    EACH_HELD {
      if (q.bits == 8) {
        to[4 + place(k)] = (u8)codes[k];
      } else if (k < held / 2) {
        to[4 + place(k)] = (u8)((codes[k] & 15) | (codes[(k + held / 2) % held] & 15) << 4);
      }
    }
    return !special;
  }

  __device__ __forceinline__ float decode(const u8* from, u32 at) const {
    const u32 scale = *(const u32*)from;
    const int nibble = from[4 + at % half] >> (at / half * 4) & 15;
    const int code = q.bits == 8 ? (signed char)from[4 + at] : (nibble ^ 8) - 8, top = top_code(q.bits);
    const float largest = __uint_as_float(scale & 0x7fffffff);
    return scale >> 31 ? special_value_of(code, largest, top) : value_of(code, largest, top);
  }

  // Adds in the fixed order. subtrees[i] has the sum of the last whole run of 2^i ranks, as a binary counter would.
  __device__ __forceinline__ float sum(u32 at) const {
    float subtrees[mostLevels] = {}, total = 0;
#pragma unroll 1
    for (u32 rank = 0; rank < q.ranks; rank++) {
      float carry = decode(blockOf(q.received, rank), at);
      bool carries = true;
#pragma unroll
      for (u32 level = 0; level < mostLevels; level++) {
        const bool taken = rank >> level & 1;
        carry = carries && taken ? add(subtrees[level], carry) : carry;
        subtrees[level] = carries && !taken ? carry : subtrees[level];
        carries = carries && taken;
      }
    }
#pragma unroll
    for (u32 level = 0; level < mostLevels; level++) {
      if (q.ranks >> level & 1) total = q.ranks % (1u << level) == 0 ? subtrees[level] : add(subtrees[level], total);
    }
    return total;
  }

  __device__ __forceinline__ void store(u64 at, float total) const {
    ((Element*)q.output)[at] = F::round(q.op == average ? divide(total, q.ranks) : total);
  }

  __device__ __forceinline__ float load(u32 k) const {
    float x = F::widen(((const Element*)q.input)[index(k)], 0);
    if (q.op == preMulSum)
      x = multiply(x, q.scaleIsAddress ? F::widen(*(const Element*)q.scale, 0) : F::factor(q.scale));
    return q.feedback ? add(x, ((const float*)q.feedback)[index(k)]) : x;
  }

  __device__ __forceinline__ void run() const {
    float x[held];
    EACH_HELD {
      x[k] = 0;
      if (!exists(k)) continue;
      if (q.step == encodeInput) {
        x[k] = load(k);
      } else if (q.step == decodeToOutput) {
        store(index(k), decode(blockOf(q.sent, piece), place(k)));
      } else {
        x[k] = sum(place(k));
        if (q.step == sumToOutput) store(inPiece(k), x[k]);
      }
    }
    if (q.step > sumAndEncode) return;
    const bool adds = encode(x, blockOf(q.sent, piece)) && q.step == sumAndEncode;
    EACH_HELD {
      float* feedback = (float*)q.feedback + index(k);
      if (q.feedback && exists(k)) *feedback = adds ? add(*feedback, x[k]) : x[k];
    }
  }
};

template <typename F>
INLINE void quantize(const Quantize& q) {
  const bool sums = q.step == sumAndEncode || q.step == sumToOutput;
  const u32 total = sums ? q.blocks : q.blocks * q.ranks, warps = gridDim.x * (blockDim.x / blockLanes);
  for (u32 i = (blockIdx.x * blockDim.x + threadIdx.x) / blockLanes; i < total; i += warps) {
    Quantizer<F>{q, sums ? q.rank : i / q.blocks, i % q.blocks, threadIdx.x % blockLanes}.run();
  }
}

#endif
