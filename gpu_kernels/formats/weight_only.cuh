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

  static bool serves(const Problem& problem) { return problem.has_rows_of(Mma::kDtype); }
  static void describe(Params&) {}

  __device__ static Pair as_pair(uint32_t bits) { return reinterpret_cast<const Pair&>(bits); }
  __device__ static uint32_t as_bits(Pair pair) { return reinterpret_cast<const uint32_t&>(pair); }

  // An instruction can read one half of a register twice, so this costs nothing.
  __device__ static Pair twice(Pair pair, int half) {
    return half ? Pair(pair.y, pair.y) : Pair(pair.x, pair.x);
  }

  // In both halves.
  __device__ static Pair power_of_two(int exponent, int sign = 1) {
    const uint32_t bits = kFp16 ? (exponent + 15) << 10 : (exponent + 127) << 7;
    return as_pair(0x00010001 * (sign < 0 ? bits | 0x8000 : bits));
  }
};

// A format that reads and decodes lines of K, as the loops over whole slabs take it.
template <class Format>
struct BothLines : Format {
  struct Lines {
    typename Format::Packed of[2];
  };

  __device__ __forceinline__ static Lines read_slab(const Operands& in, int slab) {
    return {Format::read_line(in, slab, 0), Format::read_line(in, slab, 1)};
  }

  template <int kRows, class Sum>
  __device__ __forceinline__ static void start_product(const Operands& in, int, const Lines& lines,
                                                       Sum& sum, bool adding = false) {
    Fragments fragments[2];
#pragma unroll
    for (int line = 0; line < 2; ++line) {
      Format::decode(lines.of[line], fragments[line]);
      start_decoded_product<typename Format::Mma, kRows>(
          fragments[line], in.token_rows + line * in.token_line_step, sum, adding || line > 0);
    }
  }
};

// The wgmmas of a few tokens are too short to decode beside.
struct DecodeLines {
  template <class Format, int kSlabs, int kWidth, class Feed, class Accumulators>
  __device__ __forceinline__ static void run(const Params& p, Feed& feed, Accumulators& acc) {
    if constexpr (kWidth <= 48) {
      DecodeIntoTensorCore::run<BothLines<Format>, kSlabs, kWidth>(p, feed, acc);
    } else {
      DecodeBesideTensorCore::run<Format, kSlabs, kWidth>(p, feed, acc);
    }
  }
};

// The most tokens that a format's registers and shared memory allow in each shape of tile.
struct TileRows {
  int narrow;  // 128 channels, with two CTAs on an SM
  int tall;    // 128 channels
  int wide;    // 256 channels
};

// A short tile has 256 channels and one chunk of tokens, with two CTAs on an SM.
template <class Format>
Variants short_tiles(const std::string& name, const std::string& like) {
  return {instantiate<Format, 256, kChunkRows, 2>(name + " short", like + " short"),
          instantiate<Gated<Format>, 256, kChunkRows, 2>(name + " gated short", like + " short")};
}

template <class Format, int kRows>
Variants narrow_tiles(const std::string& name, const std::string& like) {
  return {instantiate<Format, 128, kCuda12 ? 32 : kRows, 2>(name + " narrow", like + " narrow"),
          instantiate<BySlot<Format>, 128, kChunkRows, 2>(name + " by slot", like + " narrow")};
}

template <class Format, const TileRows& kRows>
Variants large_tiles(const std::string& name, const std::string& like) {
  constexpr int kWide = kRows.wide - (kCuda12 ? 2 * kChunkRows : 0);
  Variants variants = {
      instantiate<Format, 256, kWide, 1>(name + " wide", like + " wide"),
      instantiate<Gated<Format>, 256, kWide, 1>(name + " gated wide", like + " wide")};
  // It gains a few percent on some shapes, which is not worth a longer build for the rarer dtype.
  if constexpr (!Format::kFp16)
    variants.push_back(instantiate<Format, 128, kRows.tall, 1>(name + " tall", like + " tall"));
  return variants;
}

template <template <class> class Format, const TileRows& kRows>
Variants weight_only_variants(const std::string& like) {
  return in_both_dtypes(like, [&](auto mma, const std::string& name) {
    using OfDtype = Format<decltype(mma)>;
    Variants variants = few_rows_variants<typename OfDtype::Strips>(name, like) +
                        narrow_tiles<OfDtype, kRows.narrow>(name, like);
    if constexpr (!kCuda12) variants = variants + short_tiles<OfDtype>(name, like);
    return variants + large_tiles<OfDtype, kRows>(name, like);
  });
}

}  // namespace qgemm
