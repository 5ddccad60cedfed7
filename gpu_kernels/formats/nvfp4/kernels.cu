// NVFP4: e2m1 values with an e4m3 scale for each 16 along K, which is one step of a wgmma. Their
// product is exact in 16 bits, and the global scale is applied to the sum.
//
// A block is words of values, [slab, line of K, thread, step], and then scales, [slab, thread / 4,
// pair of steps, channel, step].
#include "formats/weight_only.cuh"

namespace qgemm {
namespace {

template <class Mma>
struct Nvfp4Strips;

template <class Mma>
struct Nvfp4 : WeightOnly<Mma> {
  using Base = WeightOnly<Mma>;
  using Base::as_bits, Base::as_pair, Base::kFp16, Base::power_of_two, Base::twice;
  using typename Base::Pair;

  static constexpr int kValueBytes = kBlockN * kBlockK / 2;
  static constexpr int kBlockBytes = kValueBytes + kBlockN * Mma::kSteps,
                       kWeightBytes = kBlockBytes;

  template <class Copy>
  __device__ static void fetch(const CommonParams& p, const WeightBlock& at, int offset,
                               Copy& copy) {
    copy.piece(offset, kBlockBytes, p.args.w, at.index(p));
  }

  struct Packed : Words<1, 2> {
    uint2 scales;
  };

  template <class Source>
  __device__ __forceinline__ static Packed read_line(const Source& in, int slab, int line) {
    return {{in, slab, line}, of_quad<uint2, 2>(in, slab, kValueBytes, line)};
  }

  // A small float whose bits are moved to the low end of a wider exponent keeps its value, even if
  // subnormal, but for the difference of the biases. The scales make up for nearly all of that.
  static constexpr int kMantissaBits = kFp16 ? 10 : 7, kBias = kFp16 ? 15 : 127;
  static constexpr int kShortfall = 7;  // so that 448 still fits
  static constexpr float kDecodingScale = 1 << kShortfall;

  __device__ static uint32_t shifted(uint32_t word, int left) {
    return left < 0 ? word >> -left : word << left;
  }

  // Each half of a word has four magnitudes and then their signs, in the order that takes bf16 the
  // fewest shifts.
  __device__ static Pair values(uint32_t word, int i) {
    const int sign = i == 0 ? 13 : i == 1 ? 12 : i == 2 ? 15 : 14, to = kMantissaBits - 1;
    const uint32_t magnitudes = 0x00070007 << to, signs = 0x80008000;
    if (to - 3 * i == 15 - sign) return as_pair(word << (15 - sign) & (magnitudes | signs));
    return as_pair(
        mask_and_set(word << (15 - sign), signs, shifted(word, to - 3 * i) & magnitudes));
  }

  __device__ static Pair scales(uint32_t word, int step) {
    const int to = kMantissaBits - 3;
    const Pair tiny = as_pair(shifted(word, to - 8 * step) & 0x007f007f << to);
    const Pair exact = __hmul2_rn(tiny, power_of_two(kBias - 7));
    return __hmul2_rn(exact, power_of_two(kBias - 1 - kShortfall));
  }

  __device__ __forceinline__ static void decode(const Packed& packed, Fragments& out) {
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const int step = i / 4;
      const Pair scale = scales(step < 2 ? packed.scales.x : packed.scales.y, step % 2);
      out[step][i % 4] =
          as_bits(__hmul2_rn(values(packed.words[step], i % 4), twice(scale, i % 2)));
    }
  }

  using Loop = DecodeLines;
  using Strips = Nvfp4Strips<Mma>;

  static constexpr bool kChannelScales = true;
  __device__ static const float* channel_scale(const CommonParams& p, int expert, int channel) {
    return padded_channel_scale(p, expert, channel);
  }
};

template <class Mma>
struct Nvfp4Strips : FewRows<Nvfp4<Mma>> {
  using Format = Nvfp4<Mma>;
  static constexpr Order kOrder = Order::kFragments;

  struct Weights {
    typename Format::Packed lines[2];
  };

  __device__ __forceinline__ static Weights load(const CommonParams& p, const Strip& at) {
    const PackedStrip<Format> in(p, at);
    return {Format::read_line(in, 0, 0), Format::read_line(in, 0, 1)};
  }

  __device__ __forceinline__ static void decode(const Weights& weights, int line,
                                                const typename Format::Table&, Fragments& out) {
    Format::decode(weights.lines[line], out);
  }
};

constexpr TileRows kRows = {.narrow = 48, .tall = 208, .wide = 160};

}  // namespace

template <>
const Variants& compiled_variants<QGEMM_NVFP4>() {
  static const Variants variants = weight_only_variants<Nvfp4, kRows>("nvfp4");
  return variants;
}

}  // namespace qgemm
