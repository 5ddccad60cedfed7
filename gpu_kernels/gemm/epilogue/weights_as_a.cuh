// The usual orientation. Weights are wgmma's operand A, as sparse and int4 weights must be, and
// each consumer takes half of the channels, or whole tiles in turn. Tokens are operand B, whose
// width a tile picks at run time, so a ragged group wastes at most 15 rows.
#pragma once

#include <cute/arch/copy_sm90.hpp>

#include "gemm/epilogue/output.cuh"
#include "gemm/kernel/ring.cuh"
#include "gemm/kernel/wgmma.cuh"

namespace qgemm {

template <int kChannels, int kMaxRows, bool kTurns>
struct WeightsAsA : PlainChannels {
  static constexpr int kRowStep = kChunkRows;
  static constexpr bool kTakesTurns = kTurns, kSplitsK = !kTurns;
  static constexpr int kConsumerChannels = kTurns ? kChannels : kChannels / kConsumers;
  static constexpr int kConsumerRows = kMaxRows;
  static constexpr int kSlabs = kConsumerChannels / kSlab;
  static_assert(kMaxRows % kChunkRows == 0 && kMaxRows <= 256, "no wgmma has this N");

  // Element 4 j + 2 h + c of a slab is channel fragment_row() + 8 h, token 8 j + fragment_column()
  // + c.
  using Accumulators = float[kSlabs][kConsumerRows / 2];

  __device__ static int first_channel(int consumer) {
    return kTurns ? 0 : consumer * kConsumerChannels;
  }
  __device__ static int first_token(int) { return 0; }

  // Calls `body` with the consumer's slabs and their width, as compile-time constants.
  template <class Body>
  __device__ __forceinline__ static void with_share(const Params&, int rows, Body body) {
    with_width<kChunkRows, kConsumerRows>(rows,
                                          [&](auto width) { body(cute::Int<kSlabs>{}, width); });
  }

  // Scales the accumulators, adds the bias, rounds once, and transposes them into store buffers.
  template <class Tile>
  __device__ __forceinline__ static void epilogue(const Params& p, Accumulators& acc,
                                                  Store<Tile>& to) {
    if (p.args.out_dtype == QGEMM_FP16) {
      store<true, 1>(acc, to, [](const float* values) { return values[0]; });
    } else {
      store<false, 1>(acc, to, [](const float* values) { return values[0]; });
    }
  }

 protected:
  // Each kInputs slabs give one of the output, through `merge` of their scaled values.
  template <bool kFp16, int kInputs, class Tile, class Merge>
  __device__ __forceinline__ static void store(Accumulators& acc, Store<Tile>& to, Merge merge) {
    // In decode most tiles are one chunk, and a short K leaves the epilogue much of the work.
    if (Tile::kCtasPerSm > 1 && kConsumerRows > kChunkRows && to.chunks == 1) {
      store_rows<kChunkRows, kFp16, kInputs>(acc, to, merge);
    } else {
      store_rows<kConsumerRows, kFp16, kInputs>(acc, to, merge);
    }
  }

 private:
  template <int kRows, bool kFp16, int kInputs, class Tile, class Merge>
  __device__ __forceinline__ static void store_rows(Accumulators& acc, Store<Tile>& to,
                                                    Merge merge) {
    const float* token_scales = to.output().token_scales + fragment_column();
    const int offset = store_offset(lane() / 16 * 8 + lane() % 8,
                                    warpgroup_thread() / 32 * 16 + lane() / 8 % 2 * 8);
#pragma unroll
    for (int first = 0; first < kRows; first += kStoreRows) {
      const unsigned own = chunks_of_buffer(to.chunks, first);
      if (own == 0) continue;
      scale_tokens<kRows>(acc, first, token_scales, kTokenFactor<typename Tile::Format>);

#pragma unroll
      for (int slab = 0; slab < kSlabs; slab += kInputs) {
        Affine channels[kInputs][2];
#pragma unroll
        for (int i = 0; i < 2 * kInputs; ++i) {
          channels[i / 2][i % 2] =
              (to.output().channels + fragment_row())[(slab + i / 2) * kSlab + i % 2 * 8];
        }
        const auto value = [&](int element) {
          float inputs[kInputs];
#pragma unroll
          for (int i = 0; i < kInputs; ++i)
            inputs[i] = channels[i][element / 2 % 2](acc[slab + i][element]);
          return merge(inputs);
        };
        to.buffers.await_empty();
#pragma unroll
        for (int chunk = 0; chunk < kStoreRows / kChunkRows; ++chunk) {
          if (first + chunk * kChunkRows >= kRows) break;
          // A merge costs more than a branch around it.
          if (kInputs > 1 && chunk % 2 == 0 && own >> chunk == 0) break;
          uint32_t pairs[4];
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            const int element = first / 2 + 8 * chunk + 2 * i;
            pairs[i] = round_pair<kFp16>(value(element), value(element + 1));
          }
          pin<4>(pairs);  // so that the store is predicated, and no branch parts the chunks
          if (own >> chunk & 1) {
            store_matrices<cute::SM90_U16x8_STSM_T>(
                pairs, to.buffers.buffer() + offset + store_offset(chunk * kChunkRows, 0));
          }
        }
        to.hand_over();
      }
    }
  }

  // This comes before a buffer is written, because reads of shared memory would queue behind that.
  template <int kRows>
  __device__ __forceinline__ static void scale_tokens(Accumulators& acc, int first,
                                                      const float* scales, float factor) {
#pragma unroll
    for (int token = first; token < first + kStoreRows; token += 8) {
      if (token >= kRows) break;
      float2 pair = *reinterpret_cast<const float2*>(scales + token);
      pair.x *= factor, pair.y *= factor;
#pragma unroll
      for (int i = 0; i < 4 * kSlabs; ++i) acc[i / 4][token / 2 + i % 4] *= i % 2 ? pair.y : pair.x;
#pragma unroll
      for (auto& slab : acc) pin<4>(slab + token / 2);
    }
  }
};

}  // namespace qgemm
