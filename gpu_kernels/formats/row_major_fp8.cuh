// Plain row-major FP8 weights, [E, N, K], as the per-channel and block-scaled formats hold them.
#pragma once

#include "gemm/few_rows/instantiate.cuh"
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

  static void describe(Params& p, int box_channels = kBlockChannels) {
    const qgemm_matmul_args& args = p.args;
    p.weights = tensor_map({args.w, CU_TENSOR_MAP_DATA_TYPE_UINT8, args.experts, args.n, args.k,
                            args.w_pitch, p.plan.narrow_fetch},
                           box_channels, kBlockK);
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

// A lane reads 16 bytes of a row at once, and the tokens' bytes in the same order.
template <class Format, class Mma>
struct RowMajorStrips : FewRows<Format, Mma> {
  static constexpr Order kOrder = Order::kRows;

  struct Weights {
    uint4 codes[2][2];  // by line of 64 and channel
  };

  __device__ __forceinline__ static Weights load(const CommonParams& p, const Strip& at) {
    const int piece = lane() % 4 * 16;
    Weights weights;
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const unsigned channel = min(at.channel + lane() / 4 + 8 * h, p.args.n - 1u);
      const auto* row = static_cast<const uint8_t*>(p.args.w) + channel * p.args.w_pitch;
#pragma unroll
      for (int line = 0; line < 2; ++line) {
        weights.codes[line][h] =
            read_once<uint4>(nth(row + piece, at.k_block, kBlockK) + 64 * line);
      }
    }
    return weights;
  }

  __device__ __forceinline__ static void decode(const Weights& weights, int line,
                                                const typename Format::Table&, Fragments& out) {
    const uint4 codes[] = {weights.codes[line][0], weights.codes[line][1]};
#pragma unroll
    for (int step = 0; step < 4; ++step)
      widen<Mma>((&codes[0].x)[step], (&codes[1].x)[step], out[step]);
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

// block_fp8's largest tiles, which serve fp8 too.
Variants largest_block_fp8_tiles();

}  // namespace qgemm
