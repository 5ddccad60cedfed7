// Plain row-major FP8 weights, [E, N, K], as the per-channel and block-scaled formats hold them.
#pragma once

#include "gemm/instantiate.cuh"

namespace qgemm {

struct RowMajorFp8 : FormatDefaults {
  static constexpr int kTileBytes = kBlock * kBlock;

  static void describe(Params& p) {
    const qgemm_matmul_args& args = p.args;
    p.weights = tensor_map(
        {args.w, CU_TENSOR_MAP_DATA_TYPE_UINT8, args.experts, args.n, args.k, args.w_pitch}, kBlock,
        kBlock);
  }

  template <class Copy>
  __device__ static void fetch(const Params& p, const WeightTile& at, int offset, Copy& copy) {
    copy.box(offset, kTileBytes, p.weights, at.expert, at.tile * kBlock, at.block * kBlock);
  }

  // The descriptors of one of a consumer's slabs, by K step.
  __device__ static auto slab_steps(const Operands& in, int slab) {
    const SharedMatrix weights(in.weights + in.first_slab * kSlab * kBlock);
    return [=](int step) { return weights.at(slab * kSlab * kBlock + step * kDenseStep); };
  }
};

}  // namespace qgemm
