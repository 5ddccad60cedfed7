// Row-major block scales, turned column-major by a launch of their own.
#pragma once

#include "qgemm.h"

namespace qgemm {

// What the turned scales take; 0 if they would save less time than the launch costs.
int64_t scale_column_bytes(const qgemm_matmul_args& args);

// Returns the scales in `columns`.
qgemm_scales make_scale_columns(const qgemm_matmul_args& args, float* columns, void* stream);

}  // namespace qgemm
