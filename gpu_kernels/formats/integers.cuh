// Unsigned integers u with a zero point z and a scale s for each group: w = (u - z) s.
//
// A block is words of values, [slab, part of K, thread, 16 bytes], and then zero points, [slab,
// thread / 4, group]. Its scales are [slab, thread / 4, group, channel].
//
// A value needs no conversion. In the low byte of a bf16 it is a subnormal number, in proportion to
// u; and in that of 1024 in fp16 it is 1024 + u. One FMA then gives (u - z) / 64 exactly, as these
// FMAs keep subnormals, and the product with 64 s is the only rounding.
// https://docs.nvidia.com/cuda/parallel-thread-execution/#half-precision-floating-point-instructions-fma
#pragma once

#include "formats/weight_only.cuh"

namespace qgemm {

template <class Mma, int kBits, int kGroups>
struct Integers : WeightOnly<Mma> {
  using Base = WeightOnly<Mma>;
  using Base::as_bits, Base::as_pair, Base::kFp16, Base::power_of_two, Base::twice;
  using typename Base::Pair;

  static constexpr int kValueBytes = kBlockN * kBlockK * kBits / 8, kScales = kBlockN * kGroups;
  static constexpr int kDataBytes = kValueBytes + kScales * kBits / 8;
  static constexpr int kWeightBytes = kDataBytes + kScales * 2;  // with 16-bit scales
  static constexpr int kBlockBytes = kDataBytes + kScales * 4;   // with room for FP32 ones

  template <class Copy>
  __device__ static void fetch(const Params& p, const WeightBlock& at, int offset, Copy& copy) {
    const int scale_bytes = p.args.w_scale_dtype == QGEMM_FP32 ? 4 : 2;
    copy.piece(offset, kDataBytes, p.args.w, at.index(p));
    copy.piece(offset + kDataBytes, kScales * scale_bytes, p.args.w_scale.data, at.index(p));
  }

  // A pair has a half for each of a thread's channels. A scale of another dtype than the
  // activations' is the sum of two pairs, so that it is not rounded before the weight is.
  struct Packed : Words<kBits> {
    uint32_t zero_points;
    Pair scales[kGroups], rests[kGroups];
  };

  __device__ __forceinline__ static Packed read_slab(const Operands& in, int slab) {
    using ZeroPoints = cute::uint_bit_t<2 * kGroups * kBits>;
    Packed packed = {{in, slab}, of_quad<ZeroPoints>(in, slab, kValueBytes)};
    if (in.scale_dtype == Mma::kDtype) {
      const auto scales = of_quad<OfGroups<Pair>>(in, slab, kDataBytes);
#pragma unroll
      for (int g = 0; g < kGroups; ++g)
        packed.scales[g] = __hmul2_rn(scales.of[g], power_of_two(kShift));
    } else if (in.scale_dtype == QGEMM_FP32) {
      split(of_quad<OfGroups<float2>>(in, slab, kDataBytes), packed);
    } else {
      using OtherPair = std::conditional_t<kFp16, nv_bfloat162, half2>;
      split(of_quad<OfGroups<OtherPair>>(in, slab, kDataBytes), packed);
    }
    return packed;
  }

  __device__ __forceinline__ static void decode(const Operands& in, const Packed& packed, int line,
                                                Fragments& out) {
    in.scale_dtype == Mma::kDtype ? decode<false>(packed, line, out)
                                  : decode<true>(packed, line, out);
  }

 private:
  // No bf16 is large enough to bring a subnormal all the way to 1. In fp16 the same factor keeps
  // small scales normal.
  static constexpr int kShift = 6;

  template <class T>
  struct alignas(std::min<int>(sizeof(T) * kGroups, 16)) OfGroups {
    T of[kGroups];
  };

  template <class Scales>
  __device__ __forceinline__ static void split(const Scales& scales, Packed& packed) {
#pragma unroll
    for (int g = 0; g < kGroups; ++g) {
      const float x = float(scales.of[g].x) * (1 << kShift),
                  y = float(scales.of[g].y) * (1 << kShift);
      const Pair first = packed.scales[g] = Base::round_to_pair(x, y);
      packed.rests[g] = Base::round_to_pair(x - float(first.x), y - float(first.y));
    }
  }

  // The two values of channel h in the low bytes of a word's halves, or for int8 in the bytes h.
  __device__ static Pair field(uint32_t word, int h) {
    constexpr uint32_t kAnchor = kFp16 ? 0x64006400 : 0;
    if (kBits == 8) return as_pair(permute(word, kAnchor, h ? 0x5351 : 0x5250));
    return as_pair(mask_and_set(word, 0x000f000f << 4 * h, kAnchor));
  }

  // What brings a step of that field to 2^-kShift.
  __device__ static Pair factor(int h) {
    return power_of_two((kFp16 ? 0 : 133) - kShift - (kBits == 4 ? 4 * h : 0));
  }

  template <bool kHasRests>
  __device__ __forceinline__ static void decode(const Packed& packed, int line, Fragments& out) {
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const int step = 4 * line + i / 4, j = i / 2 % 2, h = i % 2, g = step * kGroups / Mma::kSteps;
      const uint32_t values = kBits == 8 ? packed.words[2 * step + j] : packed.words[step] >> 8 * j;
      const uint32_t zero_points = permute(packed.zero_points, 0, kBits == 8 ? 0x1010 : 0x0101 * g);
      const Pair offset = __hmul2_rn(field(zero_points, h), __hneg2(factor(h)));
      const Pair steps = __hfma2(field(values, h), factor(h), offset);
      const Pair scale = twice(packed.scales[g], h);
      out[i / 4][i % 4] =
          as_bits(kHasRests ? __hfma2(steps, scale, __hmul2_rn(steps, twice(packed.rests[g], h)))
                            : __hmul2_rn(steps, scale));
    }
  }
};

}  // namespace qgemm
