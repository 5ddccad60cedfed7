// What the C interface refuses of a GEMM's arguments.
#pragma once

#include "qgemm.h"

namespace qgemm {

inline bool aligned(const void* data, int64_t pitch = 0) {
  return data && (reinterpret_cast<uintptr_t>(data) | pitch) % QGEMM_ALIGNMENT == 0;
}

inline bool is_dtype(qgemm_dtype dtype) { return dtype >= QGEMM_BF16 && dtype <= QGEMM_FP32; }

// The kernels multiply a row stride in 32 bits.
inline bool has_short_rows(const qgemm_scales& scales) {
  return scales.row_stride == static_cast<int32_t>(scales.row_stride);
}

// All that a plan depends on. It follows no pointer.
void check_sizes(const qgemm_matmul_args& args);

// The rest, for a GEMM that has any output.
void check_operands(const qgemm_matmul_args& args);

void check_weight(const qgemm_projection& weight, int n, int k);

void check_wish(const qgemm_plan& wish);

}  // namespace qgemm
