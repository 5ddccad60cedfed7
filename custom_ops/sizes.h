#pragma once

#include <cstdint>

namespace qgemm {

// The edge of a weight tile, and the length along K that a block or group scale covers.
constexpr int64_t kBlock = 128;

constexpr int64_t ceil_div(int64_t value, int64_t step) { return (value + step - 1) / step; }
constexpr int64_t round_up(int64_t value, int64_t step) { return ceil_div(value, step) * step; }

}  // namespace qgemm
