// qgemm_quantize and its in-place twin: activations to FP8.
#include "cpu/quantize.h"

#include "device.h"
#include "quantize_call.h"

namespace qgemm::ops {
namespace {

void run(const Device& device, qgemm_quantize_args args, const Tensor& x, const Tensor& q,
         const Tensor& scale, bool power_of_two) {
  set_outputs(args, q, scale, x);
  args.power_of_two = power_of_two;

  // Even a tensor with no rows has a dynamic scale to write.
  if (x.numel() == 0 && args.granularity != QGEMM_PER_TENSOR) return;
  if (device.is_cpu()) return cpu::quantize(args);
  Tensor workspace;
  if (args.granularity == QGEMM_PER_TENSOR) {
    workspace = allocate({QGEMM_QUANTIZE_WORKSPACE}, DataType::FLOAT32, x);
    args.workspace = workspace.data<float>();
  }
  device.launch(QGEMM_KERNEL(qgemm_quantize), args);
}

// With a static scale, the scale that comes back is a placeholder.
std::vector<Tensor> quantize(const Tensor& x, const Tensor& static_scale, const Tensor& counts,
                             const std::string& granularity, bool column_major, bool power_of_two) {
  const Device device(x);
  const auto args = describe_input(x, counts, parse_granularity(granularity), column_major);
  require(static_scale.defined() == (args.granularity == QGEMM_STATIC_TENSOR),
          "static_scale goes with granularity 'static', and only with it; got '", granularity, "'");
  const auto shapes = quantized_shapes(x.shape(), args.granularity, column_major);
  const Tensor q = allocate(shapes[0], DataType::FLOAT8_E4M3FN, x);
  const Tensor scale = allocate(shapes[1], DataType::FLOAT32, x);
  run(device, args, x, q, static_scale.defined() ? static_scale : scale, power_of_two);
  return {q, scale};
}

void quantize_out(const Tensor& x, const Tensor& counts, Tensor& q, Tensor& scale,
                  const std::string& granularity, bool column_major, bool power_of_two) {
  const Device device(x);
  run(device, describe_input(x, counts, parse_granularity(granularity), column_major), x, q, scale,
      power_of_two);
}

std::vector<Shape> infer_shape(const Shape& x, const paddle::optional<Shape>&,
                               const paddle::optional<Shape>&, const std::string& granularity,
                               bool column_major, bool) {
  return quantized_shapes(x, parse_granularity(granularity), column_major);
}

std::vector<DataType> infer_dtype(DataType, const paddle::optional<DataType>&,
                                  const paddle::optional<DataType>&) {
  return {DataType::FLOAT8_E4M3FN, DataType::FLOAT32};
}

std::vector<std::string> attributes() {
  return {"granularity: std::string", "column_major: bool", "power_of_two: bool"};
}

}  // namespace
}  // namespace qgemm::ops

PD_BUILD_OP(qgemm_quantize)
    .Inputs({"x", paddle::Optional("static_scale"), paddle::Optional("counts")})
    .Attrs(qgemm::ops::attributes())
    .Outputs({"q", "scale"})
    .SetKernelFn(PD_KERNEL(qgemm::ops::quantize))
    .SetInferShapeFn(PD_INFER_SHAPE(qgemm::ops::infer_shape))
    .SetInferDtypeFn(PD_INFER_DTYPE(qgemm::ops::infer_dtype));

PD_BUILD_OP(qgemm_quantize_out)
    .Inputs({"x", paddle::Optional("counts"), "q", "scale"})
    .Attrs(qgemm::ops::attributes())
    .Outputs({"q_out", "scale_out"})
    .SetInplaceMap({{"q", "q_out"}, {"scale", "scale_out"}})
    .SetKernelFn(PD_KERNEL(qgemm::ops::quantize_out));
