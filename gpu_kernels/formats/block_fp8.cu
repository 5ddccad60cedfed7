// FP8 with a scale for each 128x128 block of weights and each 1x128 block of activations.
#include "formats/row_major_fp8.cuh"

namespace qgemm {
namespace {

struct BlockFp8 : RowMajorFp8 {
  static constexpr StepCost kCost = {kTileBytes, 2.4f, 200};
  static constexpr bool kBlockScales = true;
  static constexpr int kTokenScales = 4;  // a stage's scales: the weight tiles', then the tokens'

  // The producer's lanes copy the scales one by one, so any strides do and nothing is aligned.
  class ScaleLoader {
   public:
    __device__ ScaleLoader(const Params& p, const Work& work)
        : p_(p),
          work_(work),
          weight_(
              p.w_scale(work.expert, min(work.first_channel / kBlock + lane(), p.n_tiles - 1))) {}

    __device__ void load(float* scales, int block, uint64_t* barrier) const {
      if (lane() < 2) copy(scales + lane(), weight_ + block * p_.args.w_scale.block_stride);
#pragma unroll 1
      for (int token = lane(); token < work_.rows; token += 32) {
        copy(scales + kTokenScales + token, p_.a_scale(work_.expert, work_.first_row + token) +
                                                block * p_.args.a_scale.block_stride);
      }
      cutlass::arch::cpasync_barrier_arrive_noinc(barrier);
    }

   private:
    __device__ static void copy(float* to, const float* from) {
      asm volatile(
          "cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(cute::cast_smem_ptr_to_uint(to)),
          "l"(from)
          : "memory");
    }

    const Params& p_;
    const Work& work_;
    const float* weight_;
  };

  template <int kRows, int kSlabs, int kSize>
  __device__ __forceinline__ static void step(const Params&, const Operands& in,
                                              float (&sums)[kSlabs][kSize]) {
    const float weight_scale = in.scales[in.tile];
    float scales[kRows / 4];
#pragma unroll
    for (int j = 0; j < kRows / 8; ++j) {
      const float2 pair =
          *reinterpret_cast<const float2*>(in.scales + kTokenScales + 8 * j + fragment_token());
      scales[2 * j] = pair.x * weight_scale, scales[2 * j + 1] = pair.y * weight_scale;
    }
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      BlockProduct<kRows>(slab_steps(in, slab), SharedMatrix(in.tokens))
          .add_to(sums[slab], [&](int i) { return scales[i / 4 * 2 + i % 2]; });
    }
  }
};

}  // namespace

const Variants& block_fp8_variants() {
  static const Variants variants = {instantiate<BlockFp8, 128, 64, 2>("block_fp8 128x64"),
                                    instantiate<BlockFp8, 128, 160, 1>("block_fp8 128x160"),
                                    instantiate<BlockFp8, 256, 128, 1>("block_fp8 256x128")};
  return variants;
}

}  // namespace qgemm
