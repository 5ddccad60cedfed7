// Runs a mixture of experts where its tensors are. Static graphs and eager calls both come here.
#pragma once

#include "moe_call.h"

namespace qgemm::ops {

Tensor moe(const MoeCall& call);

DataType output_dtype(DataType x, bool masked, const MoeOptions& options);
Shape output_shape(Shape x, const MoeOptions& options);

}  // namespace qgemm::ops
