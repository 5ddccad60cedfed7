// FP8 with a scale for each 128x128 block of weights and each 1x128 block of activations.
#include "formats/row_major_fp8.cuh"

namespace qgemm {
namespace {

// Where a thread's tokens lie in its accumulators, for each orientation. `read` takes their scales
// from those of the consumer's tokens, and `token` says which of them an accumulator belongs to.
struct TokensInColumns {
  template <int kTokens>
  __device__ static void read(const float* scales, const Operands&, float (&own)[kTokens]) {
#pragma unroll
    for (int j = 0; j < kTokens / 2; ++j) {
      const float2 pair = *reinterpret_cast<const float2*>(scales + fragment_column() + 8 * j);
      own[2 * j] = pair.x, own[2 * j + 1] = pair.y;
    }
  }

  __device__ static int token(int, int element) { return element / 4 * 2 + element % 2; }
};

struct TokensInRows {
  template <int kTokens>
  __device__ static void read(const float* scales, const Operands& in, float (&own)[kTokens]) {
#pragma unroll
    for (int i = 0; i < kTokens; ++i)
      own[i] = (scales + in.fragment_row)[i / 2 * kSlab + i % 2 * 8];
  }

  __device__ static int token(int slab, int element) { return 2 * slab + element / 2 % 2; }
};

struct OneToken {
  __device__ static void read(const float* scales, const Operands&, float (&own)[1]) {
    own[0] = *scales;
  }
  __device__ static int token(int, int) { return 0; }
};

// One K block's scales, for a thread that holds kTokens tokens.
template <int kTokens, class Tokens>
struct BlockScales {
  float of_weights, of_tokens[kTokens];

  __device__ __forceinline__ BlockScales(const Params&, const Operands& in)
      : of_weights(in.scales[in.weight_block]) {
    Tokens::read(in.token_scales + in.first_token, in, of_tokens);
  }

  __device__ auto factors() const {
    float products[kTokens];
#pragma unroll
    for (int i = 0; i < kTokens; ++i) products[i] = of_tokens[i] * of_weights;
    pin<kTokens>(products);
    return [=](int slab, int element) { return products[Tokens::token(slab, element)]; };
  }
};

// The same for a gated tile, whose first 64 channels are gate's and the others up's.
template <int kTokens>
struct GatedScales {
  float2 of_weights;
  float of_tokens[kTokens];

  __device__ __forceinline__ GatedScales(const Params&, const Operands& in)
      : of_weights(*reinterpret_cast<const float2*>(in.scales)) {
    TokensInRows::read(in.token_scales + in.first_token, in, of_tokens);
  }

  __device__ auto factors() const {
    float products[2 * kTokens];
#pragma unroll
    for (int i = 0; i < 2 * kTokens; ++i)
      products[i] = of_tokens[i / 2] * (i % 2 ? of_weights.y : of_weights.x);
    pin<2 * kTokens>(products);
    return [=](int slab, int element) {
      return products[2 * TokensInRows::token(slab, element) + element / (kSlab / 2)];
    };
  }
};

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
          Tile::template weight_block<kBlockN>(p, work.first_channel / kBlockN, lane() % 2);
      weight_ = p.w_scale(work.expert, n) + block * p.args.w_scale.block_stride;
      tokens_ = p.a_scales(work.expert) + block * p.args.a_scale.block_stride;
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

struct BlockFp8Gated : BlockFp8ManyTokens<kSlab> {
  static constexpr Fusion kFusion = Fusion::kGated;

  template <int kChannels, int kMaxRows>
  using Orientation = GatedTokensAsA<kChannels, kMaxRows>;

  template <int kSlabs, int>
  using Scales = GatedScales<2 * kSlabs>;
};

}  // namespace

template <>
const Variants& compiled_variants<QGEMM_BLOCK_FP8>() {
  static const Variants variants = {
      instantiate<InTurns<BlockFp8<kSlab>>, 64, 32, 1>("block_fp8 turns 64x32"),
      instantiate<InTurns<BlockFp8ManyTokens<kSlab>>, 64, 64, 1>("block_fp8 turns 64x64"),
      instantiate<BlockFp8ManyTokens<kSlab>, 64, 128, 1>("block_fp8 64x128"),
      instantiate<GroupedOnly<BlockFp8<>>, 128, 32, 2>("block_fp8 128x32"),
      instantiate<BlockFp8<>, 128, 96, 1>("block_fp8 128x96"),
      instantiate<BlockFp8ManyTokens<>, 128, 128, 1>("block_fp8 128x128"),
      instantiate<BlockFp8ManyTokens<>, 256, 128, 1>("block_fp8 256x128"),
      instantiate<BlockFp8Gated, 256, 128, 1>("block_fp8 gated 256x128", "block_fp8 256x128"),
      instantiate<BlockFp8BySlot, 128, 16, 2>("block_fp8 by slot", "block_fp8 128x32"),
  };
  return variants;
}

}  // namespace qgemm
