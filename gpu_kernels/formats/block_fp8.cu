// FP8 with a scale for each 128x128 block of weights and each 1x128 block of activations.
#include "formats/row_major_fp8.cuh"
#include "gemm/tokens_as_a.cuh"

namespace qgemm {
namespace {

// A stage's scales: its weight tiles', repeated for every lane, then the tokens'.
constexpr int kTokenScales = 32;

template <int kTileChannels = kBlock>
struct BlockFp8 : RowMajorFp8<kTileChannels> {
  static constexpr BlockCost kCost = {kBlock * kBlock, 22, 3.65, 81.5};

  static constexpr int scale_bytes(int rows) {
    return (kTokenScales + ceil_div(rows, 32) * 32) * 4;
  }

  // A loader's lanes copy the scales, so any strides do.
  template <int kMaxRows>
  class ScaleLoader {
   public:
    __device__ ScaleLoader(const Params& p, const Work& work, int block)
        : p_(p), row_(p.own_row(work.expert, work.first_row) + lane()), left_(work.rows - lane()) {
      const int tile = min(work.first_channel / kBlock + lane() % 2, p.n_tiles - 1);
      weight_ = p.w_scale(work.expert, tile) + block * p.args.w_scale.block_stride;
      tokens_ = p.a_scales(work.expert) + block * p.args.a_scale.block_stride;
    }

    __device__ void load_next(float* scales, uint64_t* barrier) {
      copy_async(scales + lane(), weight_);
      float* const own = scales + kTokenScales + lane();
      if (p_.a_scales_in_columns) {
        // Constant offsets from one address, so that no copy waits for another's registers.
        const float* column = tokens_ + row_;
#pragma unroll
        for (int i = 0; i < kMaxRows; i += 32) copy_async(own + i, column + i, i < left_);
      } else {
#pragma unroll
        for (int i = 0; i < kMaxRows; i += 32)
          copy_async(own + i, tokens_ + p_.a_scale_offset(row_ + i), i < left_);
      }
      cutlass::arch::cpasync_barrier_arrive_noinc(barrier);
      weight_ += p_.args.w_scale.block_stride;
      tokens_ += p_.args.a_scale.block_stride;
    }

   private:
    const Params& p_;
    const int row_, left_;  // this lane's first row, and those of the tile from it on
    const float *weight_, *tokens_;
  };

  using Loop = SumInRegisters;

  template <int, int kRows>
  struct Scales {
    float of_weights;
    float2 of_tokens[kRows / 8];

    __device__ __forceinline__ Scales(const Params&, const Operands& in)
        : of_weights(in.scales[in.tile]) {
      const float* own = in.scales + kTokenScales + in.first_token + fragment_column();
#pragma unroll
      for (int j = 0; j < kRows / 8; ++j)
        of_tokens[j] = *reinterpret_cast<const float2*>(own + 8 * j);
    }

    __device__ auto factors() const {
      float products[kRows / 4];
#pragma unroll
      for (int j = 0; j < kRows / 8; ++j) {
        products[2 * j] = of_tokens[j].x * of_weights;
        products[2 * j + 1] = of_tokens[j].y * of_weights;
      }
      pin<kRows / 4>(products);
      return [=](int, int i) { return products[i / 4 * 2 + i % 2]; };
    }
  };
};

// The same sums, bit for bit, with the operands' roles exchanged.
struct BlockFp8ManyTokens : BlockFp8<> {
  static constexpr BlockCost kCost = {kTileBytes, 18.3, 1.58, 187};

  template <int kChannels, int kMaxRows>
  using Orientation = TokensAsA<kChannels, kMaxRows>;

  template <int kWidth, class Product>
  __device__ __forceinline__ static void start_product(const Operands& in, int slab,
                                                       Product& product) {
    const SharedMatrix tokens = in.token_rows + slab * kSlab * kBlock;
    start_dense_product<kWidth>([&](int step) { return tokens.at(step * kDenseStep); },
                                in.weight_rows, product);
  }

  template <int kSlabs, int>
  struct Scales {
    float of_weights, of_tokens[2 * kSlabs];

    __device__ __forceinline__ Scales(const Params&, const Operands& in)
        : of_weights(in.scales[in.tile]) {
      const float* own = in.scales + kTokenScales + in.first_token + in.fragment_row;
#pragma unroll
      for (int i = 0; i < 2 * kSlabs; ++i) of_tokens[i] = own[i / 2 * kSlab + i % 2 * 8];
    }

    __device__ auto factors() const {
      float products[2 * kSlabs];
#pragma unroll
      for (int i = 0; i < 2 * kSlabs; ++i) products[i] = of_tokens[i] * of_weights;
      pin<2 * kSlabs>(products);
      return [=](int slab, int i) { return products[2 * slab + i / 2 % 2]; };
    }
  };
};

}  // namespace

const Variants& block_fp8_variants() {
  static const Variants variants = {
      instantiate<BlockFp8<kSlab>, 64, 64, 1>("block_fp8 64x64"),
      instantiate<BlockFp8<>, 128, 96, 1>("block_fp8 128x96"),
      instantiate<BlockFp8ManyTokens, 128, 128, 1>("block_fp8 128x128"),
      instantiate<BlockFp8ManyTokens, 256, 128, 1>("block_fp8 256x128")};
  return variants;
}

}  // namespace qgemm
