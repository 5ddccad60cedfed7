// Each format's values and scales as qgemm_pack.h has them. It is plain C++, so the operator reads
// the same table.
#pragma once

#include "formats/table.h"

namespace qgemm::pack {

enum class Values { kE4m3, kIntegers, kE2m1Pairs };

struct Unpacked {
  Values values;
  int scale_rows, scale_columns;  // the weights that share a scale; 0 columns are the whole row
  bool zeros = false, global_scales = false;

  constexpr int values_per_byte() const { return values == Values::kE2m1Pairs ? 2 : 1; }
};

constexpr Unpacked unpacked_of(qgemm_format format) {
  switch (format) {
    case QGEMM_SPARSE_FP8:
    case QGEMM_FP8:
      return {Values::kE4m3, 1, 0};
    case QGEMM_BLOCK_FP8:
      return {Values::kE4m3, 128, 128};
    case QGEMM_W4A8:
    case QGEMM_W4A8_SGLANG:
      return {Values::kIntegers, 1, 128};
    case QGEMM_MXFP4:
      return {Values::kE2m1Pairs, 1, 32};
    case QGEMM_W4A16:
    case QGEMM_W8A16:
      return {Values::kIntegers, 1, 128, true};
    case QGEMM_W4A16_G64:
      return {Values::kIntegers, 1, 64, true};
    case QGEMM_W4A16_G32:
      return {Values::kIntegers, 1, 32, true};
    case QGEMM_NVFP4:
      return {Values::kE2m1Pairs, 1, 16, false, true};
  }
  return {};
}

}  // namespace qgemm::pack
