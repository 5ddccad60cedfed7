#include "matmul.h"

#include "aligned.h"
#include "cpu/matmul.h"
#include "device.h"

namespace qgemm::ops {
namespace {

void launch(const Device& device, const MatmulCall& call, qgemm_matmul_args args) {
  AlignedOperands operands(device, call.x);
  operands.align_rows(args.a, args.a_pitch, args.k * traits_of(args.format).activation_bytes(),
                      args.rows);
  operands.align_weight(args, call.weight(), args.k);
  Tensor workspace;
  if (args.grouping == QGEMM_ROW_INDEX) {
    workspace = allocate({args.rows + 2}, DataType::INT32, call.x);
    args.workspace = workspace.data<int32_t>();
  }
  qgemm_plan plan = {};
  plan.max_sms = call.max_sms;
  Tensor scratch;
  if (const int64_t bytes = device.value(QGEMM_KERNEL(qgemm_scratch_bytes), &args)) {
    scratch = allocate({bytes}, DataType::UINT8, call.x);
    plan.scratch = scratch.data();
  }
  device.launch(QGEMM_KERNEL(qgemm_matmul_planned), args, plan);
}

void multiply(const Device& device, const MatmulCall& call, qgemm_matmul_args args,
              const Tensor& out) {
  if (out.numel() == 0) return;
  args.out = data_or_null(out);
  args.out_dtype = float_dtype(out, "out");
  device.is_cpu() ? cpu::matmul(args) : launch(device, call, args);
}

}  // namespace

DataType output_dtype(const MatmulOptions& options) {
  return choose<DataType>(options.out_dtype, "out_dtype",
                          {{"bfloat16", DataType::BFLOAT16}, {"float16", DataType::FLOAT16}});
}

Shape output_shape(Shape x, const MatmulOptions& options) {
  require(!x.empty(), "x must have at least one axis, got a scalar");
  x.back() = options.n;
  return x;
}

Tensor matmul(const MatmulCall& call) {
  const qgemm_matmul_args args = checked_args(call);
  const Device device(call.x);
  Tensor out = allocate(output_shape(call.x.shape(), call), output_dtype(call), call.x);
  multiply(device, call, args, out);
  return out;
}

void matmul_into(const Tensor& out, const MatmulCall& call) {
  const qgemm_matmul_args args = checked_args(call);
  require_dtype(out, "out", {output_dtype(call)});
  require_same_place(out, "out", call.x);
  require(columns_of(out, "out") == args.n && rows_of(out) == args.rows, "out must have ",
          args.rows, " rows of N = ", args.n, ", got shape [", out.dims(), "]");
  multiply(Device(call.x), call, args, out);
}

}  // namespace qgemm::ops
