// FP8 with a scale for each 128x128 block of weights and each 1x128 block of activations.
#include "formats/row_major_fp8.cuh"
#include "gemm/tokens_as_a.cuh"

namespace qgemm {
namespace {

struct BlockFp8 : RowMajorFp8 {
  static constexpr StepCost kCost = {kTileBytes, 91, 2.33, 26};
  static constexpr int kTokenScales = 4;  // a stage's scales: two weight tiles', then the tokens'

  static constexpr int scale_bytes(int rows) { return (kTokenScales + rows) * 4; }

  // The token loader's lanes copy the scales, so any strides do. Aligned columns go four at a time.
  template <int kMaxRows>
  class ScaleLoader {
   public:
    __device__ ScaleLoader(const Params& p, const Work& work, int block)
        : p_(p), rows_(work.rows), first_row_(p.own_row(work.expert, work.first_row)) {
      const int tile = min(work.first_channel / kBlock + lane(), p.n_tiles - 1);
      weight_ = p.w_scale(work.expert, tile) + block * p.args.w_scale.block_stride;
      tokens_ = p.a_scales(work.expert) + block * p.args.a_scale.block_stride;
      const auto column = reinterpret_cast<uintptr_t>(tokens_ + first_row_);
      in_column_ = p.args.a_scale.row_stride == 1 && p.a_scale_shift == 0;
      in_fours_ = in_column_ && (column | p.args.a_scale.block_stride * 4) % 16 == 0;
    }

    __device__ void load_next(float* scales, uint64_t* barrier) {
      if (lane() < 2) copy_async(scales + lane(), weight_);
      const int own = in_fours_ ? 4 * lane() : lane(), left = rows_ - own;
      const uint32_t to = cute::cast_smem_ptr_to_uint(scales + kTokenScales + own);
      const float* column = tokens_ + first_row_ + own;
      // Constant offsets from one address, so that no copy waits for another's registers.
      if (in_fours_) {
#pragma unroll
        for (int i = 0; i < kMaxRows; i += 128) {
          if (i < left) copy_four_async(to + 4 * i, column + i, min(left - i, 4));
        }
      } else if (in_column_) {
#pragma unroll
        for (int i = 0; i < kMaxRows; i += 32) {
          if (i < left) copy_async(to + 4 * i, column + i);
        }
      } else {
#pragma unroll
        for (int i = 0; i < kMaxRows; i += 32) {
          if (i < left) copy_async(to + 4 * i, tokens_ + p_.a_scale_offset(first_row_ + own + i));
        }
      }
      cutlass::arch::cpasync_barrier_arrive_noinc(barrier);
      weight_ += p_.args.w_scale.block_stride;
      tokens_ += p_.args.a_scale.block_stride;
    }

   private:
    const Params& p_;
    const int rows_, first_row_;
    const float *weight_, *tokens_;
    bool in_column_, in_fours_;
  };

  template <int kRows, int kSlabs, int kSize>
  __device__ __forceinline__ static void step(const Params&, const Operands& in,
                                              float (&sums)[kSlabs][kSize]) {
    const float weight_scale = in.scales[in.tile];
    const auto* pairs =
        reinterpret_cast<const float2*>(in.scales + kTokenScales + fragment_column());
    float scales[kRows / 4];
#pragma unroll
    for (int j = 0; j < kRows / 8; ++j) {
      const float2 pair = pairs[4 * j];
      scales[2 * j] = pair.x * weight_scale, scales[2 * j + 1] = pair.y * weight_scale;
    }
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      BlockProduct<kRows>(slab_steps(in, slab), SharedMatrix(in.tokens))
          .add_to(sums[slab], [&](int i) { return scales[i / 4 * 2 + i % 2]; });
    }
  }
};

// The same sums, bit for bit, with the operands' roles exchanged.
struct BlockFp8ManyTokens : BlockFp8 {
  static constexpr StepCost kCost = {kTileBytes, 33, 1.77, 49};

  template <int kChannels, int kMaxRows>
  using Orientation = TokensAsA<kChannels, kMaxRows>;

  template <int kRows, int kSlabs, int kSize>
  __device__ __forceinline__ static void step(const Params&, const Operands& in,
                                              float (&sums)[kSlabs][kSize]) {
    const SharedMatrix tokens(in.tokens + in.consumer * kSlab * kBlock);

    const float* token_scales = in.scales + kTokenScales + in.consumer * kSlab + in.fragment_row;
    constexpr int kSlabPitch = kConsumers * kSlab;
    float scales[kSlabs][2];
#pragma unroll
    for (int i = 0; i < 2 * kRows / kSlab; ++i)
      scales[i / 2][i % 2] = token_scales[i / 2 * kSlabPitch + i % 2 * 8] * in.scales[0];
#pragma unroll
    for (int slab = 0; slab < kRows / kSlab; ++slab) {
      BlockProduct<kBlock>(
          [&](int step) { return tokens.at(slab * kSlabPitch * kBlock + step * kDenseStep); },
          SharedMatrix(in.weights))
          .add_to(sums[slab], [&](int i) { return scales[slab][i / 2 % 2]; });
    }
  }
};

}  // namespace

const Variants& block_fp8_variants() {
  static const Variants variants = {
      instantiate<BlockFp8, 128, 64, 2>("block_fp8 128x64"),
      instantiate<BlockFp8, 128, 128, 1>("block_fp8 128x128"),
      instantiate<BlockFp8, 256, 112, 1>("block_fp8 256x112"),
      instantiate<BlockFp8ManyTokens, 128, 256, 1>("block_fp8 128x256")};
  return variants;
}

}  // namespace qgemm
