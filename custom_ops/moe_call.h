// The arguments of a mixture of experts, and their translation to the C interface.
#pragma once

#include "checks.h"
#include "qgemm_moe.h"
#include "weight.h"

namespace qgemm::ops {

// The operator's attribute, with its defaults. options.h describes the text.
struct MoeOptions {
  explicit MoeOptions(std::string_view text);

  std::string_view gate_up_format, down_format;
  int32_t hidden = 0, inner = 0;
  int32_t first_expert = 0;
  int32_t total_experts = 0;  // that the router chooses among; 0 ends them with those held here
  std::string_view activation = "swiglu";
  float limit = 0;  // 0 is none
  int32_t fast_sum = 0, batch_invariant = 0;
  int32_t max_sms = 0;         // 0 is all of them
  std::string_view out_dtype;  // empty is x's, if the result can have it, or else bfloat16
  int32_t expected_rows = 0;   // with counts; 0 is no hint
};

constexpr WeightNames kGateUpNames = {"gate_up", "gate_up_meta", "gate_up_scale", "gate_up_bias"};
constexpr WeightNames kDownNames = {"down", "down_meta", "down_scale", "down_bias"};

// An input that was not given is undefined. A call has either ids and weights, or counts.
struct MoeCall : MoeOptions {
  const Tensor &x, &x_scale, &ids, &weights, &counts;
  const WeightTensors gate_up, down;
};

// Fills in all but the output and the workspace, once sure that every read stays inside a tensor.
qgemm_moe_args checked_args(const MoeCall& call);

}  // namespace qgemm::ops
