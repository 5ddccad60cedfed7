// The K-block step of int4 weights: decode to FP8 in registers, multiply, and add in FP32 with the
// group's scale. A layout supplies decode(...) and group_scale(...).
#pragma once

#include "gemm/instantiate.cuh"

namespace qgemm {

// A slab's K block as wgmma takes it. In step s, register 2 w + h of lane l holds channel
// fragment_row() + 8 h at the four k from 32 s + 16 w + 4 (l % 4).
using Fragments = uint32_t[kBlock / kDenseStep][4];

template <class Layout>
struct Int4 : FormatDefaults {
  static constexpr int kValueBytes = kBlock * kBlock / 2;

  template <int kRows, int kSlabs, int kSize>
  __device__ __forceinline__ static void step(const Params& p, const Operands& in,
                                              float (&sums)[kSlabs][kSize]) {
#pragma unroll
    for (int i = 0; i < kSlabs; ++i) {
      const int slab = in.first_slab + i, channel = slab * kSlab + in.fragment_row;

      Fragments fragments;
      Layout::decode(in.weights, slab, fragments);
#pragma unroll
      for (auto& fragment : fragments) pin<4>(fragment);
      BlockProduct<kRows> product([&](int step) -> auto& { return fragments[step]; },
                                  SharedMatrix(in.tokens));
      const float scales[] = {Layout::group_scale(p, in, channel),
                              Layout::group_scale(p, in, channel + 8)};
      product.add_to(sums[i], [&](int element) { return scales[element / 2 % 2]; });
    }
  }
};

}  // namespace qgemm
