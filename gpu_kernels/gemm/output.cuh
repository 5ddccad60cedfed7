// What passes between a consumer and its writer: scales one way, chunks of the result the other.
#pragma once

#include <cute/numeric/int.hpp>

#include "gemm/ring.cuh"

namespace qgemm {

struct alignas(8) Affine {
  float scale, bias;

  __device__ float operator()(float sum) const { return fmaf(sum, scale, bias); }
};

template <int kChannels, int kRows>
struct Output {
  RingBarriers stores;
  uint64_t scales_ready;
  alignas(16) Affine channels[kChannels];
  float token_scales[kRows];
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
