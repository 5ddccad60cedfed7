// The arguments of an operator that quantizes, and their translation to the C interface.
#pragma once

#include "checks.h"
#include "qgemm_quantize.h"

namespace qgemm::ops {

qgemm_granularity parse_granularity(const std::string& granularity);

// The shapes of q and scale. A length of -1, unknown until run time, stays so.
std::vector<Shape> quantized_shapes(const Shape& x, qgemm_granularity granularity,
                                    bool column_major);

// Checks x and counts, and fills in the sizes and the scales' strides. Unless counts or the
// scales' order tell the leading axes apart, all rows are one expert's.
qgemm_quantize_args describe_input(const Tensor& x, const Tensor& counts,
                                   qgemm_granularity granularity, bool column_major);

// Checks q and scale against what describe_input found, and points `args` at them.
void set_outputs(qgemm_quantize_args& args, const Tensor& q, const Tensor& scale, const Tensor& x);

}  // namespace qgemm::ops
