// int4 with a scale and a zero point for each 128 along K.
#include "formats/integers.cuh"

namespace qgemm {
namespace {

template <class Mma>
struct W4a16 : Integers<Mma, 4, 1> {};

template <class Mma>
struct Unscaled : IntegerLayout<Mma, 4, 1> {
  using Layout = IntegerLayout<Mma, 4, 1>;
  using Packed = typename Layout::Values;

  __device__ __forceinline__ static Packed read_line(const Operands& in, int slab, int line) {
    return Layout::read_values(in, slab, line);
  }

  __device__ __forceinline__ static void decode(const Packed& packed, Fragments& out) {
    Layout::decode_unscaled(packed, out);
  }
};

// A few tokens have fewer sums than a K block has weights, so there its product is scaled instead.
// That rounds no weight, and so gives other bits than the larger tiles do.
template <class Mma>
struct ScaledSums : BothLines<Unscaled<Mma>> {
  using Layout = IntegerLayout<Mma, 4, 1>;

  static bool serves(const Problem& problem) {
    return !problem.batch_invariant && Layout::serves(problem);
  }

  using Loop = AccumulateInRegisters;

  template <int kSlabs, int>
  struct Scales {
    uint2 stored[kSlabs];
    qgemm_dtype dtype;

    __device__ __forceinline__ Scales(const Params&, const Operands& in) : dtype(in.scale_dtype) {
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab)
        stored[slab] = Layout::read_any_scales(in, slab, 0).of[0];
    }

    __device__ __forceinline__ auto factors() const {
      float2 scales[kSlabs];
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab)
        scales[slab] = Layout::as_floats(stored[slab], dtype);
      return [=](int slab, int i) { return i / 2 % 2 ? scales[slab].y : scales[slab].x; };
    }
  };
};

constexpr TileRows kRows = {.narrow = 48, .tall = 208, .wide = 160};

}  // namespace

template <>
const Variants& compiled_variants<QGEMM_W4A16>() {
  static const Variants variants = in_both_dtypes("w4a16", [](auto mma, const std::string& name) {
    using Mma = decltype(mma);
    Variants variants = few_rows_variants<typename W4a16<Mma>::Strips>(name, "w4a16") +
                        narrow_tiles<W4a16<Mma>, kRows.narrow>(name, "w4a16") +
                        large_tiles<W4a16<Mma>, kRows>(name, "w4a16");
    if constexpr (!kCuda12) {
      variants = variants + narrow_tiles<ScaledSums<Mma>, 32>(name + " sums", "w4a16 sums") +
                 short_tiles<ScaledSums<Mma>>(name + " sums", "w4a16 sums");
    }
    return variants;
  });
  return variants;
}

}  // namespace qgemm
