// int4 with a scale and a zero point for each 128 along K.
#include "formats/integers.cuh"

namespace qgemm {
namespace {

template <class Mma>
struct W4a16 : Integers<Mma, 4, 1> {};

constexpr TileRows kRows = {.narrow = 48, .tall = 208, .wide = 160};

}  // namespace

template <>
const Variants& compiled_variants<QGEMM_W4A16>() {
  static const Variants variants = weight_only_variants<W4a16, kRows>("w4a16");
  return variants;
}

}  // namespace qgemm
