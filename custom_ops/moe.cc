#include "moe.h"

#include "aligned.h"
#include "cpu/moe.h"
#include "device.h"

namespace qgemm::ops {
namespace {

void launch(const Device& device, const MoeCall& call, qgemm_moe_args args) {
  AlignedOperands operands(device, call.x);
  if (args.x_scale.data) operands.align_rows(args.x, args.x_pitch, args.hidden, args.tokens);
  operands.align_weight(args.gate_up, call.gate_up, args.hidden);
  operands.align_weight(args.down, call.down, args.inner);

  int64_t bytes = 0;
  device.ask(QGEMM_KERNEL(qgemm_moe_workspace_bytes), &args, &bytes);
  const Tensor workspace = allocate({bytes}, DataType::UINT8, call.x);
  args.workspace = data_or_null(workspace);
  args.workspace_bytes = bytes;
  device.launch(QGEMM_KERNEL(qgemm_moe), args);
}

}  // namespace

// A masked result comes straight from a GEMM, which writes 16 bits.
DataType output_dtype(DataType x, bool masked, const MoeOptions& options) {
  if (options.out_dtype.empty()) {
    const bool kept = x == DataType::FLOAT16 || (x == DataType::FLOAT32 && !masked);
    return kept ? x : DataType::BFLOAT16;
  }
  const DataType dtype = choose<DataType>(options.out_dtype, "out_dtype",
                                          {{"bfloat16", DataType::BFLOAT16},
                                           {"float16", DataType::FLOAT16},
                                           {"float32", DataType::FLOAT32}});
  require(!masked || dtype != DataType::FLOAT32,
          "with counts, out_dtype must be bfloat16 or float16, got 'float32'");
  return dtype;
}

Shape output_shape(Shape x, const MoeOptions& options) {
  require(!x.empty(), "x must have at least one axis, got a scalar");
  x.back() = options.hidden;
  return x;
}

Tensor moe(const MoeCall& call) {
  qgemm_moe_args args = checked_args(call);
  const Device device(call.x);
  const DataType dtype = output_dtype(call.x.dtype(), call.counts.defined(), call);
  Tensor out = allocate(output_shape(call.x.shape(), call), dtype, call.x);
  if (args.tokens == 0) return out;
  args.out = data_or_null(out);
  args.out_dtype = float_dtype(out, "out");
  device.is_cpu() ? cpu::moe(args) : launch(device, call, args);
  return out;
}

}  // namespace qgemm::ops
