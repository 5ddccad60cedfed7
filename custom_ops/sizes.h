// The sizes that the stored bytes fix, and rounding up to them.
#pragma once

#include <cstdint>

namespace qgemm {

// A weight is packed in blocks of so many channels by so much of K.
constexpr int64_t kBlockN = 128, kBlockK = 128;

// The length along K that one of the activations' 1 x 128 scales covers.
constexpr int64_t kScaleGroup = 128;
static_assert(kScaleGroup == kBlockK, "a GEMM scales each block's product once");

// The rows that one of the activations' 128 x 128 scales covers.
constexpr int64_t kScaleRows = 128;

constexpr int64_t ceil_div(int64_t value, int64_t step) { return (value + step - 1) / step; }
constexpr int64_t round_up(int64_t value, int64_t step) { return ceil_div(value, step) * step; }

}  // namespace qgemm
