// MXFP4: e2m1 values with a power of two for each 32 along K. The decoding folds that power into
// FP8, exactly, so no product needs a scale.
//
// A block is words of eight values, [slab, pair of K steps, thread, K step, channel], and then
// words of eight exponents, [slab, thread / 4], in the order of a thread's words.
#include "formats/four_bit.cuh"
#include "gemm/kernel/long_sums.cuh"

namespace qgemm {
namespace {

// The e4m3 bytes of e2m1's eight magnitudes times 2^(exponent - 8).
__device__ inline uint2 magnitudes_at(unsigned exponent) {
  if (exponent == 15) return {0x7f7f7f7f, 0x7f7f7f7f};  // NaN
  // Subnormal bytes double with the exponent, and normal ones grow by 8.
  const unsigned low =
      exponent < 3 ? 0x03020100 << exponent : 0x14100800 + (exponent - 3) * 0x08080800;
  return {low, exponent == 0 ? 0x0c080604 : 0x0c080400 + exponent * 0x08080808};
}

struct Mxfp4 : FourBit<Mxfp4> {
  static constexpr int kBlockBytes = kValueBytes + kBlockN * Mma::kSteps / 2;
  static constexpr int kWeightBytes = kBlockBytes;

  static void describe(Params&) {}

  template <class Copy>
  __device__ static void fetch(const CommonParams& p, const WeightBlock& at, int offset,
                               Copy& copy) {
    copy.piece(offset, kBlockBytes, p.args.w, at.index(p));
  }

  struct Table {
    uint2 magnitudes[16];  // by exponent; each has two banks to itself

    __device__ void fill_table() {
      if (lane() < 16) magnitudes[lane()] = magnitudes_at(lane());
    }
  };

  struct Packed : Words<2> {
    uint2 magnitudes[8];  // of each word's group
  };

  __device__ __forceinline__ static Packed read_slab(const Operands& in, int slab) {
    const uint32_t exponents = of_quad<uint32_t>(in, slab, kValueBytes);
    return look_up({in, slab}, exponents, in.table);
  }

  __device__ __forceinline__ static Packed look_up(const Words<2>& values, uint32_t exponents,
                                                   const uint8_t* table) {
    Packed packed = {values};
    const uint32_t offsets[] = {exponents << 3 & 0x78787878, exponents >> 1 & 0x78787878};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      packed.magnitudes[i] =
          *reinterpret_cast<const uint2*>(table + permute(offsets[i % 2], 0, 0x4440 + i / 2));
    }
    return packed;
  }

  // A word's nibbles select magnitudes, and the signs lie where each half of the result needs them.
  __device__ __forceinline__ static void decode(const Packed& packed, Fragments& out) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const uint32_t word = packed.words[i], nibbles = word & 0x77777777;
      const auto [low, high] = packed.magnitudes[i];
      out[i / 2][i % 2] = permute(low, high, nibbles) | (word & 0x80808080);
      out[i / 2][2 + i % 2] = permute(low, high, nibbles >> 16) | (word << 4 & 0x80808080);
    }
  }

  static constexpr bool kChannelScales = true;
  __device__ static const float* channel_scale(const CommonParams& p, int expert, int channel) {
    return padded_channel_scale(p, expert, channel);
  }
};

template <class Mma>
struct Mxfp4Strips : FewRows<Mxfp4, Mma> {
  static constexpr Order kOrder = Order::kFp8Fragments;

  struct Weights : Words<2> {
    uint32_t exponents;
  };

  __device__ __forceinline__ static Weights load(const CommonParams& p, const Strip& at) {
    const PackedStrip<Mxfp4> in(p, at);
    return {{in, 0}, of_quad<uint32_t>(in, 0, Mxfp4::kValueBytes)};
  }

  __device__ __forceinline__ static void decode(const Weights& weights, int line,
                                                const Mxfp4::Table& table, Fragments& out) {
    Fragments codes;
    Mxfp4::decode(
        Mxfp4::look_up(weights, weights.exponents, reinterpret_cast<const uint8_t*>(&table)),
        codes);
    widen<Mma>(codes, line, out);
  }
};

using FastMxfp4 = Fast<Mxfp4, DecodeIntoTensorCore>;

}  // namespace

template <>
const Variants& compiled_variants<QGEMM_MXFP4>() {
  static const Variants variants =
      Variants{
          instantiate<Mxfp4, 128, 32, 2>("mxfp4 128x32"),
          instantiate<Mxfp4, 128, 160, 1>("mxfp4 128x160"),
          instantiate<Mxfp4, 256, 112, 1>("mxfp4 256x112"),
          instantiate<Gated<Mxfp4>, 256, 112, 1>("mxfp4 gated 256x112", "mxfp4 256x112"),
          instantiate<BySlot<Mxfp4>, 128, 16, 2>("mxfp4 by slot", "mxfp4 128x32"),
          instantiate<FastMxfp4, 128, 256, 1>("mxfp4 fast 128x256"),
          instantiate<FastMxfp4, 256, 176, 1>("mxfp4 fast 256x176"),
          instantiate<Gated<FastMxfp4>, 256, 176, 1>("mxfp4 fast gated 256x176",
                                                     "mxfp4 fast 256x176"),
      } +
      fp8_few_rows_variants<Mxfp4Strips>("mxfp4");
  return variants;
}

}  // namespace qgemm
