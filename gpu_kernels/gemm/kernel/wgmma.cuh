// CuTe's wgmma atoms over register arrays: a slab of weights (operand A) times kRows tokens.
// https://docs.nvidia.com/cuda/parallel-thread-execution/#asynchronous-warpgroup-level-matrix-instructions-wgmma-mma
#pragma once

#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED  // every multiple of 16 is a width here

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cute/arch/mma_sm90.hpp>
#include <cute/arch/mma_sm90_desc.hpp>
#include <cute/arch/mma_sm90_gmma.hpp>
#include <cute/layout.hpp>
#include <utility>

#include "gemm/kernel/params.h"

namespace qgemm {

// Lines in shared memory, swizzled as TMA leaves them.
// https://docs.nvidia.com/cuda/parallel-thread-execution/#asynchronous-warpgroup-level-matrix-shared-memory-layout-matrix-descriptor
class SharedMatrix {
 public:
  __device__ explicit SharedMatrix(const uint8_t* start)
      : address_(cute::cast_smem_ptr_to_uint(start) / 16 % (1 << 14)) {}

  __device__ SharedMatrix operator+(unsigned bytes) const {
    SharedMatrix part = *this;
    part.address_ += bytes / 16;
    return part;
  }

  // Makes the compiler work the address out here, and not where it is used.
  __device__ void pin() { cute::warpgroup_fence_operand(address_); }

  // The descriptor of the part that starts `bytes` further on.
  __device__ uint64_t at(int bytes) const {
    constexpr uint64_t kSwizzle128 = 1ull << 62, kEightRows = uint64_t{8 * 128 / 16} << 32;
    return kSwizzle128 | kEightRows | (address_ + bytes / 16);
  }

 private:
  uint32_t address_;
};

namespace gmma = cute::SM90::GMMA;

// The wgmmas of one type of operand, with FP32 accumulators.
template <class Element>
class MmaOf {
 public:
  static constexpr int kStepBytes = 32;                       // of a row of operand A
  static constexpr int kStep = kStepBytes / sizeof(Element);  // K of one dense wgmma
  static constexpr int kSteps = kBlockK / kStep;
  static constexpr int kLines = kBlockK * sizeof(Element) / kLineBytes;  // of a token's K block

  template <int kRows>
  __device__ __forceinline__ static void dense(uint64_t weights, uint64_t tokens, float* acc,
                                               bool add) {
    using Atom = decltype(gmma::ss_op_selector<Element, Element, float, Shape<kRows>>());
    spread<kRows>(acc, [&](auto&... sum) { Atom::fma(weights, tokens, sum..., keep(add)); });
  }

  template <int kRows>
  __device__ __forceinline__ static void dense(const uint32_t (&weights)[4], uint64_t tokens,
                                               float* acc, bool add) {
    using Atom = decltype(gmma::rs_op_selector<Element, Element, float, Shape<kRows>>());
    spread<kRows>(acc, [&](auto&... sum) {
      Atom::fma(weights[0], weights[1], weights[2], weights[3], tokens, sum..., keep(add));
    });
  }

  // It takes two steps of K.
  template <int kRows>
  __device__ __forceinline__ static void sparse(uint64_t weights, uint32_t positions,
                                                uint64_t tokens, float* acc, bool add) {
    using Atom = decltype(gmma::ss_op_selector_sparse<Element, Element, float, Shape<kRows, 2>>());
    spread<kRows>(acc,
                  [&](auto&... sum) { Atom::fma(weights, tokens, sum..., positions, keep(add)); });
  }

 private:
  template <int kRows, int kDepth = 1>
  using Shape = cute::Shape<cute::Int<kSlab>, cute::Int<kRows>, cute::Int<kDepth * kStep>>;

  template <int kRows, class Function>
  __device__ __forceinline__ static void spread(float* acc, Function function) {
    spread(acc, std::make_integer_sequence<int, kRows / 2>{}, function);
  }

  template <class Function, int... kIndex>
  __device__ __forceinline__ static void spread(float* acc, std::integer_sequence<int, kIndex...>,
                                                Function function) {
    function(acc[kIndex]...);
  }

  __device__ static constexpr auto keep(bool add) {
    return add ? gmma::ScaleOut::One : gmma::ScaleOut::Zero;
  }
};

// It keeps only about 13 bits below its largest term, the sum included: see long_sums.cuh.
struct Fp8Mma : MmaOf<cutlass::float_e4m3_t> {};

struct Bf16Mma : MmaOf<cutlass::bfloat16_t> {
  using Value = nv_bfloat16;
  using Pair = nv_bfloat162;
  static constexpr qgemm_dtype kDtype = QGEMM_BF16;
};

struct Fp16Mma : MmaOf<cutlass::half_t> {
  using Value = half;
  using Pair = half2;
  static constexpr qgemm_dtype kDtype = QGEMM_FP16;
};

// Calls `body` with the least multiple of 16 from kLow to kHigh that holds `width`, as a constant.
template <int kLow, int kHigh, class Body>
__device__ __forceinline__ void with_width(int width, Body body) {
  constexpr int kMiddle = (kLow + kHigh) / 2 / 16 * 16;
  if constexpr (kLow == kHigh) {
    body(cute::Int<kLow>{});
  } else if (width <= kMiddle) {
    with_width<kLow, kMiddle>(width, body);
  } else {
    with_width<kMiddle + 16, kHigh>(width, body);
  }
}

// Stops the compiler from moving work on these registers across the asynchronous instructions.
template <int kCount, class Register>
__device__ __forceinline__ void pin(Register* registers) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) cute::warpgroup_fence_operand(registers[i]);
}

// Starts the wgmmas that `issue` names, on `acc`.
template <int kRows, int kSlabs, int kSize, class Issue>
__device__ __forceinline__ void start_wgmmas(float (&acc)[kSlabs][kSize], Issue issue) {
#pragma unroll
  for (auto& slab : acc) pin<kRows / 2>(slab);
  cute::warpgroup_arrive();
  issue();
  cute::warpgroup_commit_batch();
}

template <int kRows, int kSlabs, int kSize>
__device__ __forceinline__ void await_wgmmas(float (&acc)[kSlabs][kSize]) {
  cute::warpgroup_wait<0>();
#pragma unroll
  for (auto& slab : acc) pin<kRows / 2>(slab);
}

// The last kInFlight batches, which are on other registers, may go on.
template <int kRows, int kInFlight = 0, int kSize>
__device__ __forceinline__ void await_wgmmas(float (&sum)[kSize]) {
  cute::warpgroup_wait<kInFlight>();
  pin<kRows / 2>(sum);
}

// Starts one slab's product over one line of K. `a(step)` is a descriptor or a register fragment.
template <class Mma, int kRows, class A, int kSize>
__device__ __forceinline__ void start_dense_product(A a, SharedMatrix b, float (&sum)[kSize],
                                                    bool adding = false) {
  pin<kRows / 2>(sum);
  cute::warpgroup_arrive();
#pragma unroll
  for (int step = 0; step < kLineBytes / Mma::kStepBytes; ++step) {
    Mma::template dense<kRows>(a(step), b.at(step * Mma::kStepBytes), sum, adding || step > 0);
  }
  cute::warpgroup_commit_batch();
}

// A slab's line of K in registers. In each step, register 2 j + h of lane l holds channel
// fragment_row() + 8 h, at the four bytes of K from 16 j + 4 (l % 4).
// https://docs.nvidia.com/cuda/parallel-thread-execution/#asynchronous-warpgroup-level-matrix-fragment
using Fragments = uint32_t[kLineBytes / Fp8Mma::kStepBytes][4];

template <class Mma, int kRows, int kSize>
__device__ __forceinline__ void start_decoded_product(Fragments& fragments, SharedMatrix tokens,
                                                      float (&sum)[kSize], bool adding) {
#pragma unroll
  for (auto& fragment : fragments) pin<4>(fragment);
  start_dense_product<Mma, kRows>([&](int step) -> auto& { return fragments[step]; }, tokens, sum,
                                  adding);
}

}  // namespace qgemm
