// qgemm_linear: the linear layer in a static graph.
#include "linear.h"

namespace qgemm::ops {
namespace {

std::vector<Tensor> linear_kernel(const Tensor& x, const Tensor& w, const Tensor& w_meta,
                                  const Tensor& w_scale, const Tensor& bias,
                                  const std::string& options) {
  return {linear({LinearOptions(options), x, {w, w_meta, w_scale, bias}})};
}

std::vector<Shape> infer_shape(const std::vector<Shape>& inputs,
                               const std::vector<std::vector<Shape>>&,
                               const std::vector<paddle::any>& attributes) {
  return {
      output_shape(inputs[0], LinearOptions(paddle::any_cast<const std::string&>(attributes[0])))};
}

std::vector<DataType> infer_dtype(const std::vector<DataType>& inputs,
                                  const std::vector<std::vector<DataType>>&,
                                  const std::vector<paddle::any>&) {
  return {inputs[0]};
}

}  // namespace
}  // namespace qgemm::ops

PD_BUILD_OP(qgemm_linear)
    .Inputs({"x", "w", paddle::Optional("w_meta"), "w_scale", paddle::Optional("bias")})
    .Attrs({"options: std::string"})
    .Outputs({"out"})
    .SetKernelFn(PD_KERNEL(qgemm::ops::linear_kernel))
    .SetInferShapeFn(qgemm::ops::infer_shape)
    .SetInferDtypeFn(qgemm::ops::infer_dtype);
