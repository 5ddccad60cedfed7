// Unsigned integers u with a zero point z and a scale s for each group: w = (u - z) s.
//
// A block is words of values, [slab, part of K, thread, 16 bytes], and then zero points, [slab,
// thread / 4, group]. Its scales are [slab, thread / 4, group, channel].
//
// A value needs no conversion. In the low byte of a bf16 it is a subnormal number, in proportion to
// u; and in that of 1024 in fp16 it is 1024 + u. One FMA then gives u - z times a power of two, as
// these FMAs keep subnormals, and the product with the scale is the only rounding.
// https://docs.nvidia.com/cuda/parallel-thread-execution/#half-precision-floating-point-instructions-fma
#pragma once

#include "formats/weight_only.cuh"

namespace qgemm {

// The bytes, and the way from them to u - z. The structs after it apply the scales.
template <class Mma, int kBits, int kGroups>
struct IntegerLayout : WeightOnly<Mma> {
  using Base = WeightOnly<Mma>;
  using Base::as_bits, Base::as_pair, Base::kFp16, Base::power_of_two, Base::twice;
  using typename Base::Pair;

  static constexpr int kValueBytes = kBlockN * kBlockK * kBits / 8, kScales = kBlockN * kGroups;
  static constexpr int kDataBytes = kValueBytes + kScales * kBits / 8;
  static constexpr int kWeightBytes = kDataBytes + kScales * 2;  // with 16-bit scales
  static constexpr int kBlockBytes = kDataBytes + kScales * 4;   // with room for FP32 ones
  static constexpr int kLineGroups = ceil_div(kGroups, 2);       // that a line of K meets

  // No bf16 is large enough to bring a subnormal all the way to 1, so the epilogue does the rest.
  static constexpr int kLeastShift = kFp16 ? 0 : 6;
  static constexpr float kDecodingScale = 1 << kLeastShift;

  template <class Copy>
  __device__ static void fetch(const CommonParams& p, const WeightBlock& at, int offset,
                               Copy& copy) {
    const int scale_bytes = p.args.w_scale_dtype == QGEMM_FP32 ? 4 : 2;
    copy.piece(offset, kDataBytes, p.args.w, at.index(p));
    copy.piece(offset + kDataBytes, kScales * scale_bytes, p.args.w_scale.data, at.index(p));
  }

  struct Values : Words<kBits / 4, kBits / 2> {
    uint32_t zero_points;
  };

  template <class Source>
  __device__ __forceinline__ static Values read_values(const Source& in, int slab, int line) {
    using ZeroPoints = cute::uint_bit_t<2 * kLineGroups * kBits>;
    return {{in, slab, line * kBits / 4}, of_line<ZeroPoints>(in, slab, line, kValueBytes)};
  }

  template <class T>
  struct alignas(sizeof(T) * kLineGroups) OfGroups {
    T of[kLineGroups];
  };

  // Of a thread's two channels: a word for each group, or two if they are FP32.
  template <class Words>
  __device__ __forceinline__ static OfGroups<Words> read_scales(const Operands& in, int slab,
                                                                int line) {
    return of_line<OfGroups<Words>>(in, slab, line, kDataBytes);
  }

  __device__ __forceinline__ static OfGroups<uint2> read_any_scales(const Operands& in, int slab,
                                                                    int line) {
    if (in.scale_dtype == QGEMM_FP32) return read_scales<uint2>(in, slab, line);
    const auto pairs = read_scales<uint32_t>(in, slab, line);
    OfGroups<uint2> scales;
#pragma unroll
    for (int g = 0; g < kLineGroups; ++g) scales.of[g] = {pairs.of[g], 0};
    return scales;
  }

  __device__ __forceinline__ static float2 as_floats(uint2 scales, qgemm_dtype dtype) {
    if (dtype == QGEMM_FP32) return {__uint_as_float(scales.x), __uint_as_float(scales.y)};
    if (dtype == QGEMM_FP16) return __half22float2(reinterpret_cast<half2&>(scales.x));
    return {__uint_as_float(scales.x << 16), __uint_as_float(scales.x & 0xffff0000)};
  }

  // Sets each pair of the line's group g to scale((u - z) / 2^kShift, h), where h is its channel.
  template <int kShift, class Scale>
  __device__ __forceinline__ static void decode_group(const Values& values, int g, Fragments& out,
                                                      Scale scale) {
    const Pair zero_points = as_pair(
        kBits == 8 ? permute(values.zero_points, kAnchor, 0x5150)
                   : mask_and_set(permute(values.zero_points, 0, 0x0101 * g), 0x00f0000f, kAnchor));
    const Pair offsets =
        __hmul2_rn(zero_points, Pair(factor(0, kShift, -1).x, factor(1, kShift, -1).x));
    constexpr int kPairs = 16 / kLineGroups;
#pragma unroll
    for (int i = g * kPairs; i < (g + 1) * kPairs; ++i) {
      const int h = i % 2;
      const Pair anchored =
          as_pair(kBits == 8 ? permute(values.words[i / 2], kAnchor, h ? 0x5351 : 0x5250)
                             : mask_and_set(values.words[i / 4] >> i / 2 % 2 * 8,
                                            0x000f000f << 4 * h, kAnchor));
      out[i / 4][i % 4] =
          as_bits(scale(__hfma2(anchored, factor(h, kShift), twice(offsets, h)), h));
    }
  }

  // For a loop that scales the sums.
  __device__ __forceinline__ static void decode_unscaled(const Values& values, Fragments& out) {
#pragma unroll
    for (int g = 0; g < kLineGroups; ++g)
      decode_group<kLeastShift>(values, g, out, [](Pair steps, int) { return steps; });
  }

 private:
  static constexpr uint32_t kAnchor = kFp16 ? 0x64006400 : 0;

  // What brings a step of channel h to 2^-shift. The second's nibbles stay in the high place.
  __device__ static Pair factor(int h, int shift, int sign = 1) {
    return power_of_two((kFp16 ? 0 : 133) - shift - (kBits == 4 ? 4 * h : 0), sign);
  }

  template <class T, class Source>
  __device__ __forceinline__ static T of_line(const Source& in, int slab, int line, int offset) {
    constexpr int kCount = kGroups / kLineGroups;
    return of_quad<T, kCount>(in, slab, offset, line % kCount);
  }
};

// A few tokens have fewer sums than a group has weights, so the sums are scaled instead.
template <class Layout, int kGroups_>
struct IntegerStrips : FewRows<Layout> {
  static constexpr Order kOrder = Order::kFragments;
  static constexpr int kGroups = kGroups_;

  // Those of a lane's two channels fill one of these, or two if they are FP32.
  struct alignas(4 * kGroups) ScaleWords {
    uint32_t of[kGroups];
  };

  struct Weights {
    typename Layout::Values lines[2];
    ScaleWords scales[2];
    qgemm_dtype scale_dtype;
  };

  __device__ __forceinline__ static Weights load(const CommonParams& p, const Strip& at) {
    const PackedStrip<Layout> in(p, at);
    Weights weights = {{Layout::read_values(in, 0, 0), Layout::read_values(in, 0, 1)}};
    const bool wide = (weights.scale_dtype = in.scale_dtype) == QGEMM_FP32;
    const unsigned first = (in.half(0) * 32 + in.thread() / 4) << wide;
    weights.scales[0] = in.template read<ScaleWords>(0, Layout::kDataBytes, first);
    if (wide)
      weights.scales[1] =
          in.template read<ScaleWords>(0, Layout::kDataBytes + sizeof(ScaleWords), first);
    return weights;
  }

  __device__ __forceinline__ static void decode(const Weights& weights, int line,
                                                const typename Layout::Table&, Fragments& out) {
    Layout::decode_unscaled(weights.lines[line], out);
  }

  __device__ __forceinline__ static void read_scales(const Weights& weights,
                                                     float2 (&scales)[kGroups]) {
    const auto word = [&](int i) { return weights.scales[i / kGroups].of[i % kGroups]; };
    const auto as = [&](qgemm_dtype dtype) {
#pragma unroll
      for (int g = 0; g < kGroups; ++g)
        scales[g] =
            Layout::as_floats({word(dtype == QGEMM_FP32 ? 2 * g : g), word(2 * g + 1)}, dtype);
    };
    weights.scale_dtype == QGEMM_BF16   ? as(QGEMM_BF16)
    : weights.scale_dtype == QGEMM_FP16 ? as(QGEMM_FP16)
                                        : as(QGEMM_FP32);
  }
};

// The scales are applied to the weights, in one of two ways that agree where both can be taken.
template <class Mma, int kBits, int kGroups>
struct Integers : IntegerLayout<Mma, kBits, kGroups> {
  using Layout = IntegerLayout<Mma, kBits, kGroups>;
  using Layout::as_pair, Layout::kFp16, Layout::kLineGroups, Layout::twice;
  using typename Layout::Pair;

  // For scales of the activations' dtype.
  struct OwnScales : Layout {
    struct Packed : Layout::Values {
      typename Layout::template OfGroups<uint32_t> scales;
    };

    __device__ __forceinline__ static Packed read_line(const Operands& in, int slab, int line) {
      return {Layout::read_values(in, slab, line),
              Layout::template read_scales<uint32_t>(in, slab, line)};
    }

    __device__ __forceinline__ static void decode(const Packed& packed, Fragments& out) {
#pragma unroll
      for (int g = 0; g < kLineGroups; ++g) {
        const Pair scales = as_pair(packed.scales.of[g]);
        Layout::template decode_group<Layout::kLeastShift>(
            packed, g, out, [&](Pair steps, int h) { return __hmul2_rn(steps, twice(scales, h)); });
      }
    }
  };

  // Any other scale is the sum of two terms, so that it is not rounded before the weight is.
  struct OtherScales : Layout {
    // This keeps small scales from being subnormal in fp16.
    static constexpr int kScaleShift = kFp16 ? 6 : 0;

    struct Packed : Layout::Values {
      typename Layout::template OfGroups<uint2> scales;
      bool wide_scales;
    };

    __device__ __forceinline__ static Packed read_line(const Operands& in, int slab, int line) {
      return {Layout::read_values(in, slab, line), Layout::read_any_scales(in, slab, line),
              in.scale_dtype == QGEMM_FP32};
    }

    __device__ __forceinline__ static void decode(const Packed& packed, Fragments& out) {
      constexpr qgemm_dtype kOther = kFp16 ? QGEMM_BF16 : QGEMM_FP16;
#pragma unroll
      for (int g = 0; g < kLineGroups; ++g) {
        float2 scales =
            Layout::as_floats(packed.scales.of[g], packed.wide_scales ? QGEMM_FP32 : kOther);
        scales.x *= 1 << kScaleShift, scales.y *= 1 << kScaleShift;
        const uint32_t first = round_pair<kFp16>(scales.x, scales.y);
        const float2 taken = Layout::as_floats({first}, Mma::kDtype);
        const Pair rest = as_pair(round_pair<kFp16>(scales.x - taken.x, scales.y - taken.y));
        Layout::template decode_group<Layout::kLeastShift + kScaleShift>(
            packed, g, out, [&](Pair steps, int h) {
              return __hfma2(steps, twice(as_pair(first), h), __hmul2_rn(steps, twice(rest, h)));
            });
      }
    }
  };

  using Strips = IntegerStrips<Layout, kGroups>;

  // Each has a loop of its own, as a branch in the decoding would cost a quarter of its time.
  struct Loop {
    template <class, int kSlabs, int kWidth, class Feed, class Accumulators>
    __device__ __forceinline__ static void run(const Params& p, Feed& feed, Accumulators& acc) {
      if (p.args.w_scale_dtype == Mma::kDtype) {
        DecodeLines::run<OwnScales, kSlabs, kWidth>(p, feed, acc);
      } else {
        DecodeLines::run<OtherScales, kSlabs, kWidth>(p, feed, acc);
      }
    }
  };
};

}  // namespace qgemm
