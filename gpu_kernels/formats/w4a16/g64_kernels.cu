// w4a16 in groups of 64.
#include "formats/integers.cuh"

namespace qgemm {
namespace {

template <class Mma>
struct W4a16G64 : Integers<Mma, 4, 2> {};

constexpr TileRows kRows = {.narrow = 48, .tall = 208, .wide = 160};

}  // namespace

template <>
const Variants& compiled_variants<QGEMM_W4A16_G64>() {
  static const Variants variants = weight_only_variants<W4a16G64, kRows>("w4a16_g64");
  return variants;
}

}  // namespace qgemm
