// int4 weights in fragment order, with a scale for each 128 along K.
//
// A block is [slab, pair of K steps, thread, 16 bytes]. Low nibbles belong to a thread's first
// channel and high nibbles to its second. A nibble is 2 v for v >= 0 and -2 v - 1 below.
#include "formats/four_bit.cuh"

namespace qgemm {
namespace {

struct W4a8 : FourBit<W4a8> {
  static constexpr int kBlockBytes = kValueBytes + kBlockN * 4;  // with room for FP32 scales

  static void describe(Params&) {}

  template <class Copy>
  __device__ static void fetch(const CommonParams& p, const WeightBlock& at, int offset,
                               Copy& copy) {
    const int scale_bytes = p.args.w_scale_dtype == QGEMM_FP32 ? 4 : 2;
    copy.piece(offset, kValueBytes, p.args.w, at.index(p));
    copy.piece(offset + kValueBytes, kBlockN * scale_bytes, p.args.w_scale.data, at.index(p));
  }

  // The e4m3 bytes 0 to 16 are exactly n / 512. Adding 0x81 to an odd nibble makes it 2 |v| and
  // sets the sign, so every byte becomes v / 256.
  __device__ static uint32_t low_nibbles(uint32_t word) {
    return (word & 0x0f0f0f0f) + (word & 0x01010101) * 0x81;
  }

  // This undoes the division by 256 that decoding leaves in every weight.
  static constexpr float kDecodingScale = 256;

  __device__ static Words<2> read_slab(const Operands& in, int slab) { return {in, slab}; }

  __device__ __forceinline__ static void decode(const Words<2>& packed, Fragments& out) {
#pragma unroll
    for (int i = 0; i < 16; ++i) out[i / 4][i % 4] = low_nibbles(packed.words[i / 2] >> i % 2 * 4);
  }

  template <int kSlabs, int>
  using Scales = GroupScales<W4a8, kSlabs>;

  __device__ static float group_scale(const Params& p, const uint8_t* block, int, int channel) {
    const uint8_t* scales = block + kValueBytes;
    return p.args.w_scale_dtype == QGEMM_FP32
               ? reinterpret_cast<const float*>(scales)[channel]
               : __bfloat162float(reinterpret_cast<const __nv_bfloat16*>(scales)[channel]);
  }
};

template <class Mma>
struct W4a8Strips : FewRows<W4a8, Mma> {
  static constexpr Order kOrder = Order::kFp8Fragments;
  static constexpr int kGroups = 1;

  struct Weights : Words<2> {
    uint32_t scales[2];
    bool wide_scales;
  };

  __device__ __forceinline__ static Weights load(const CommonParams& p, const Strip& at) {
    const PackedStrip<W4a8> in(p, at);
    const bool wide = in.scale_dtype == QGEMM_FP32;
    const auto scale = [&](int h) {
      const int channel = at.channel % kBlockN + lane() / 4;
      return wide ? in.read<uint32_t>(0, W4a8::kValueBytes + 32 * h, channel)
                  : in.read<uint16_t>(0, W4a8::kValueBytes + 16 * h, channel);
    };
    return {{in, 0}, {scale(0), scale(1)}, wide};
  }

  __device__ __forceinline__ static void decode(const Weights& weights, int line,
                                                const W4a8::Table&, Fragments& out) {
    Fragments codes;
    W4a8::decode(weights, codes);
    widen<Mma>(codes, line, out);
  }

  __device__ static void read_scales(const Weights& weights, float2 (&scales)[kGroups]) {
    const int shift = weights.wide_scales ? 0 : 16;
    scales[0] = {__uint_as_float(weights.scales[0] << shift),
                 __uint_as_float(weights.scales[1] << shift)};
  }
};

}  // namespace

template <>
const Variants& compiled_variants<QGEMM_W4A8>() {
  static const Variants variants =
      Variants{
          instantiate<W4a8, 128, 48, 2>("w4a8 128x48"),
#if __CUDACC_VER_MAJOR__ >= 13
          instantiate<W4a8, 128, 192, 1>("w4a8 128x192"),
#else  // CUDA 12's ptxas needs one register more than that tile leaves.
          instantiate<W4a8, 128, 176, 1>("w4a8 128x176", "w4a8 128x192"),
#endif
          instantiate<W4a8, 256, 112, 1>("w4a8 256x112"),
          instantiate<Gated<W4a8>, 256, 112, 1>("w4a8 gated 256x112", "w4a8 256x112"),
          instantiate<BySlot<W4a8>, 128, 16, 2>("w4a8 by slot", "w4a8 128x48"),
      } +
      fp8_few_rows_variants<W4a8Strips>("w4a8");
  return variants;
}

}  // namespace qgemm
