// Plain row-major FP8 weights, [E, N, K], as the per-channel and block-scaled formats hold them.
#pragma once

#include "gemm/kernel/instantiate.cuh"

namespace qgemm {

// One of a consumer's slabs.
__device__ inline SharedMatrix slab_of(const Operands& in, int slab) {
  return in.weight_rows + in.offset(slab) + in.half(slab) * kSlab * kLineBytes;
}

// In place of a slab's packed weights, which wgmma reads from shared memory itself.
struct InPlace {};

// Nothing in this layout is blocked, so a weight block may also be a single slab.
template <int kBlockChannels_>
struct RowMajorFp8 : FormatDefaults {
  static constexpr int kBlockChannels = kBlockChannels_, kBlockBytes = kBlockChannels * kLineBytes;
  static constexpr int kWeightBytes = kBlockN * kBlockK;

  static void describe(Params& p) {
    const qgemm_matmul_args& args = p.args;
    p.weights = tensor_map({args.w, CU_TENSOR_MAP_DATA_TYPE_UINT8, args.experts, args.n, args.k,
                            args.w_pitch, p.plan.narrow_fetch},
                           kBlockChannels, kBlockK);
  }

  template <class Copy>
  __device__ static void fetch(const Params& p, const WeightBlock& at, int offset, Copy& copy) {
    copy.box(offset, kBlockBytes, p.weights, at.expert, at.n * kBlockChannels, at.k * kBlockK);
  }

  __device__ static InPlace read_slab(const Operands&, int) { return {}; }

  template <int kRows, class Product>
  __device__ __forceinline__ static void start_product(const Operands& in, int slab, InPlace,
                                                       Product& product) {
    start_dense_product<Mma, kRows>(
        [&](int step) { return slab_of(in, slab).at(step * Mma::kStepBytes); }, in.token_rows,
        product);
  }
};

// For the kernels with two CTAs on an SM, where one's epilogue hides behind the other's loads. That
// pays with experts' many short tiles.
template <class Format>
struct GroupedOnly : Format {
  static bool serves(const Problem& problem) {
    return problem.grouping != QGEMM_DENSE && Format::serves(problem);
  }
};

}  // namespace qgemm
