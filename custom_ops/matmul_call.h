// The arguments of a GEMM, and their translation to the C interface.
#pragma once

#include "checks.h"
#include "words.h"

namespace qgemm::ops {

// The operators' one attribute holds these words, as in "fp8 dense 4096 512 bfloat16 rk 1 r 0 0 0".
// Python formats them once for each shape, which is cheaper than passing them one by one.
struct MatmulOptions {
  Words words;

  const std::string_view format = words.next();
  const std::string_view grouping = words.next();
  const int32_t n = words.next_integer("N");
  const int32_t k = words.next_integer("K");
  const std::string_view out_dtype = words.next();
  const std::string_view x_scale_axes = words.next();  // see scales.h
  const int32_t x_scale_rows = words.next_integer("x_scale_rows");
  const std::string_view w_scale_axes = words.next();
  const bool promote = words.next_integer("promote");
  const bool batch_invariant = words.next_integer("batch_invariant");
  const int32_t expected_rows = words.next_integer("expected_rows");
};

// An input that was not given is undefined.
struct MatmulCall : MatmulOptions {
  const Tensor &x, &x_scale, &w, &w_meta, &w_scale, &groups, &span_sizes, &bias;
};

// Fills in all but the output and the workspace, once sure that every read stays inside a tensor.
qgemm_matmul_args checked_args(const MatmulCall& call);

}  // namespace qgemm::ops
