// What passes between a consumer and its writer: scales one way, chunks of the result the other.
#pragma once

#include <cute/numeric/int.hpp>

#include "gemm/kernel/ring.cuh"

namespace qgemm {

struct alignas(8) Affine {
  float scale, bias;

  __device__ float operator()(float sum) const { return fmaf(sum, scale, bias); }
};

// A format's kDecodingScale stands in for its channels' scales. If they have their own, it goes
// with the tokens'.
template <class Format>
constexpr float kTokenFactor = Format::kChannelScales ? Format::kDecodingScale : 1;

template <int kChannels, int kRows>
struct Output {
  RingBarriers stores;
  uint64_t scales_ready;
  alignas(16) Affine channels[kChannels];
  float token_scales[kRows];
};

// A consumer's side of its store ring, for one tile.
template <class Tile>
struct Store {
  Tile& shared;
  Ring& buffers;
  int consumer;
  unsigned chunks;  // those that it stores
  int parity;       // alternates from tile to tile

  __device__ auto& output() const { return shared.outputs[consumer]; }

  __device__ void hand_over() const {
    warp_arrive(buffers.full());
    buffers.advance();
  }
};

// How an orientation's channels map to the weight's and the output's, unless it says otherwise.
struct PlainChannels {
  // Whether a consumer's slabs lie in successive weight blocks, and not side by side in one.
  static constexpr bool kSlabsAcrossBlocks = false;
  static constexpr int kChannelsPerColumn = 1;
  static constexpr bool kStoresFp8 = false;
  static constexpr bool kAnyWidth = false;  // whether a tile may have fewer channels than its most

  // The weight's block for block `i` of a stage, in a tile that starts at block `first`. One past N
  // repeats the last, so that no consumer multiplies stale bytes.
  template <int kBlockChannels>
  __device__ static int weight_block(const Params& p, int first, int i) {
    return i == 0 ? first : min(first + i, p.n_blocks - 1);
  }

  // The weight's channel for channel `i` of a consumer whose output starts at `column`.
  __device__ static int weight_channel(const Params& p, int column, int i) {
    return min(column + i, p.args.n - 1);
  }
};

// The chunks of a tile that this CTA stores, as a bit mask: chunk c goes to CTA c % splits.
__device__ inline unsigned chunks_of_cta(const Params& p, int rows) {
  return p.every_splits_bits << cute::block_rank_in_cluster() &
         ((1u << ceil_div(rows, kChunkRows)) - 1);
}

constexpr unsigned kWholeBuffer = (1 << kStoreRows / kChunkRows) - 1;

// Those of `chunks` that share a store buffer with the one at `first_row`, from bit 0.
__device__ inline unsigned chunks_of_buffer(unsigned chunks, unsigned first_row) {
  return chunks >> first_row / kChunkRows & kWholeBuffer;
}

// A store buffer is [tokens, 64 channels], swizzled as TMA expects.
__device__ inline unsigned store_offset(unsigned token, unsigned channel) {
  return token * kSlab * 2 + (channel * 2 ^ token % 8 * 16);
}

template <bool kFp16>
__device__ inline uint32_t round_pair(float low, float high) {
  uint32_t pair;
  if constexpr (kFp16) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

// Four 8x8 matrices from a warp's registers. Each lane names one row.
template <class StoreMatrix>
__device__ inline void store_matrices(const uint32_t (&pairs)[4], uint8_t* row) {
  StoreMatrix::copy(pairs[0], pairs[1], pairs[2], pairs[3],
                    *reinterpret_cast<cute::uint128_t*>(row));
}

}  // namespace qgemm
