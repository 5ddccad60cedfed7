// The arguments of a GEMM, and their translation to the C interface.
#pragma once

#include "checks.h"
#include "weight.h"

namespace qgemm::ops {

// The operators' attribute, with its defaults. options.h describes the text.
struct MatmulOptions {
  explicit MatmulOptions(std::string_view text);

  std::string_view format, grouping = "dense";
  int32_t n = 0, k = 0;
  std::string_view out_dtype = "bfloat16";
  std::string_view x_scale_axes, w_scale_axes;  // as in scales.h
  int32_t x_scale_rows = 1;
  int32_t fast_sum = 0, batch_invariant = 0;
  int32_t expected_rows = 0;
  int32_t max_sms = 0;  // 0 is all of them
};

// An input that was not given is undefined.
struct MatmulCall : MatmulOptions {
  const Tensor &x, &x_scale, &w, &w_meta, &w_scale, &groups, &span_sizes, &bias;

  WeightTensors weight() const { return {w, w_meta, w_scale, bias}; }
};

// Fills in all but the output and the workspace, once sure that every read stays inside a tensor.
qgemm_matmul_args checked_args(const MatmulCall& call);

}  // namespace qgemm::ops
