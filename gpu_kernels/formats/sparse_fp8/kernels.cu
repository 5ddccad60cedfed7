// 2:4-sparse FP8, in FastDeploy's layout.
//
// A block is 64 lines of 128 bytes: line r holds the kept values of channels r and r + 64, so each
// half of a line is one slab. Its 512 words of positions are [K step, slab, thread].
#include "formats/sparse_fp8/strips.cuh"
#include "gemm/kernel/long_sums.cuh"

namespace qgemm {
namespace {

struct SparseFp8 : FormatDefaults {
  static constexpr int kValueBytes = kBlockN * kBlockK / 2, kPositionBytes = kBlockN * kBlockK / 8;
  static constexpr int kBlockBytes = kValueBytes + kPositionBytes, kWeightBytes = kBlockBytes;

  static void describe(Params& p) {
    p.weights =
        tensor_map({p.args.w, CU_TENSOR_MAP_DATA_TYPE_UINT8, int64_t{p.args.experts} * p.n_blocks,
                    p.k_blocks * kSlab, 128, 128, p.plan.narrow_fetch},
                   kSlab, 128);
  }

  template <class Copy>
  __device__ static void fetch(const Params& p, const WeightBlock& at, int offset, Copy& copy) {
    copy.box(offset, kValueBytes, p.weights, at.expert * p.n_blocks + at.n, at.k * kSlab, 0);
    copy.piece(offset + kValueBytes, kPositionBytes, p.args.w_meta, at.index(p));
  }

  static constexpr int kSparseStep = 2 * Mma::kStep, kSteps = kBlockK / kSparseStep;

  // A span is 16 wgmmas.
  static constexpr int kSpan = 16 / kSteps;
  using Loop = CarryOutOfTensorCore<kSpan>;
  static bool serves(const Problem& problem) { return problem.k <= Loop::kLongestSum; }

  // The bytes from a consumer's first slab to another, in an array whose halves are so far apart.
  __device__ static int next_slab(const Operands& in, int slab, int half_bytes) {
    return in.offset(slab) + (in.half(slab) - in.first_slab) * half_bytes;
  }

  struct Positions {
    uint32_t of_step[kSteps];
  };

  __device__ __forceinline__ static Positions read_slab(const Operands& in, int slab) {
    const uint32_t* words = reinterpret_cast<const uint32_t*>(in.weights + kValueBytes) +
                            in.first_slab * 128 + warpgroup_thread() + next_slab(in, slab, 512) / 4;
    return {words[0], words[256]};
  }

  template <int kRows>
  __device__ __forceinline__ static void multiply(const Operands& in, int slab, int step,
                                                  const Positions& positions, float* sum,
                                                  bool add) {
    const SharedMatrix weights = in.weight_rows + in.first_slab * 64;
    Mma::sparse<kRows>(weights.at(next_slab(in, slab, 64) + step * Mma::kStepBytes),
                       positions.of_step[step], in.token_rows.at(step * kSparseStep), sum, add);
  }

  template <int kRows, int kSlabs, int kSize>
  __device__ __forceinline__ static void start_block(const Operands& in,
                                                     float (&acc)[kSlabs][kSize]) {
    Positions positions[kSlabs];
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) positions[slab] = read_slab(in, slab);
#pragma unroll
    for (Positions& each : positions) pin<kSteps>(each.of_step);
    start_wgmmas<kRows>(acc, [&] {
#pragma unroll
      for (int i = 0; i < kSteps * kSlabs; ++i) {
        const int slab = i % kSlabs;
        multiply<kRows>(in, slab, i / kSlabs, positions[slab], acc[slab], true);
      }
    });
  }

  // Each 16 channels are stored as 0, 8, 1, 9, ... 7, 15.
  static constexpr bool kChannelScales = true;
  __device__ static const float* channel_scale(const CommonParams& p, int expert, int channel) {
    const float* scales =
        static_cast<const float*>(p.args.w_scale.data) + int64_t{expert} * p.n_blocks * kBlockN;
    return scales + ((channel & ~15) + (channel & 7) * 2 + (channel >> 3 & 1));
  }
};

using FastSparseFp8 = Fast<SparseFp8, AccumulateInTensorCore, SparseFp8::kSpan * kBlockK>;

// For a K that is too long to carry.
struct PromotedSparseFp8 : SparseFp8 {
  using Loop = AccumulateInRegisters;
  static bool serves(const Problem& problem) { return !SparseFp8::serves(problem); }

  template <int kRows, int kSize>
  __device__ __forceinline__ static void start_product(const Operands& in, int slab,
                                                       Positions positions,
                                                       float (&product)[kSize]) {
    pin<kSteps>(positions.of_step), pin<kSize>(product);
    cute::warpgroup_arrive();
#pragma unroll
    for (int step = 0; step < kSteps; ++step)
      multiply<kRows>(in, slab, step, positions, product, step > 0);
    cute::warpgroup_commit_batch();
    // These wgmmas go on reading their positions, which the loop is about to replace.
    await_wgmmas<kRows>(product);
  }
};

template <class Mma>
using SparseFp8Strips = SparseStrips<SparseFp8, Mma>;

}  // namespace

template <>
const Variants& compiled_variants<QGEMM_SPARSE_FP8>() {
  static const Variants variants =
      Variants{
          instantiate<SparseFp8, 128, 96, 2>("sparse_fp8 128x96"),
          instantiate<SparseFp8, 128, 256, 1>("sparse_fp8 128x256"),
          instantiate<SparseFp8, 256, 128, 1>("sparse_fp8 256x128"),
          instantiate<Gated<SparseFp8>, 256, 128, 1>("sparse_fp8 gated 256x128",
                                                     "sparse_fp8 256x128"),
          instantiate<BySlot<SparseFp8>, 128, 16, 2>("sparse_fp8 by slot", "sparse_fp8 128x96"),
          instantiate<FastSparseFp8, 256, 192, 1>("sparse_fp8 fast 256x192"),
          instantiate<Gated<FastSparseFp8>, 256, 192, 1>("sparse_fp8 fast gated 256x192",
                                                         "sparse_fp8 fast 256x192"),
          instantiate<PromotedSparseFp8, 128, 128, 1>("sparse_fp8 promoted 128x128",
                                                      "sparse_fp8 128x256"),
      } +
      unquantized_variants<SparseFp8Strips>("sparse_fp8");
  return variants;
}

}  // namespace qgemm
