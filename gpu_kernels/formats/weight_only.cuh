// The formats that multiply 16-bit activations. Each is compiled for bf16 and for fp16.
#pragma once

#include "formats/decoding.cuh"

namespace qgemm {

template <class Mma_>
struct WeightOnly : FormatDefaults {
  using Mma = Mma_;
  using Pair = typename Mma::Pair;
  static constexpr Activations kActivations = Activations::k16Bit;
  static constexpr bool kFp16 = Mma::kDtype == QGEMM_FP16;

  static bool serves(const Problem& problem) { return problem.fp16 == kFp16; }
  static void describe(Params&) {}

  using Loop = DecodeBesideTensorCore;

  __device__ static Pair as_pair(uint32_t bits) { return reinterpret_cast<const Pair&>(bits); }
  __device__ static uint32_t as_bits(Pair pair) { return reinterpret_cast<const uint32_t&>(pair); }

  // An instruction can read one half of a register twice, so this costs nothing.
  __device__ static Pair twice(Pair pair, int half) {
    return half ? Pair(pair.y, pair.y) : Pair(pair.x, pair.x);
  }

  // 2^exponent in both halves.
  __device__ static Pair power_of_two(int exponent) {
    return as_pair(0x00010001u * (kFp16 ? (exponent + 15) << 10 : (exponent + 127) << 7));
  }

  __device__ static Pair round_to_pair(float low, float high) {
    return as_pair(round_pair<kFp16>(low, high));
  }
};

// The most tokens that a format's registers and shared memory allow in each shape of tile.
struct TileRows {
  int narrow;  // 128 channels, with two CTAs on an SM
  int tall;    // 128 channels
  int wide;    // 256 channels
};

template <template <class> class Format, const TileRows& kRows>
Variants weight_only_variants(const std::string& format) {
  Variants variants;
  const auto add = [&](auto mma, const std::string& name) {
    using Plain = Format<decltype(mma)>;
    const std::string narrow = format + " narrow", wide = format + " wide";
    variants.insert(variants.end(),
                    {
                        instantiate<Plain, 128, kRows.narrow, 2>(name + " narrow", narrow),
                        instantiate<Plain, 128, kRows.tall, 1>(name + " tall", format + " tall"),
                        instantiate<Plain, 256, kRows.wide, 1>(name + " wide", wide),
                        instantiate<Gated<Plain>, 256, kRows.wide, 1>(name + " gated wide", wide),
                        instantiate<BySlot<Plain>, 128, 16, 2>(name + " by slot", narrow),
                    });
  };
  add(Bf16Mma{}, format);
  add(Fp16Mma{}, format + " fp16");
  return variants;
}

}  // namespace qgemm
