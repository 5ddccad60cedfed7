// Plain row-major FP8 weights, [E, N, K], as the per-channel and block-scaled formats hold them.
#pragma once

#include "gemm/instantiate.cuh"

namespace qgemm {

// One of a consumer's slabs.
__device__ inline SharedMatrix slab_of(const Operands& in, int slab) {
  return in.weight_rows + (in.first_slab + slab) * kSlab * kBlock;
}

// Nothing in this layout is tiled, so a tile may also be a single slab.
template <int kTileChannels_>
struct RowMajorFp8 : FormatDefaults {
  static constexpr int kTileChannels = kTileChannels_, kTileBytes = kTileChannels * kBlock;

  static void describe(Params& p) {
    const qgemm_matmul_args& args = p.args;
    p.weights = tensor_map(
        {args.w, CU_TENSOR_MAP_DATA_TYPE_UINT8, args.experts, args.n, args.k, args.w_pitch},
        kTileChannels, kBlock);
  }

  template <class Copy>
  __device__ static void fetch(const Params& p, const WeightTile& at, int offset, Copy& copy) {
    copy.box(offset, kTileBytes, p.weights, at.expert, at.tile * kTileChannels, at.block * kBlock);
  }

  template <int kRows, class Product>
  __device__ __forceinline__ static void start_product(const Operands& in, int slab,
                                                       Product& product) {
    start_dense_product<kRows>([&](int step) { return slab_of(in, slab).at(step * kDenseStep); },
                               in.token_rows, product);
  }
};

}  // namespace qgemm
