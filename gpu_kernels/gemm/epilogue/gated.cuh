// The activation in the epilogue of an MoE block's first GEMM, so that gate and up never leave the
// registers.
//
// The weight keeps its stored order, all of gate and then all of up. A tile takes 128 channels of
// each, and a consumer the same 64 of both, so a thread holds every gate beside its up.
#pragma once

#include "gemm/epilogue/tokens_as_a.cuh"
#include "gemm/epilogue/weights_as_a.cuh"
#include "quantize/e4m3.cuh"

namespace qgemm {

template <class Orientation>
struct GatedChannels : Orientation {
  static_assert(Orientation::kConsumerChannels == 2 * kSlab, "a consumer takes a slab of each");
  static constexpr int kChannelsPerColumn = 2;

  // A stage's weight blocks are gate's and up's in turn.
  template <int kBlockChannels>
  __device__ static int weight_block(const Params& p, int first, int i) {
    return first / 2 + i / 2 + i % 2 * (unsigned(p.out_columns) / kBlockChannels);
  }

  __device__ static int weight_channel(const Params& p, int column, int i) {
    return column + i % kSlab + i / kSlab * p.out_columns;
  }
};

// Stores bfloat16, which a weight-only format multiplies as it is. For any other a later kernel
// quantizes it, as a scale for a whole row needs all of its tiles.
template <int kChannels, int kMaxRows, bool kTurns>
struct GatedWeightsAsA : GatedChannels<WeightsAsA<kChannels, kMaxRows, kTurns>> {
  using Base = WeightsAsA<kChannels, kMaxRows, kTurns>;
  static constexpr bool kSplitsK = false;
  static constexpr bool kSlabsAcrossBlocks = true;

  __device__ static int first_channel(int consumer) { return kTurns ? 0 : consumer * kSlab; }

  template <class Tile>
  __device__ __forceinline__ static void epilogue(const Params& p, typename Base::Accumulators& acc,
                                                  Store<Tile>& to) {
    const Activation& activation = p.args.activation;
    if (activation.plain) {
      Base::template store<false, 2>(
          acc, to, [&](const float* x) { return activation.apply<true>(x[0], x[1]); });
    } else {
      Base::template store<false, 2>(acc, to,
                                     [&](const float* x) { return activation.apply(x[0], x[1]); });
    }
  }
};

// Stores FP8, with a scale for each token's 128 columns. Its weight blocks are single slabs, so the
// main loop sees gate and up as one operand of 128 channels.
template <int kChannels, int kMaxRows>
struct GatedTokensAsA : GatedChannels<TokensAsA<kChannels, kMaxRows, false>> {
  using Base = TokensAsA<kChannels, kMaxRows, false>;
  using Accumulators = typename Base::Accumulators;
  static constexpr bool kStoresFp8 = true;
  static constexpr int kSlabs = Base::kSlabs;
  static constexpr int kOwn = kSlab / 2;  // a slab's accumulators of gate; those of up follow

  // The consumers' maxima over their 64 columns. Two tiles' worth spare a second barrier.
  Magnitude amax[2][kConsumers][kMaxRows];

  template <class Tile>
  __device__ __forceinline__ static void epilogue(const Params& p, Accumulators& acc,
                                                  Store<Tile>& to) {
    Base::finish(p, acc, to.output().channels + fragment_column());
    auto& amax = to.shared.amax[to.parity];
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      if (chunks_of_buffer(to.chunks, slab * kSlab) == 0) break;
      p.args.activation.plain ? activate<true>(p, acc[slab]) : activate<false>(p, acc[slab]);
      post_amax(acc[slab], amax[to.consumer] + slab * kSlab);
    }
    meet_consumers();
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      if (chunks_of_buffer(to.chunks, slab * kSlab) == 0) break;
      to.buffers.await_empty();
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int token = fragment_row() + 8 * half, at = slab * kSlab + token;
        encode(acc[slab] + 2 * half, max(amax[0][at], amax[1][at]), to.buffers.buffer(), token);
      }
      to.hand_over();
    }
  }

  // The writer's side. A line of the buffer holds a token's 64 codes, and then its scale.
  __device__ __forceinline__ static void store_codes(const Params& p, const uint8_t* buffer,
                                                     int row, int rows, int column) {
    rows = min(rows, kStoreRows);
    uint8_t* const out = static_cast<uint8_t*>(p.args.out) + int64_t{row} * p.out_columns + column;
#pragma unroll 2
    for (int token = lane() / 4; token < rows; token += 8) {
      const int byte = lane() % 4 * 16;
      *reinterpret_cast<uint4*>(out + (token * p.out_columns + byte)) =
          *reinterpret_cast<const uint4*>(buffer + store_offset(token, byte / 2));
    }
    if (column % kBlockK) return;
    float* const scales = p.args.out_scales + int64_t{column / kBlockK} * p.args.rows + row;
#pragma unroll 1
    for (int token = lane(); token < rows; token += 32) {
      scales[token] = *reinterpret_cast<const float*>(buffer + store_offset(token, kSlab / 2));
    }
  }

 private:
  template <bool kPlain>
  __device__ __forceinline__ static void activate(const Params& p, float* values) {
#pragma unroll
    for (int i = 0; i < kOwn; ++i)
      values[i] = p.args.activation.apply<kPlain>(values[i], values[kOwn + i]);
  }

  __device__ __forceinline__ static void post_amax(const float* values, Magnitude* of_tokens) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float largest = 0;
#pragma unroll
      for (int i = 0; i < kOwn / 2; ++i) {
        asm("max.NaN.f32 %0, %0, %1;"
            : "+f"(largest)
            : "f"(fabsf(values[i / 2 * 4 + 2 * half + i % 2])));
      }
      Magnitude amax = magnitude(largest);
      amax = max(amax, __shfl_xor_sync(~0u, amax, 1));
      amax = max(amax, __shfl_xor_sync(~0u, amax, 2));
      if (lane() % 4 == 0) of_tokens[fragment_row() + 8 * half] = amax;
    }
  }

  // These codes need not match the quantizer's bit for bit, so a product stands in for its
  // division.
  __device__ __forceinline__ static void encode(const float* values, Magnitude amax,
                                                uint8_t* buffer, int token) {
    const float scale = __uint_as_float(max(amax, magnitude(QGEMM_MIN_AMAX))) * (1 / 448.f);
    const float factor = __fdividef(1, scale);
#pragma unroll
    for (int j = 0; j < kSlab / 8; ++j) {
      const __nv_fp8x2_e4m3 pair(float2{values[4 * j] * factor, values[4 * j + 1] * factor});
      *reinterpret_cast<uint16_t*>(buffer + store_offset(token, 4 * j + lane() % 4)) = pair.__x;
    }
    if (lane() % 4 == 0) *reinterpret_cast<float*>(buffer + store_offset(token, kSlab / 2)) = scale;
  }
};

// The gated form of a format whose weights are operand A.
template <class Format>
struct Gated : Format {
  static constexpr Fusion kFusion = Fusion::kGated;

  template <int kChannels, int kMaxRows, bool kTurns = false>
  using Orientation = GatedWeightsAsA<kChannels, kMaxRows, kTurns>;
};

}  // namespace qgemm
