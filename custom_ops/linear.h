// Runs a linear layer where its tensors are. Static graphs and eager calls both come here.
#pragma once

#include "checks.h"
#include "weight.h"

namespace qgemm::ops {

// The operator's attribute, with its defaults. options.h describes the text.
struct LinearOptions {
  explicit LinearOptions(std::string_view text);

  std::string_view format;
  int32_t n = 0, k = 0;
  int32_t fast_sum = 0, batch_invariant = 0;
  int32_t max_sms = 0;  // 0 is all of them
};

constexpr WeightNames kLinearNames = {"w", "w_meta", "w_scale", "bias"};

// An input that was not given is undefined.
struct LinearCall : LinearOptions {
  const Tensor& x;
  const WeightTensors weight;
};

Tensor linear(const LinearCall& call);

Shape output_shape(Shape x, const LinearOptions& options);

}  // namespace qgemm::ops
