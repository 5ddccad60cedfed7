// qgemm_moe: the mixture of experts in a static graph.
#include "moe.h"

namespace qgemm::ops {
namespace {

std::vector<Tensor> moe_kernel(const Tensor& x, const Tensor& x_scale, const Tensor& ids,
                               const Tensor& weights, const Tensor& counts, const Tensor& gate_up,
                               const Tensor& gate_up_meta, const Tensor& gate_up_scale,
                               const Tensor& gate_up_bias, const Tensor& down,
                               const Tensor& down_meta, const Tensor& down_scale,
                               const Tensor& down_bias, const std::string& options) {
  const WeightTensors first{gate_up, gate_up_meta, gate_up_scale, gate_up_bias};
  const WeightTensors second{down, down_meta, down_scale, down_bias};
  return {moe({MoeOptions(options), x, x_scale, ids, weights, counts, first, second})};
}

std::vector<std::string> inputs() {
  using paddle::Optional;
  // clang-format off
  return {"x", Optional("x_scale"), Optional("topk_ids"), Optional("topk_weights"), Optional("counts"),
          "gate_up", Optional("gate_up_meta"), "gate_up_scale", Optional("gate_up_bias"),
          "down", Optional("down_meta"), "down_scale", Optional("down_bias")};
  // clang-format on
}

constexpr int kCountsInput = 4;

MoeOptions options_in(const std::vector<paddle::any>& attributes) {
  return MoeOptions(paddle::any_cast<const std::string&>(attributes[0]));
}

std::vector<Shape> infer_shape(const std::vector<Shape>& inputs,
                               const std::vector<std::vector<Shape>>&,
                               const std::vector<paddle::any>& attributes) {
  return {output_shape(inputs[0], options_in(attributes))};
}

std::vector<DataType> infer_dtype(const std::vector<DataType>& inputs,
                                  const std::vector<std::vector<DataType>>&,
                                  const std::vector<paddle::any>& attributes) {
  const bool masked = inputs[kCountsInput] != DataType::UNDEFINED;
  return {output_dtype(inputs[0], masked, options_in(attributes))};
}

}  // namespace
}  // namespace qgemm::ops

PD_BUILD_OP(qgemm_moe)
    .Inputs(qgemm::ops::inputs())
    .Attrs({"options: std::string"})
    .Outputs({"out"})
    .SetKernelFn(PD_KERNEL(qgemm::ops::moe_kernel))
    .SetInferShapeFn(qgemm::ops::infer_shape)
    .SetInferDtypeFn(qgemm::ops::infer_dtype);
