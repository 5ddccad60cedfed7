#include "linear.h"

#include "aligned.h"
#include "cpu/linear.h"
#include "device.h"
#include "options.h"

namespace qgemm::ops {
namespace {

// Fills in all but the output and the workspace, once sure that every read stays inside a tensor.
qgemm_linear_args checked_args(const LinearCall& call) {
  qgemm_linear_args args = {};
  const FormatTraits& format = format_named(call.format, "format");
  require_within(args.n = call.n, "N", 0, QGEMM_MAX_CHANNELS);
  require_within(args.k = call.k, "K", 1, QGEMM_MAX_CHANNELS);
  require_within(args.max_sms = call.max_sms, "max_sms", 0, INT32_MAX);
  args.fast_sum = call.fast_sum != 0;
  args.batch_invariant = call.batch_invariant != 0;

  args.x_dtype = float_dtype(call.x, "x");
  require(columns_of(call.x, "x") == args.k, "x must have shape [..., ", args.k, "]; got [",
          call.x.dims(), "]");
  require_within(rows_of(call.x), "the number of rows of x", 0, QGEMM_MAX_ROWS);
  args.rows = rows_of(call.x);
  args.x = data_or_null(call.x);

  const auto scale_axes = format.scale_of == ScaleOf::kChannel ? "r" : "rk";
  const CheckedWeight weight =
      checked_weight(call.weight, kLinearNames, format, args.n, args.k, scale_axes, call.x);
  require(weight.experts == 1, "w must be one matrix, got ", weight.experts, " experts");
  args.weight = weight.projection;
  return args;
}

void launch(const Device& device, const LinearCall& call, qgemm_linear_args args) {
  AlignedOperands operands(device, call.x);
  operands.align_weight(args.weight, call.weight, args.k);
  device.ask(QGEMM_KERNEL(qgemm_linear_workspace_bytes), &args, &args.workspace_bytes);
  Tensor workspace;
  if (args.workspace_bytes) workspace = allocate({args.workspace_bytes}, DataType::UINT8, call.x);
  args.workspace = data_or_null(workspace);
  device.launch(QGEMM_KERNEL(qgemm_linear), args);
}

}  // namespace

LinearOptions::LinearOptions(std::string_view text) {
  read_named(text, {{"format", &format, Option::kRequired},
                    {"n", &n, Option::kRequired},
                    {"k", &k, Option::kRequired},
                    {"fast_sum", &fast_sum},
                    {"batch_invariant", &batch_invariant},
                    {"max_sms", &max_sms}});
}

Shape output_shape(Shape x, const LinearOptions& options) {
  require(!x.empty(), "x must have at least one axis, got a scalar");
  x.back() = options.n;
  return x;
}

Tensor linear(const LinearCall& call) {
  qgemm_linear_args args = checked_args(call);
  const Device device(call.x);
  Tensor out = allocate(output_shape(call.x.shape(), call), call.x.dtype(), call.x);
  args.out = data_or_null(out);
  if (args.out) device.is_cpu() ? cpu::linear(args) : launch(device, call, args);
  return out;
}

}  // namespace qgemm::ops
