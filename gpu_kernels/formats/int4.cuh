// The K-block step of int4 weights: decode to FP8 in registers, multiply, and add in FP32 with the
// group's scale. A layout supplies decode(...) and group_scale(...).
#pragma once

#include "gemm/instantiate.cuh"

namespace qgemm {

// A slab's K block as wgmma takes it. In step s, register 2 w + h of lane l holds channel
// fragment_row() + 8 h at the four k from 32 s + 16 w + 4 (l % 4).
using Fragments = uint32_t[kBlockK / kDenseStep][4];

template <class Layout>
struct Int4 : FormatDefaults {
  static constexpr int kValueBytes = kBlockN * kBlockK / 2;
  static constexpr int kWeightBytes = kValueBytes + kBlockN * 2;  // with bf16 scales

  using Loop = AccumulateInRegisters;

  template <int kRows, class Product>
  __device__ __forceinline__ static void start_product(const Operands& in, int slab,
                                                       Product& product) {
    Fragments fragments;
    Layout::decode(in.weights + in.offset(slab), in.half(slab), fragments);
#pragma unroll
    for (auto& fragment : fragments) pin<4>(fragment);
    start_dense_product<kRows>([&](int step) -> auto& { return fragments[step]; }, in.token_rows,
                               product);
  }

  template <int kSlabs, int>
  struct Scales {
    float of_channel[2 * kSlabs];

    __device__ __forceinline__ Scales(const Params& p, const Operands& in) {
#pragma unroll
      for (int i = 0; i < 2 * kSlabs; ++i) {
        const int channel = in.half(i / 2) * kSlab + in.fragment_row + i % 2 * 8;
        of_channel[i] = Layout::group_scale(p, in.weights + in.offset(i / 2), in.k_block, channel);
      }
    }

    __device__ auto factors() const {
      return [*this](int slab, int i) { return of_channel[2 * slab + i / 2 % 2]; };
    }
  };
};

}  // namespace qgemm
