// int8 with a scale and a zero point for each 128 along K.
#include "formats/integers.cuh"

namespace qgemm {
namespace {

template <class Mma>
struct W8a16 : Integers<Mma, 8, 1> {};

constexpr TileRows kRows = {.narrow = 48, .tall = 192, .wide = 128};

}  // namespace

template <>
const Variants& compiled_variants<QGEMM_W8A16>() {
  static const Variants variants = weight_only_variants<W8a16, kRows>("w8a16");
  return variants;
}

}  // namespace qgemm
