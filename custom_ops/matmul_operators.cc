// qgemm_matmul and its in-place twin: the GEMM in a static graph.
#include "matmul.h"

namespace qgemm::ops {
namespace {

std::vector<Tensor> matmul_kernel(const Tensor& x, const Tensor& x_scale, const Tensor& w,
                                  const Tensor& w_meta, const Tensor& w_scale, const Tensor& groups,
                                  const Tensor& span_sizes, const Tensor& bias,
                                  const std::string& options) {
  return {
      matmul({MatmulOptions(options), x, x_scale, w, w_meta, w_scale, groups, span_sizes, bias})};
}

void matmul_out_kernel(const Tensor& x, const Tensor& x_scale, const Tensor& w,
                       const Tensor& w_meta, const Tensor& w_scale, const Tensor& groups,
                       const Tensor& span_sizes, const Tensor& bias, Tensor& out,
                       const std::string& options) {
  matmul_into(out,
              {MatmulOptions(options), x, x_scale, w, w_meta, w_scale, groups, span_sizes, bias});
}

std::vector<std::string> inputs(std::initializer_list<std::string> more = {}) {
  using paddle::Optional;
  std::vector<std::string> names = {"x",
                                    Optional("x_scale"),
                                    "w",
                                    Optional("w_meta"),
                                    "w_scale",
                                    Optional("groups"),
                                    Optional("span_sizes"),
                                    Optional("bias")};
  names.insert(names.end(), more);
  return names;
}

MatmulOptions options_in(const std::vector<paddle::any>& attributes) {
  return MatmulOptions(paddle::any_cast<const std::string&>(attributes[0]));
}

std::vector<Shape> infer_shape(const std::vector<Shape>& inputs,
                               const std::vector<std::vector<Shape>>&,
                               const std::vector<paddle::any>& attributes) {
  return {output_shape(inputs[0], options_in(attributes))};
}

std::vector<DataType> infer_dtype(const std::vector<DataType>&,
                                  const std::vector<std::vector<DataType>>&,
                                  const std::vector<paddle::any>& attributes) {
  return {output_dtype(options_in(attributes))};
}

}  // namespace
}  // namespace qgemm::ops

PD_BUILD_OP(qgemm_matmul)
    .Inputs(qgemm::ops::inputs())
    .Attrs({"options: std::string"})
    .Outputs({"y"})
    .SetKernelFn(PD_KERNEL(qgemm::ops::matmul_kernel))
    .SetInferShapeFn(qgemm::ops::infer_shape)
    .SetInferDtypeFn(qgemm::ops::infer_dtype);

// Paddle infers an in-place output from its input.
PD_BUILD_OP(qgemm_matmul_out)
    .Inputs(qgemm::ops::inputs({"out"}))
    .Attrs({"options: std::string"})
    .Outputs({"y"})
    .SetInplaceMap({{"out", "y"}})
    .SetKernelFn(PD_KERNEL(qgemm::ops::matmul_out_kernel));
