// How a consumer reads a K block's scales from a stage, in each orientation.
#pragma once

#include "gemm/kernel/feed.cuh"

namespace qgemm {

// Where a thread's tokens lie in its accumulators, for each orientation. `read` takes their scales
// from those of the consumer's tokens, and `token` says which of them an accumulator belongs to.
struct TokensInColumns {
  template <int kTokens>
  __device__ static void read(const float* scales, const Operands&, float (&own)[kTokens]) {
#pragma unroll
    for (int j = 0; j < kTokens / 2; ++j) {
      const float2 pair = *reinterpret_cast<const float2*>(scales + fragment_column() + 8 * j);
      own[2 * j] = pair.x, own[2 * j + 1] = pair.y;
    }
  }

  __device__ static int token(int, int element) { return element / 4 * 2 + element % 2; }
};

struct TokensInRows {
  template <int kTokens>
  __device__ static void read(const float* scales, const Operands& in, float (&own)[kTokens]) {
#pragma unroll
    for (int i = 0; i < kTokens; ++i)
      own[i] = (scales + in.fragment_row)[i / 2 * kSlab + i % 2 * 8];
  }

  __device__ static int token(int slab, int element) { return 2 * slab + element / 2 % 2; }
};

struct OneToken {
  __device__ static void read(const float* scales, const Operands&, float (&own)[1]) {
    own[0] = *scales;
  }
  __device__ static int token(int, int) { return 0; }
};

// One K block's scales, for a thread that holds kTokens tokens.
template <int kTokens, class Tokens>
struct BlockScales {
  float of_weights, of_tokens[kTokens];

  __device__ __forceinline__ BlockScales(const Params&, const Operands& in)
      : of_weights(in.scales[in.weight_block]) {
    Tokens::read(in.token_scales + in.first_token, in, of_tokens);
  }

  __device__ auto factors() const {
    float products[kTokens];
#pragma unroll
    for (int i = 0; i < kTokens; ++i) products[i] = of_tokens[i] * of_weights;
    pin<kTokens>(products);
    return [=](int slab, int element) { return products[Tokens::token(slab, element)]; };
  }
};

// The same for a tile of any width, whose every 16 channels are given their scale.
template <int kWidth>
struct AnyWidthScales {
  float4 of_weights[ceil_div(kWidth, 4 * kChannelStep)];
  float of_tokens[2];

  __device__ __forceinline__ AnyWidthScales(const Params&, const Operands& in) {
#pragma unroll
    for (int i = 0; i < std::size(of_weights); ++i)
      of_weights[i] = reinterpret_cast<const float4*>(in.scales)[i];
    TokensInRows::read(in.token_scales + in.first_token, in, of_tokens);
  }

  __device__ auto factors() const {
    constexpr int kCount = 2 * kWidth / kChannelStep;
    float products[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      products[i] = of_tokens[i % 2] * (&of_weights[i / 8].x)[i / 2 % 4];
    if constexpr (kWidth <= kBlockN) pin<kCount>(products);  // wider tiles lack the registers
    return [=](int, int element) {
      return products[element / 8 * 2 + TokensInRows::token(0, element)];
    };
  }
};

// The same for a gated tile, whose first 64 channels are gate's and the others up's.
template <int kTokens>
struct GatedScales {
  float2 of_weights;
  float of_tokens[kTokens];

  __device__ __forceinline__ GatedScales(const Params&, const Operands& in)
      : of_weights(*reinterpret_cast<const float2*>(in.scales)) {
    TokensInRows::read(in.token_scales + in.first_token, in, of_tokens);
  }

  __device__ auto factors() const {
    float products[2 * kTokens];
#pragma unroll
    for (int i = 0; i < 2 * kTokens; ++i)
      products[i] = of_tokens[i / 2] * (i % 2 ? of_weights.y : of_weights.x);
    pin<2 * kTokens>(products);
    return [=](int slab, int element) {
      return products[2 * TokensInRows::token(slab, element) + element / (kSlab / 2)];
    };
  }
};

}  // namespace qgemm
