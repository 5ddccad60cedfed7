// FP8 with a scale for each channel or tensor.
#include "formats/row_major_fp8.cuh"
#include "gemm/kernel/long_sums.cuh"

namespace qgemm {
namespace {

template <int kBlockChannels = kBlockN>
struct Fp8 : RowMajorFp8<kBlockChannels> {
  using Loop = AccumulateInRegisters;

  template <int kRows, int kSlabs, int kSize>
  __device__ __forceinline__ static void start_block(const Operands& in,
                                                     float (&acc)[kSlabs][kSize]) {
    start_wgmmas<kRows>(acc, [&] {
#pragma unroll
      for (int i = 0; i < Fp8Mma::kSteps * kSlabs; ++i) {
        const int slab = i % kSlabs, k = i / kSlabs * Fp8Mma::kStep;
        Fp8Mma::dense<kRows>(slab_of(in, slab).at(k), in.token_rows.at(k), acc[slab], true);
      }
    });
  }

  static constexpr bool kChannelScales = true;
  __device__ static const float* channel_scale(const CommonParams& p, int expert, int channel) {
    return p.w_scale(expert, channel);
  }
};

template <int kBlockChannels = kBlockN>
using FastFp8 = Fast<Fp8<kBlockChannels>, AccumulateInTensorCore>;

template <class Mma>
using Fp8Strips = RowMajorStrips<Fp8<>, Mma>;

// For a block whose first GEMM stores FP8, with a scale for each 1 x 128.
Variants borrowed_from_block_fp8() {
  Variants variants = largest_block_fp8_tiles();
  for (Variant& variant : variants) {
    variant.name = "fp8 as " + variant.name;
    variant.serves = [](const Problem& problem) {
      return problem.stores_fp8 || problem.block_scales();
    };
  }
  return variants;
}

}  // namespace

template <>
const Variants& compiled_variants<QGEMM_FP8>() {
  static const Variants variants =
      Variants{
          instantiate<InTurns<Fp8<kSlab>>, 64, 128, 1>("fp8 turns 64x128"),
          instantiate<GroupedOnly<Fp8<>>, 128, 64, 2>("fp8 128x64"),
          instantiate<Fp8<>, 128, 192, 1>("fp8 128x192"),
          instantiate<Fp8<>, 256, 128, 1>("fp8 256x128"),
          instantiate<Gated<Fp8<>>, 256, 128, 1>("fp8 gated 256x128", "fp8 256x128"),
          instantiate<BySlot<Fp8<>>, 128, 16, 2>("fp8 by slot", "fp8 128x64"),
          instantiate<InTurns<FastFp8<kSlab>>, 64, 128, 1>("fp8 fast turns 64x128"),
          instantiate<InTurns<FastFp8<>>, 128, 192, 1>("fp8 fast turns 128x192"),
          instantiate<FastFp8<>, 128, 256, 1>("fp8 fast 128x256"),
          instantiate<InTurns<Gated<FastFp8<kSlab>>>, 128, 192, 1>("fp8 fast gated turns 128x192",
                                                                   "fp8 fast turns 128x192"),
      } +
      borrowed_from_block_fp8() + fp8_few_rows_variants<Fp8Strips>("fp8");
  return variants;
}

}  // namespace qgemm
