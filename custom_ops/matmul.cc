// qgemm_matmul and its in-place twin: every weight format in every grouping.
#include "cpu/matmul.h"

#include "device.h"
#include "matmul_call.h"

namespace qgemm::ops {
namespace {

// TMA reads from aligned addresses at aligned pitches. Any other operand is copied, and the copy
// lives as long as this object.
class AlignedOperands {
 public:
  AlignedOperands(const Device& device, const Tensor& x) : device_(device), x_(x) {}

  void align_rows(const void*& data, int64_t& pitch, int64_t width, int64_t rows) {
    if (is_aligned(data) && pitch % QGEMM_ALIGNMENT == 0) return;
    const int64_t new_pitch = round_up(width, QGEMM_ALIGNMENT);
    void* copy = copies_.emplace_back(allocate({rows, new_pitch}, DataType::UINT8, x_)).data();
    device_.copy_rows(copy, new_pitch, data, pitch, width, rows);
    data = copy;
    pitch = new_pitch;
  }

  void align_whole(const void*& data, const Tensor& tensor) {
    if (is_aligned(data)) return;
    int64_t bytes = tensor.numel() * phi::SizeOf(tensor.dtype());
    align_rows(data, bytes, bytes, 1);
  }

 private:
  static bool is_aligned(const void* data) {
    return reinterpret_cast<uintptr_t>(data) % QGEMM_ALIGNMENT == 0;
  }

  const Device& device_;
  const Tensor& x_;
  std::vector<Tensor> copies_;
};

void launch(const Device& device, const MatmulCall& call, qgemm_matmul_args args) {
  AlignedOperands operands(device, call.x);
  operands.align_rows(args.a, args.a_pitch, args.k, args.rows);
  if (args.format == QGEMM_FP8 || args.format == QGEMM_BLOCK_FP8) {
    operands.align_rows(args.w, args.w_pitch, args.k, rows_of(call.w));
  } else {
    operands.align_whole(args.w, call.w);
    operands.align_whole(args.w_scale.data, call.w_scale);
    if (args.w_meta) operands.align_whole(args.w_meta, call.w_meta);
  }
  Tensor workspace;
  if (args.grouping == QGEMM_ROW_INDEX) {
    workspace = allocate({args.rows + 2}, DataType::INT32, call.x);
    args.workspace = workspace.data<int32_t>();
  }
  device.launch(QGEMM_KERNEL(qgemm_matmul), args);
}

void multiply(const Device& device, const MatmulCall& call, qgemm_matmul_args args,
              const Tensor& out) {
  if (out.numel() == 0) return;
  args.out = data_or_null(out);
  args.out_dtype = float_dtype(out, "out");
  device.is_cpu() ? cpu::matmul(args) : launch(device, call, args);
}

DataType output_dtype(std::string_view name) {
  return choose(name, "out_dtype", {"bfloat16", "float16"}) ? DataType::FLOAT16
                                                            : DataType::BFLOAT16;
}

Shape output_shape(Shape x, int n) {
  require(!x.empty(), "x must have at least one axis, got a scalar");
  x.back() = n;
  return x;
}

std::vector<Tensor> matmul(const Tensor& x, const Tensor& x_scale, const Tensor& w,
                           const Tensor& w_meta, const Tensor& w_scale, const Tensor& groups,
                           const Tensor& span_sizes, const Tensor& bias,
                           const std::string& options) {
  const MatmulCall call{{{options, ' '}}, x, x_scale, w, w_meta, w_scale, groups, span_sizes, bias};
  const qgemm_matmul_args args = checked_args(call);
  const Device device(x);
  const Tensor out = allocate(output_shape(x.shape(), call.n), output_dtype(call.out_dtype), x);
  multiply(device, call, args, out);
  return {out};
}

void matmul_out(const Tensor& x, const Tensor& x_scale, const Tensor& w, const Tensor& w_meta,
                const Tensor& w_scale, const Tensor& groups, const Tensor& span_sizes,
                const Tensor& bias, Tensor& out, const std::string& options) {
  const MatmulCall call{{{options, ' '}}, x, x_scale, w, w_meta, w_scale, groups, span_sizes, bias};
  const qgemm_matmul_args args = checked_args(call);
  require_dtype(out, "out", {output_dtype(call.out_dtype)});
  require_same_place(out, "out", x);
  require(columns_of(out, "out") == args.n && rows_of(out) == args.rows, "out must have ",
          args.rows, " rows of N = ", args.n, ", got shape [", out.dims(), "]");
  multiply(Device(x), call, args, out);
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
  return {{paddle::any_cast<const std::string&>(attributes[0]), ' '}};
}

std::vector<Shape> infer_shape(const std::vector<Shape>& inputs,
                               const std::vector<std::vector<Shape>>&,
                               const std::vector<paddle::any>& attributes) {
  return {output_shape(inputs[0], options_in(attributes).n)};
}

std::vector<DataType> infer_dtype(const std::vector<DataType>&,
                                  const std::vector<std::vector<DataType>>&,
                                  const std::vector<paddle::any>& attributes) {
  return {output_dtype(options_in(attributes).out_dtype)};
}

}  // namespace
}  // namespace qgemm::ops

PD_BUILD_OP(qgemm_matmul)
    .Inputs(qgemm::ops::inputs())
    .Attrs({"options: std::string"})
    .Outputs({"y"})
    .SetKernelFn(PD_KERNEL(qgemm::ops::matmul))
    .SetInferShapeFn(qgemm::ops::infer_shape)
    .SetInferDtypeFn(qgemm::ops::infer_dtype);

// Paddle infers an in-place output from its input.
PD_BUILD_OP(qgemm_matmul_out)
    .Inputs(qgemm::ops::inputs({"out"}))
    .Attrs({"options: std::string"})
    .Outputs({"y"})
    .SetInplaceMap({{"out", "y"}})
    .SetKernelFn(PD_KERNEL(qgemm::ops::matmul_out));
