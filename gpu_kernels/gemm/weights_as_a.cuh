// The usual orientation. Weights are wgmma's operand A, as sparse and int4 weights must be, and
// each consumer takes half of the channels. Tokens are operand B, whose width a tile picks at run
// time, so a ragged group wastes at most 15 rows.
#pragma once

#include <cute/arch/copy_sm90.hpp>

#include "gemm/output.cuh"
#include "gemm/ring.cuh"

namespace qgemm {

template <int kChannels, int kMaxRows>
struct WeightsAsA {
  static constexpr int kRowStep = kChunk;
  static constexpr bool kSplitsK = true;
  static constexpr int kConsumerChannels = kChannels / kConsumers;
  static constexpr int kSlabs = kConsumerChannels / kSlab;

  // Element 4 j + 2 h + c of a slab is channel fragment_row() + 8 h, token 8 j + fragment_column()
  // + c.
  using Sums = float[kSlabs][kMaxRows / 2];

  __device__ static int first_channel(int consumer) { return consumer * kConsumerChannels; }

  // The chunks of a tile that this consumer stores, as a bit mask.
  __device__ static unsigned own_chunks(const Params& p, int rows, int) {
    return chunks_of_cta(p, rows);
  }

  // Calls `body` with the rows to multiply, as a compile-time constant.
  template <int kLow = kChunk, int kHigh = kMaxRows, class Body>
  __device__ __forceinline__ static void with_rows(int rows, int consumer, Body body) {
    constexpr int kMiddle = (kLow + kHigh) / 2 / kChunk * kChunk;
    if constexpr (kLow == kHigh) {
      body(cute::Int<kLow>{});
    } else if (rows <= kMiddle) {
      with_rows<kLow, kMiddle>(rows, consumer, body);
    } else {
      with_rows<kMiddle + kChunk, kHigh>(rows, consumer, body);
    }
  }

  // Scales the sums, adds the bias, rounds once, and transposes each chunk into an output slot.
  template <bool kFp16, class Output>
  __device__ __forceinline__ static void finish(const Params&, const Sums& sums, unsigned chunks,
                                                const Output& output, Ring& slots) {
    Affine channels[kSlabs][2];
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      const Affine* own = output.channels + slab * kSlab + fragment_row();
      channels[slab][0] = own[0], channels[slab][1] = own[8];
    }
    const auto* token_scales =
        reinterpret_cast<const float2*>(output.token_scales + fragment_column());
    const int offset = slot_offset(lane() / 16 * 8 + lane() % 8,
                                   warpgroup_thread() / 32 * 16 + lane() / 8 % 2 * 8);

#pragma unroll
    for (int chunk = 0; chunk < kMaxRows / kChunk; ++chunk) {
      if (chunks >> chunk == 0) break;
      if (!(chunks >> chunk & 1)) continue;
      const float2 tokens[] = {token_scales[8 * chunk], token_scales[8 * chunk + 4]};
      slots.await_empty();
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        uint32_t pairs[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float* sum = &sums[slab][8 * chunk + 2 * i];
          const Affine& channel = channels[slab][i % 2];
          pairs[i] = round_pair<kFp16>(channel(sum[0] * tokens[i / 2].x),
                                       channel(sum[1] * tokens[i / 2].y));
        }
        store_matrices<cute::SM90_U16x8_STSM_T>(
            pairs, slots.buffer() + offset + slot_offset(0, slab * kSlab));
      }
      warp_arrive(slots.full());
      slots.advance();
    }
  }
};

}  // namespace qgemm
