// Weights of four bits, which are decoded to FP8 in registers. A layout supplies read_slab(...) and
// decode(...), and group_scale(...) if it has GroupScales.
#pragma once

#include "formats/decoding.cuh"

namespace qgemm {

// CUDA 12's ptxas spills the widest tiles if they hold the next slab too. It drops the unused read.
constexpr bool kKeepsWhatWasReadAhead = __CUDACC_VER_MAJOR__ >= 13;

template <class Layout>
struct FourBit : FormatDefaults {
  static constexpr int kValueBytes = kBlockN * kBlockK / 2;
  static constexpr int kWeightBytes = kValueBytes + kBlockN * 2;  // with bf16 scales

  using Loop = AccumulateInRegisters;

  template <int kRows, class Packed, class Sum>
  __device__ __forceinline__ static void start_product(const Operands& in, int slab,
                                                       const Packed& packed, Sum& sum,
                                                       bool adding = false) {
    Fragments fragments;
    if constexpr (kKeepsWhatWasReadAhead) {
      Layout::decode(packed, fragments);
    } else {
      Layout::decode(Layout::read_slab(in, slab), fragments);
    }
    start_decoded_product<Mma, kRows>(fragments, in.token_rows, sum, adding);
  }
};

// A scale for each channel and K block.
template <class Layout, int kSlabs>
struct GroupScales {
  float of_channel[2 * kSlabs];

  __device__ __forceinline__ GroupScales(const Params& p, const Operands& in) {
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

}  // namespace qgemm
