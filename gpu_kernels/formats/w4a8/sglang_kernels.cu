// int4 weights as SGLang holds them: row-major two's complement, even k in the low nibble, and bf16
// scales interleaved over four K blocks when K is a multiple of 512.
#include "formats/four_bit.cuh"

namespace qgemm {
namespace {

struct W4a8Sglang : FourBit<W4a8Sglang> {
  static constexpr int kPackedRowBytes = kBlockK / 2;
  static constexpr int kBlockBytes = kValueBytes + kBlockN * 4 * 2;  // and four blocks' scales

  // Log2 of the K blocks whose scales are interleaved.
  __host__ __device__ static int interleave(const Params& p) { return p.args.k % 512 ? 0 : 2; }

  static void describe(Params& p) {
    const qgemm_matmul_args& args = p.args;
    p.weights = tensor_map(
        {args.w, CU_TENSOR_MAP_DATA_TYPE_UINT8, args.experts, args.n, args.k / 2, args.k / 2},
        kBlockN, kPackedRowBytes, CU_TENSOR_MAP_SWIZZLE_64B);
    // As pairs, because a box is at most 256 elements wide.
    const int pairs = args.n / 2 << interleave(p);
    p.weight_scales = tensor_map({args.w_scale.data, CU_TENSOR_MAP_DATA_TYPE_UINT32, args.experts,
                                  p.k_blocks >> interleave(p), pairs, 4 * pairs},
                                 1, kBlockN / 2 << interleave(p), CU_TENSOR_MAP_SWIZZLE_NONE);
  }

  template <class Copy>
  __device__ static void fetch(const Params& p, const WeightBlock& at, int offset, Copy& copy) {
    const int pairs = kBlockN / 2 << interleave(p);
    copy.box(offset, kValueBytes, p.weights, at.expert, at.n * kBlockN, at.k * kPackedRowBytes);
    copy.box(offset + kValueBytes, 4 * pairs, p.weight_scales, at.expert, at.k >> interleave(p),
             at.n * pairs);
  }

  // The e4m3 bytes of -v. Each starts as the sign bit, 0x80. For v >= 0 the first table adds the
  // byte of v. For v < 0 the second takes away 0x80 minus the byte of |v|, which clears the sign.
  // A nibble that is not for a table gets 0 from it.
  __device__ static uint32_t to_negated_fp8(uint32_t nibbles) {
    return 0x80808080 + permute(0x44403800, 0x4e4c4a48, nibbles) -
           permute(0x36343230, 0x48403c38, nibbles ^ 0x8888);
  }

  // This undoes the negation.
  static constexpr float kDecodingScale = -1;

  struct Nibbles {
    Fragments four;  // in the low half of each register
  };

  __device__ __forceinline__ static Nibbles read_slab(const Operands& in, int slab) {
    Nibbles read;
    const int channel = in.half(slab) * kSlab + fragment_row();
    const uint8_t* row = in.weights + in.offset(slab) + channel * kPackedRowBytes + lane() % 4 * 2;
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      const uint8_t* piece = row + (step ^ channel / 2 % 4) * 16;  // the 64-byte swizzle
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        read.four[step][i] =
            *reinterpret_cast<const uint16_t*>(piece + i % 2 * 8 * kPackedRowBytes + i / 2 * 8);
      }
    }
    return read;
  }

  __device__ __forceinline__ static void decode(const Nibbles& packed, Fragments& out) {
#pragma unroll
    for (int i = 0; i < 16; ++i) out[i / 4][i % 4] = to_negated_fp8(packed.four[i / 4][i % 4]);
  }

  template <int kSlabs, int>
  using Scales = GroupScales<W4a8Sglang, kSlabs>;

  __device__ static float group_scale(const Params& p, const uint8_t* block, int k_block,
                                      int channel) {
    const auto* scales = reinterpret_cast<const __nv_bfloat16*>(block + kValueBytes);
    const int shift = interleave(p);
    return __bfloat162float(scales[(channel << shift) + (k_block & ((1 << shift) - 1))]);
  }
};

}  // namespace

template <>
const Variants& compiled_variants<QGEMM_W4A8_SGLANG>() {
  static const Variants variants = {
      instantiate<W4a8Sglang, 128, 176, 1>("w4a8 sglang 128x176"),
      instantiate<W4a8Sglang, 256, 112, 1>("w4a8 sglang 256x112"),
  };
  return variants;
}

}  // namespace qgemm
