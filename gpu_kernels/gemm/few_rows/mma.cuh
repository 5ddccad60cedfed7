// One warp's product of 16 channels, 8 tokens and 16 of K. Hopper has this only for 16 bits, so FP8
// is widened to fp16, which is exact.
// https://docs.nvidia.com/cuda/parallel-thread-execution/#warp-level-matrix-fragment-mma-16816-float
#pragma once

#include <cute/arch/mma_sm80.hpp>

#include "gemm/kernel/wgmma.cuh"

namespace qgemm {

constexpr int kLineSteps = 4;  // mmas over 64 of K

// Element 2 h + c is channel lane / 4 + 8 h, token fragment_column() + c.
using Sums = float[4];

template <class Mma>
__device__ __forceinline__ void mma(const uint32_t (&weights)[4], uint2 tokens, Sums& sums) {
  using Atom =
      std::conditional_t<std::is_same_v<Mma, Bf16Mma>, cute::SM80_16x8x16_F32BF16BF16F32_TN,
                         cute::SM80_16x8x16_F32F16F16F32_TN>;
  Atom::fma(sums[0], sums[1], sums[2], sums[3], weights[0], weights[1], weights[2], weights[3],
            tokens.x, tokens.y, sums[0], sums[1], sums[2], sums[3]);
}

// Four codes are a lane's share of one step. That reorders K, but in both operands alike.
__device__ __forceinline__ uint2 widen(uint32_t codes) {
  uint2 pairs;
  asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2;\n"
      "cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high; }"
      : "=r"(pairs.x), "=r"(pairs.y)
      : "r"(codes));
  return pairs;
}

// Of the lane's two channels.
__device__ __forceinline__ void widen(uint32_t first, uint32_t second, uint32_t (&step)[4]) {
  const uint2 of[] = {widen(first), widen(second)};
  step[0] = of[0].x, step[1] = of[1].x, step[2] = of[0].y, step[3] = of[1].y;
}

// Half of a K block's FP8 fragments fills as many registers in fp16.
__device__ __forceinline__ void widen(const Fragments& codes, int line, Fragments& out) {
#pragma unroll
  for (int step = 0; step < kLineSteps; ++step) {
    const uint32_t* both = codes[2 * line + step / 2] + step % 2 * 2;
    widen(both[0], both[1], out[step]);
  }
}

}  // namespace qgemm
