// One warp's product of 16 channels, 8 tokens and 16 of K. Hopper has this only for 16 bits, so FP8
// is widened, which is exact: to the tokens' dtype, or to fp16 if they are FP8 too.
// https://docs.nvidia.com/cuda/parallel-thread-execution/#warp-level-matrix-fragment-mma-16816-float
#pragma once

#include <cute/arch/mma_sm80.hpp>

#include "gemm/kernel/wgmma.cuh"

namespace qgemm {

constexpr int kLineSteps = 4;  // mmas over 64 of K

// Element 2 h + c is channel lane / 4 + 8 h, token fragment_column() + c.
using Sums = float[4];

// Operand B for 8 tokens and 64 of K.
using TokenLine = uint2[kLineSteps];

template <class Mma>
constexpr bool kInBf16 = std::is_same_v<Mma, Bf16Mma>;

template <class Mma>
__device__ __forceinline__ void mma(const uint32_t (&weights)[4], uint2 tokens, Sums& sums) {
  using Atom = std::conditional_t<kInBf16<Mma>, cute::SM80_16x8x16_F32BF16BF16F32_TN,
                                  cute::SM80_16x8x16_F32F16F16F32_TN>;
  Atom::fma(sums[0], sums[1], sums[2], sums[3], weights[0], weights[1], weights[2], weights[3],
            tokens.x, tokens.y, sums[0], sums[1], sums[2], sums[3]);
}

// The upper half of a float holds all the bits that a code has.
template <class Mma>
__device__ __forceinline__ uint32_t widen_pair(uint16_t codes) {
  uint32_t pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(codes));
  if constexpr (!kInBf16<Mma>) return pair;
  const float2 values = __half22float2(reinterpret_cast<half2&>(pair));
  return __byte_perm(__float_as_uint(values.x), __float_as_uint(values.y), 0x7632);
}

// Four codes are a lane's share of one step. That reorders K, but in both operands alike.
template <class Mma>
__device__ __forceinline__ uint2 widen(uint32_t codes) {
  uint16_t low, high;
  asm("mov.b32 {%0, %1}, %2;" : "=h"(low), "=h"(high) : "r"(codes));
  return {widen_pair<Mma>(low), widen_pair<Mma>(high)};
}

// Of the lane's two channels.
template <class Mma>
__device__ __forceinline__ void widen(uint32_t first, uint32_t second, uint32_t (&step)[4]) {
  const uint2 of[] = {widen<Mma>(first), widen<Mma>(second)};
  step[0] = of[0].x, step[1] = of[1].x, step[2] = of[0].y, step[3] = of[1].y;
}

// Half of a K block's FP8 fragments fills as many registers in 16 bits.
template <class Mma>
__device__ __forceinline__ void widen(const Fragments& codes, int line, Fragments& out) {
#pragma unroll
  for (int step = 0; step < kLineSteps; ++step) {
    const uint32_t* both = codes[2 * line + step / 2] + step % 2 * 2;
    widen<Mma>(both[0], both[1], out[step]);
  }
}

}  // namespace qgemm
