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
    if (args.w_meta) operands.align_whole(args.w_meta, *call.w_meta);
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

DataType output_dtype(const std::string& name) {
  return choose(name, "out_dtype", {"bfloat16", "float16"}) ? DataType::FLOAT16
                                                            : DataType::BFLOAT16;
}

Shape output_shape(Shape x, int n) {
  require(!x.empty(), "x must have at least one axis, got a scalar");
  x.back() = n;
  return x;
}

void matmul(paddle::CustomOpKernelContext* context) {
  CallReader reader(*context);
  const MatmulCall call{reader};
  const Device device(call.x);
  const qgemm_matmul_args args = checked_args(call);
  const Tensor out =
      allocate(output_shape(call.x.shape(), call.n), output_dtype(call.out_dtype), call.x);
  multiply(device, call, args, out);
  context->ValidateAndAssignOutputs({out});
}

void matmul_out(paddle::CustomOpKernelContext* context) {
  CallReader reader(*context);
  const MatmulCall call{reader};
  const Tensor& out = reader.input("out");
  const Device device(call.x);
  const qgemm_matmul_args args = checked_args(call);
  require_dtype(out, "out", {output_dtype(call.out_dtype)});
  require_same_place(out, "out", call.x);
  require(columns_of(out, "out") == args.n && rows_of(out) == args.rows, "out must have ",
          args.rows, " rows of N = ", args.n, ", got shape [", out.dims(), "]");
  multiply(device, call, args, out);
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

std::vector<std::string> attributes() {
  return {"format: std::string",
          "grouping: std::string",
          "n: int",
          "k: int",
          "x_scale_axes: std::string",
          "x_scale_strides: std::vector<int>",
          "x_scale_rows: int",
          "w_scale_axes: std::string",
          "w_scale_strides: std::vector<int>",
          "out_dtype: std::string",
          "promote: bool",
          "batch_invariant: bool",
          "expected_rows: int"};
}

constexpr int kNAttribute = 2, kOutDtypeAttribute = 9;

std::vector<Shape> infer_shape(const std::vector<Shape>& inputs,
                               const std::vector<std::vector<Shape>>&,
                               const std::vector<paddle::any>& attributes) {
  return {output_shape(inputs[0], paddle::any_cast<int>(attributes[kNAttribute]))};
}

std::vector<DataType> infer_dtype(const std::vector<DataType>&,
                                  const std::vector<std::vector<DataType>>&,
                                  const std::vector<paddle::any>& attributes) {
  return {output_dtype(paddle::any_cast<std::string>(attributes[kOutDtypeAttribute]))};
}

}  // namespace
}  // namespace qgemm::ops

PD_BUILD_OP(qgemm_matmul)
    .Inputs(qgemm::ops::inputs())
    .Attrs(qgemm::ops::attributes())
    .Outputs({"y"})
    .SetKernelFn(qgemm::ops::matmul)
    .SetInferShapeFn(qgemm::ops::infer_shape)
    .SetInferDtypeFn(qgemm::ops::infer_dtype);

// Paddle infers an in-place output from its input.
PD_BUILD_OP(qgemm_matmul_out)
    .Inputs(qgemm::ops::inputs({"out"}))
    .Attrs(qgemm::ops::attributes())
    .Outputs({"y"})
    .SetInplaceMap({{"out", "y"}})
    .SetKernelFn(qgemm::ops::matmul_out);
