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
  // Half an SM has no room for three stages of a short tile.
  static const Variants variants = in_both_dtypes("w8a16", [](auto mma, const std::string& name) {
    using Format = W8a16<decltype(mma)>;
    return few_rows_variants<typename Format::Strips>(name, "w8a16") +
           narrow_tiles<Format, kRows.narrow>(name, "w8a16") +
           large_tiles<Format, kRows>(name, "w8a16");
  });
  return variants;
}

}  // namespace qgemm
