// w4a16 in groups of 32.
#include "formats/integers.cuh"

namespace qgemm {
namespace {

template <class Mma>
struct W4a16G32 : Integers<Mma, 4, 4> {};

constexpr TileRows kRows = {.narrow = 48, .tall = 208, .wide = 160};

}  // namespace

template <>
const Variants& compiled_variants<QGEMM_W4A16_G32>() {
  static const Variants variants = weight_only_variants<W4a16G32, kRows>("w4a16_g32");
  return variants;
}

}  // namespace qgemm
