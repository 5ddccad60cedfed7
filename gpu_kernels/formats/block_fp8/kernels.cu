// FP8 with a scale for each 128x128 block of weights and each 1x128 block of activations.
#include "formats/block_fp8/scales.cuh"
#include "formats/row_major_fp8.cuh"

namespace qgemm {
namespace {

// What stands in for fp8's scales of blocks, and for block_fp8's of channels.
__device__ const float kOne = 1;

template <int kBlockChannels = kBlockN>
struct BlockFp8 : RowMajorFp8<kBlockChannels> {
  static constexpr Activations kActivations = Activations::kFp8ByBlock;

  static constexpr int scale_bytes(int rows) {
    return (kFirstTokenScale + ceil_div(rows, 32) * 32) * sizeof(float);
  }

  // The weight loader's lanes copy the scales, so any strides do.
  template <class Tile>
  class ScaleLoader {
    static constexpr int kRows =
        Tile::kFusion == Fusion::kBySlot ? 0 : ceil_div(Tile::kMaxRows, 32);  // a lane's

   public:
    __device__ ScaleLoader(const Params& p, const Work& work, int block)
        : p_(p), left_(work.rows - lane()) {
      const int n =
          Tile::kAnyWidth
              ? min((work.first_channel + lane() * kChannelStep) / kBlockN, p.n_blocks - 1)
              : Tile::template weight_block<kBlockN>(p, work.first_channel / kBlockN, lane() % 2);
      weight_ = p.w_scale(work.expert, n) + block * p.args.w_scale.block_stride;
      tokens_ = p.a_scales(work.expert) + block * p.args.a_scale.block_stride;
      if (Tile::Format::kChannelScales && p.args.format == QGEMM_FP8) weight_ = &kOne;
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        rows_[i] = p.scale_row(work.expert, work.first_row + min(32 * i + lane(), work.rows - 1));
      }
    }

    __device__ void load_next(float* scales, uint64_t* barrier) {
      copy_async(scales + lane(), weight_);
      float* const own = scales + kFirstTokenScale + lane();
      if (p_.a_scales_in_columns) {
        // Constant offsets from one address, so that no copy waits for another's registers.
#pragma unroll
        for (int i = 0; i < kRows; ++i)
          copy_async(own + 32 * i, tokens_ + rows_[0] + 32 * i, 32 * i < left_);
      } else {
#pragma unroll
        for (int i = 0; i < kRows; ++i)
          copy_async(own + 32 * i, tokens_ + p_.a_scale_offset(rows_[i]), 32 * i < left_);
      }
      cutlass::arch::cpasync_barrier_arrive_noinc(barrier);
      weight_ += p_.args.w_scale.block_stride;
      tokens_ += p_.args.a_scale.block_stride;
    }

   private:
    const Params& p_;
    const int left_;  // the tile's rows from this lane's first on
    int rows_[kRows ? kRows : 1];
    const float *weight_, *tokens_;
  };

  using Loop = AccumulateInRegisters;

  template <int, int kRows>
  using Scales = BlockScales<kRows / 4, TokensInColumns>;
};

struct BlockFp8BySlot : BySlot<BlockFp8<>> {
  template <int, int>
  using Scales = BlockScales<1, OneToken>;
};

// The same results, bit for bit, with the operands' roles exchanged.
template <int kBlockChannels = kBlockN>
struct BlockFp8ManyTokens : BlockFp8<kBlockChannels> {
  template <int kChannels, int kMaxRows, bool kTurns = false>
  using Orientation = TokensAsA<kChannels, kMaxRows, kTurns>;

  template <int kWidth, class Product>
  __device__ __forceinline__ static void start_product(const Operands& in, int slab, InPlace,
                                                       Product& product) {
    const SharedMatrix tokens = in.token_rows + slab * kSlab * kLineBytes;
    start_dense_product<Fp8Mma, kWidth>(
        [&](int step) { return tokens.at(step * Fp8Mma::kStepBytes); }, in.weight_rows, product);
  }

  template <int kSlabs, int>
  using Scales = BlockScales<2 * kSlabs, TokensInRows>;
};

// A stage has one weight block, of the tile's width.
template <int kMostChannels>
struct BlockFp8AnyWidth : BlockFp8ManyTokens<kMostChannels> {
  static void describe(Params& p) { BlockFp8<kMostChannels>::describe(p, p.tile_channels); }

  template <class Copy>
  __device__ static void fetch(const Params& p, const WeightBlock& at, int offset, Copy& copy) {
    copy.box(offset, p.tile_channels * kLineBytes, p.weights, at.expert, at.n, at.k * kBlockK);
  }

  template <int, int kWidth>
  using Scales = AnyWidthScales<kWidth>;
};

template <class Format, int kChannels, int kRows>
Variants each_width(const std::string& prefix) {
  Variants variants;
  for (int width = Tile<Format, kChannels, kRows, 1>::kLeastChannels; width <= kChannels;
       width += kChannelStep) {
    variants.push_back(instantiate<Format, kChannels, kRows, 1>(
        prefix + std::to_string(width) + "x" + std::to_string(kRows), "", width));
  }
  return variants;
}

// fp8 borrows these for a block's GEMMs, so that the first can store FP8 for the second. Its
// weights get their scales in the epilogue.
template <int kBlockChannels = kBlockN>
struct EitherFp8 : BlockFp8ManyTokens<kBlockChannels> {
  static void describe(Params& p) {
    BlockFp8<kBlockChannels>::describe(p);
    if (p.args.format == QGEMM_BLOCK_FP8) return;
    p.args.w_scale.block_stride = 0;
    if (!p.args.block_scaled) p.args.a_scale.block_stride = 0;
  }

  static constexpr bool kChannelScales = true;
  __device__ static const float* channel_scale(const CommonParams& p, int expert, int channel) {
    return p.args.format == QGEMM_FP8 ? p.w_scale(expert, channel) : &kOne;
  }
};

struct EitherFp8Gated : EitherFp8<kSlab> {
  static constexpr Fusion kFusion = Fusion::kGated;

  template <int kChannels, int kMaxRows>
  using Orientation = GatedTokensAsA<kChannels, kMaxRows>;

  template <int kSlabs, int>
  using Scales = GatedScales<2 * kSlabs>;
};

template <class Mma>
struct BlockFp8Strips : RowMajorStrips<BlockFp8<>, Mma> {
  using Codes = RowMajorStrips<BlockFp8<>, Mma>;
  static constexpr int kGroups = 1;

  struct Weights : Codes::Weights {
    float scale;
  };

  __device__ __forceinline__ static Weights load(const CommonParams& p, const Strip& at) {
    return {Codes::load(p, at),
            p.w_scale(0, at.channel / kBlockN)[at.k_block * p.args.w_scale.block_stride]};
  }

  __device__ static void read_scales(const Weights& weights, float2 (&scales)[kGroups]) {
    scales[0] = {weights.scale, weights.scale};
  }
};

}  // namespace

Variants largest_block_fp8_tiles() {
  return {instantiate<EitherFp8<>, 256, 128, 1>("block_fp8 256x128"),
          instantiate<EitherFp8Gated, 256, 128, 1>("block_fp8 gated 256x128", "block_fp8 256x128")};
}

template <>
const Variants& compiled_variants<QGEMM_BLOCK_FP8>() {
  static const Variants variants =
      Variants{
          instantiate<InTurns<BlockFp8<kSlab>>, 64, 32, 1>("block_fp8 turns 64x32"),
          instantiate<GroupedOnly<BlockFp8<>>, 128, 32, 2>("block_fp8 128x32"),
          instantiate<BlockFp8<>, 128, 96, 1>("block_fp8 128x96"),
          instantiate<BlockFp8BySlot, 128, 16, 2>("block_fp8 by slot", "block_fp8 128x32"),
      } +
      each_width<InTurns<BlockFp8AnyWidth<64>>, 64, 64>("block_fp8 turns ") +
      each_width<BlockFp8AnyWidth<64>, 64, 128>("block_fp8 ") +
      each_width<BlockFp8AnyWidth<128>, 128, 128>("block_fp8 ") +
      each_width<BlockFp8AnyWidth<160>, 160, 128>("block_fp8 ") + largest_block_fp8_tiles() +
      fp8_few_rows_variants<BlockFp8Strips>("block_fp8");
  return variants;
}

}  // namespace qgemm
