// FP8 with a scale for each channel or tensor.
#include "formats/row_major_fp8.cuh"

namespace qgemm {
namespace {

// The sums stay in the tensor core, which keeps about 13 bits below the largest term.
struct Fp8 : RowMajorFp8 {
  static constexpr StepCost kCost = {kTileBytes, 19, 1.63, 69};

  template <int kRows, int kSlabs, int kSize>
  __device__ __forceinline__ static void step(const Params&, const Operands& in,
                                              float (&sums)[kSlabs][kSize]) {
    const SharedMatrix tokens(in.tokens);
    start_wgmmas<kRows>(sums, [&] {
#pragma unroll
      for (int i = 0; i < kBlock / kDenseStep * kSlabs; ++i) {
        const int step = i / kSlabs, slab = i % kSlabs;
        wgmma<kRows>(slab_steps(in, slab)(step), tokens.at(step * kDenseStep), sums[slab], true);
      }
    });
    await_wgmmas<kRows>(sums);
  }

  __device__ static void fetch_channel_scale(const Params& p, int expert, int channel,
                                             float* scale) {
    copy_async(scale, p.w_scale(expert, channel));
  }
};

// Each K block's product is added in FP32.
struct PromotedFp8 : Fp8 {
  static constexpr StepCost kCost = {kTileBytes, 60, 1.8, 70};

  template <int kRows, int kSlabs, int kSize>
  __device__ __forceinline__ static void step(const Params&, const Operands& in,
                                              float (&sums)[kSlabs][kSize]) {
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      BlockProduct<kRows>(slab_steps(in, slab), SharedMatrix(in.tokens))
          .add_to(sums[slab], [](int) { return 1.f; });
    }
  }
};

}  // namespace

const Variants& fp8_variants() {
  static const Variants variants = {instantiate<Fp8, 128, 96, 2>("fp8 128x96"),
                                    instantiate<Fp8, 128, 192, 1>("fp8 128x192"),
                                    instantiate<Fp8, 256, 192, 1>("fp8 256x192")};
  return variants;
}

const Variants& promoted_fp8_variants() {
  static const Variants variants = {instantiate<PromotedFp8, 128, 64, 2>("fp8 promoted 128x64"),
                                    instantiate<PromotedFp8, 128, 192, 1>("fp8 promoted 128x192"),
                                    instantiate<PromotedFp8, 256, 128, 1>("fp8 promoted 256x128")};
  return variants;
}

}  // namespace qgemm
