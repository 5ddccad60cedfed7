// The usual orientation. Weights are wgmma's operand A, as sparse and int4 weights must be, and
// each consumer takes half of the channels. Tokens are operand B, whose width a tile picks at run
// time, so a ragged group wastes at most 15 rows.
#pragma once

#include <cute/arch/copy_sm90.hpp>

#include "gemm/output.cuh"
#include "gemm/ring.cuh"
#include "gemm/wgmma.cuh"

namespace qgemm {

template <int kChannels, int kMaxRows>
struct WeightsAsA {
  static constexpr int kRowStep = kChunk;
  // In a tile of one slab, each consumer takes half of the tokens instead.
  static constexpr bool kOneSlab = kChannels == kSlab;
  static constexpr bool kSplitsK = !kOneSlab;
  static constexpr int kConsumerChannels = kOneSlab ? kSlab : kChannels / kConsumers;
  static constexpr int kConsumerRows = kOneSlab ? kMaxRows / kConsumers : kMaxRows;
  static constexpr int kSlabs = kConsumerChannels / kSlab;
  static_assert(!kOneSlab || kMaxRows <= kSlotRows, "each half must lie in the first slot");

  // Element 4 j + 2 h + c of a slab is channel fragment_row() + 8 h, token 8 j + fragment_column()
  // + c.
  using Sums = float[kSlabs][kConsumerRows / 2];

  __device__ static int first_channel(int consumer) {
    return kOneSlab ? 0 : consumer * kConsumerChannels;
  }

  __device__ static int first_token(int consumer) {
    return kOneSlab ? consumer * kConsumerRows : 0;
  }

  // Calls `body` with the consumer's slabs and their width, as compile-time constants.
  template <int kLow = kChunk, int kHigh = kConsumerRows, class Body>
  __device__ __forceinline__ static void with_share(int rows, int consumer, Body body) {
    constexpr int kMiddle = (kLow + kHigh) / 2 / kChunk * kChunk;
    if constexpr (kLow == kHigh) {
      body(cute::Int<kSlabs>{}, cute::Int<kLow>{});
    } else if (rows - first_token(consumer) <= kMiddle) {
      with_share<kLow, kMiddle>(rows, consumer, body);
    } else {
      with_share<kMiddle + kChunk, kHigh>(rows, consumer, body);
    }
  }

  // Scales the sums, adds the bias, rounds once, and transposes them into output slots.
  template <bool kFp16, class Output>
  __device__ __forceinline__ static void finish(const Params&, Sums& sums, unsigned chunks,
                                                int consumer, const Output& output, Ring& slots) {
    const float* token_scales = output.token_scales + first_token(consumer) + fragment_column();
    const int offset = slot_offset(first_token(consumer) + lane() / 16 * 8 + lane() % 8,
                                   warpgroup_thread() / 32 * 16 + lane() / 8 % 2 * 8);
#pragma unroll
    for (int first = 0; first < kConsumerRows; first += kSlotRows) {
      const unsigned own = chunks_of_slot(chunks, first_token(consumer) + first);
      if (own == 0) continue;
      scale_tokens(sums, first, token_scales);

#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        const Affine* affine = output.channels + slab * kSlab + fragment_row();
        const Affine channels[] = {affine[0], affine[8]};
        slots.await_empty();
#pragma unroll
        for (int chunk = 0; chunk < kSlotRows / kChunk; ++chunk) {
          if (first + chunk * kChunk >= kConsumerRows) break;
          uint32_t pairs[4];
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            const float* sum = &sums[slab][first / 2 + 8 * chunk + 2 * i];

            pairs[i] = round_pair<kFp16>(channels[i % 2](sum[0]), channels[i % 2](sum[1]));
          }
          pin<4>(pairs);  // so that the store is predicated, and no branch parts the chunks
          if (own >> chunk & 1) {
            store_matrices<cute::SM90_U16x8_STSM_T>(
                pairs, slots.buffer() + offset + slot_offset(chunk * kChunk, 0));
          }
        }
        warp_arrive(slots.full());
        slots.advance();
      }
    }
  }

 private:
  // Ahead of a slot's stores, which reads of shared memory would have to wait for.
  __device__ __forceinline__ static void scale_tokens(Sums& sums, int first, const float* scales) {
#pragma unroll
    for (int token = first; token < first + kSlotRows; token += 8) {
      if (token >= kConsumerRows) break;
      const float2 pair = *reinterpret_cast<const float2*>(scales + token);
#pragma unroll
      for (int i = 0; i < 4 * kSlabs; ++i)
        sums[i / 4][token / 2 + i % 4] *= i % 2 ? pair.y : pair.x;
#pragma unroll
      for (auto& slab : sums) pin<4>(slab + token / 2);
    }
  }
};

}  // namespace qgemm
