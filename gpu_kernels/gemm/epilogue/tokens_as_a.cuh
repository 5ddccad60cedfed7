// The orientation for many tokens that have a scale in every K block. With tokens as wgmma's
// operand A, a thread holds two of them in a slab instead of 32, and needs that many fewer scales.
// A consumer multiplies one weight block by slabs of 64 tokens: by both if the stage has a block
// for each consumer, and otherwise by one. In that case the channels are the wgmma's N, so a launch
// may narrow its tiles until they fill the SMs.
#pragma once

#include <cute/arch/copy_sm90.hpp>

#include "gemm/epilogue/output.cuh"
#include "gemm/kernel/ring.cuh"
#include "gemm/kernel/wgmma.cuh"

namespace qgemm {

template <int kChannels, int kMaxRows, bool kTurns>
struct TokensAsA : PlainChannels {
  static_assert(kMaxRows == (kTurns ? 1 : kConsumers) * kSlab, "each consumer needs a slab");
  static_assert(kSlab == kStoreRows, "a slab of tokens must fill a store buffer");
  static constexpr int kRowStep = kSlab;
  static constexpr bool kTakesTurns = kTurns, kSplitsK = false;
  static constexpr bool kAnyWidth = kChannels < kConsumers * kBlockN;
  static constexpr int kSlabs = kAnyWidth ? 1 : 2, kConsumerChannels = kChannels / kSlabs;
  // All of a kernel's widths fill as many store buffers.
  static constexpr int kLeastChannels =
      std::max((kChannels - 1) / kSlab * kSlab + kChannelStep, 32);
  static constexpr int kConsumerRows = kSlabs * kSlab;

  // Element 4 j + 2 h + c of a slab is token fragment_row() + 8 h, channel 8 j + fragment_column()
  // + c.
  using Accumulators = float[kSlabs][kConsumerChannels / 2];

  __device__ static int first_channel(int consumer) { return kSlabs == 1 ? 0 : consumer * kBlockN; }
  __device__ static int first_token(int consumer) {
    return kSlabs == 1 && !kTurns ? consumer * kSlab : 0;
  }

  template <class Body>
  __device__ __forceinline__ static void with_share(const Params& p, int rows, Body body) {
    if constexpr (kAnyWidth) {
      with_width<kLeastChannels, kChannels>(p.tile_channels,
                                            [&](auto width) { body(cute::_1{}, width); });
    } else if (rows > kSlab) {
      body(cute::Int<kSlabs>{}, cute::Int<kConsumerChannels>{});
    } else {
      body(cute::Int<1>{}, cute::Int<kConsumerChannels>{});
    }
  }

  template <class Tile>
  __device__ __forceinline__ static void epilogue(const Params& p, Accumulators& acc,
                                                  Store<Tile>& to) {
    finish(p, acc, to.output().channels + fragment_column());
    p.args.out_dtype == QGEMM_FP16 ? store<true>(acc, to) : store<false>(acc, to);
  }

 protected:
  template <bool kFp16, class Tile>
  __device__ __forceinline__ static void store(Accumulators& acc, Store<Tile>& to) {
    const unsigned token = warpgroup_thread() / 32 * 16 + lane() % 16;
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      if (chunks_of_buffer(to.chunks, first_token(to.consumer) + slab * kSlab) == 0) break;
#pragma unroll
      for (int first = 0; first < kConsumerChannels; first += kSlab) {
        to.buffers.await_empty();
#pragma unroll
        for (int channel = 0; channel < kSlab; channel += 16) {
          if (first + channel >= kConsumerChannels) break;
          const float* sum = &acc[slab][(first + channel) / 2];
          uint32_t pairs[4];
#pragma unroll
          for (int i = 0; i < 4; ++i) pairs[i] = round_pair<kFp16>(sum[2 * i], sum[2 * i + 1]);
          store_matrices<cute::SM90_U32x4_STSM_N>(
              pairs, to.buffers.buffer() + store_offset(token, channel + lane() / 16 * 8));
        }
        to.hand_over();
      }
    }
  }

  // The main loop has applied every scale but those of single channels.
  __device__ __forceinline__ static void finish(const Params& p, Accumulators& acc,
                                                const Affine* channels) {
    if (!p.args.bias && p.args.format == QGEMM_BLOCK_FP8) return;
#pragma unroll
    for (int i = 0; i < kConsumerChannels / 2; ++i) {
      const Affine affine = channels[i / 4 * 8 + i % 2];
#pragma unroll
      for (auto& slab : acc) slab[i] = affine(slab[i]);
    }
  }
};

}  // namespace qgemm
