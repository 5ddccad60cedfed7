// The orientation for many tokens that have a scale in every K block. With tokens as wgmma's
// operand A, a thread holds two of them in a slab instead of 32, and reads that many fewer scales
// from shared memory, whose bandwidth bounds the main loop. The consumers take slabs of 64 tokens
// in turn.
#pragma once

#include <cute/arch/copy_sm90.hpp>

#include "gemm/output.cuh"
#include "gemm/ring.cuh"

namespace qgemm {

template <int kChannels, int kMaxRows>
struct TokensAsA {
  static_assert(kChannels == kBlock && kMaxRows == 2 * kConsumers * kSlab);
  static constexpr int kRowStep = kSlab;
  static constexpr bool kSplitsK = false;
  static constexpr int kConsumerChannels = kChannels;

  // Element 4 j + 2 h + c of a slab is token fragment_row() + 8 h, channel 8 j + fragment_column()
  // + c.
  using Sums = float[2][kChannels / 2];

  __device__ static int first_channel(int) { return 0; }

  __device__ static unsigned own_chunks(const Params& p, int rows, int consumer) {
    return chunks_of_cta(p, rows) & 0x0f0f << 4 * consumer;
  }

  template <class Body>
  __device__ __forceinline__ static void with_rows(int rows, int consumer, Body body) {
    if (rows > (kConsumers + consumer) * kSlab) {
      body(cute::Int<2 * kSlab>{});
    } else if (rows > consumer * kSlab) {
      body(cute::Int<kSlab>{});
    } else {
      body(cute::Int<0>{});
    }
  }

  // A chunk lies in one warp; the others only keep step with the ring. The sums are scaled already.
  template <bool kFp16, class Output>
  __device__ __forceinline__ static void finish(const Params& p, const Sums& sums, unsigned chunks,
                                                const Output& output, Ring& slots) {
#pragma unroll
    for (int slab = 0; slab < 2; ++slab) {
#pragma unroll 1
      for (int warp = 0; warp < __popc(chunks >> 8 * slab & 0xff); ++warp) {
        slots.await_empty();
        if (warp == uniform(warpgroup_thread() / 32)) {
          finish_chunk<kFp16>(sums[slab], p.args.bias, output.channels + fragment_column(),
                              slots.buffer());
        }
        warp_arrive(slots.full());
        slots.advance();
      }
    }
  }

 private:
  template <bool kFp16>
  __device__ __forceinline__ static void finish_chunk(const float* sums, bool biased,
                                                      const Affine* channels, uint8_t* slot) {
#pragma unroll
    for (int first = 0; first < kChannels; first += 16) {
      uint32_t pairs[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float* sum = sums + first / 2 + 2 * i;
        const Affine* channel = channels + first + i / 2 * 8;
        pairs[i] = round_pair<kFp16>(sum[0] + (biased ? channel[0].bias : 0),
                                     sum[1] + (biased ? channel[1].bias : 0));
      }
      store_matrices<cute::SM90_U32x4_STSM_N>(
          pairs, slot + slot_offset(lane() % 16, first + lane() / 16 * 8));
    }
  }
};

}  // namespace qgemm
