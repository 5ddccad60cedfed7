// Runs a GEMM where its tensors are. Static graphs and eager calls both come here.
#pragma once

#include "matmul_call.h"

namespace qgemm::ops {

Tensor matmul(const MatmulCall& call);
void matmul_into(const Tensor& out, const MatmulCall& call);

DataType output_dtype(const MatmulOptions& options);
Shape output_shape(Shape x, const MatmulOptions& options);

}  // namespace qgemm::ops
