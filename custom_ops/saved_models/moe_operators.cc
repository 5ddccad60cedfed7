// The operators before, between and after the two GEMMs of an unfused mixture of experts. Models
// that release 0.1.0 saved hold them, and 0.2.0's widen a linear layer's result with qgemm_combine.
#include <algorithm>

#include "cpu/moe_steps.h"
#include "device.h"
#include "quantize_call.h"
#include "saved_models/cpu_steps.h"
#include "saved_models/steps.h"

namespace qgemm::ops {
namespace {

qgemm_granularity granularity_for(bool blocks) {
  return blocks ? QGEMM_PER_BLOCK : QGEMM_PER_TOKEN;
}

// The shapes of q and scale. Block scales are column-major, which the GEMM reads fastest.
std::vector<Shape> operand_shapes(int64_t rows, int64_t k, bool blocks) {
  return quantized_shapes({rows, k}, granularity_for(blocks), true);
}

// Allocates q and scale for the next GEMM, and describes their making from x.
struct Operand {
  Operand(const Tensor& x, int64_t k, int64_t rows, bool blocks) {
    require_within(k, "K", 1, QGEMM_MAX_CHANNELS);
    require_within(rows, "tokens * top_k", 0, QGEMM_MAX_ROWS);
    const auto shapes = operand_shapes(rows, k, blocks);
    q = allocate(shapes[0], DataType::FLOAT8_E4M3FN, x);
    scale = allocate(shapes[1], DataType::FLOAT32, x);
    args.granularity = granularity_for(blocks);
    args.experts = 1;
    args.capacity = rows_of(x);
    args.k = k;
    args.x_dtype = float_dtype(x, "x");
    args.x = data_or_null(x);
    args.q = data_or_null(q);
    args.q_pitch = shapes[0][1];
    args.scale = data_or_null<float>(scale);
    args.scale_row_stride = 1;
    args.scale_block_stride = rows;
  }

  Tensor q, scale;
  qgemm_quantize_args args = {};
};

// Routes, then sorts with quantization. Rows past the last offset are left uninitialized.
std::vector<Tensor> dispatch(const Tensor& x, const Tensor& ids, int first_expert, int experts,
                             bool blocks) {
  const Device device(x);
  require_dtype(ids, "topk_ids", {DataType::INT32, DataType::INT64});
  require_same_place(ids, "topk_ids", x);
  const int64_t hidden = columns_of(x, "x"), top_k = columns_of(ids, "topk_ids");
  Shape expected = x.shape();
  expected.back() = top_k;
  require(top_k > 0 && ids.shape() == expected, "topk_ids must have at least one id for each row ",
          "of x, which has shape [", x.dims(), "]; got shape [", ids.dims(), "]");
  require_within(experts, "the number of experts", 1, QGEMM_MAX_EXPERTS);
  require_within(first_expert, "first_expert", 0, QGEMM_MAX_EXPERTS);

  const Operand operand(x, hidden, ids.numel(), blocks);
  const Tensor offsets = allocate({experts + 1}, DataType::INT32, x);
  const Tensor rows = allocate(ids.shape(), DataType::INT32, x);
  RouteArgs route = {};
  route.slots = ids.numel();
  route.first_expert = first_expert;
  route.experts = experts;
  route.ids = data_or_null(ids);
  route.id_bytes = phi::SizeOf(ids.dtype());
  route.offsets = data_or_null<int32_t>(offsets);
  route.rows = data_or_null<int32_t>(rows);
  const SortArgs sort = {operand.args, route.rows, int32_t(top_k)};
  if (device.is_cpu()) {
    cpu::route(route);
    cpu::sort_tokens(sort);
  } else {
    device.launch(QGEMM_KERNEL(qgemm_saved_dispatch), route, sort);
  }
  return {operand.q, operand.scale, offsets, rows};
}

std::vector<Shape> dispatch_shapes(const Shape& x, const Shape& ids, int, int experts,
                                   bool blocks) {
  require(!x.empty(), "x must have at least one axis, got a scalar");
  int64_t slots = 1;
  for (const int64_t length : ids) slots = slots < 0 || length < 0 ? -1 : slots * length;
  const auto operand = operand_shapes(slots, x.back(), blocks);
  return {operand[0], operand[1], {experts + 1}, ids};
}

std::vector<DataType> dispatch_dtypes(DataType, DataType) {
  return {DataType::FLOAT8_E4M3FN, DataType::FLOAT32, DataType::INT32, DataType::INT32};
}

std::vector<Tensor> swiglu(const Tensor& x, const Tensor& offsets, bool blocks) {
  const Device device(x);
  require_dtype(x, "x", {DataType::BFLOAT16});
  require(x.dims().size() == 2 && x.dims()[1] % 2 == 0, "x must have shape [rows, 2 I], got [",
          x.dims(), "]");
  require_values(offsets, "offsets", {DataType::INT32}, std::max<int64_t>(offsets.numel(), 1), x);

  Operand operand(x, x.dims()[1] / 2, x.dims()[0], blocks);
  operand.args.counts = data_or_null<int32_t>(offsets) + offsets.numel() - 1;
  device.is_cpu() ? cpu::swiglu(operand.args)
                  : device.launch(QGEMM_KERNEL(qgemm_saved_swiglu), operand.args);
  return {operand.q, operand.scale};
}

std::vector<Shape> swiglu_shapes(const Shape& x, const Shape&, bool blocks) {
  require(x.size() == 2, "x must have shape [rows, 2 I], got ", x.size(), " axes");
  return operand_shapes(x[0], x[1] < 0 ? -1 : x[1] / 2, blocks);
}

std::vector<DataType> swiglu_dtypes(DataType, DataType) {
  return {DataType::FLOAT8_E4M3FN, DataType::FLOAT32};
}

std::vector<Shape> combine_shapes(const Shape& x, const Shape& y, const paddle::optional<Shape>&,
                                  const paddle::optional<Shape>&) {
  require(!x.empty() && !y.empty(), "x and y must have at least one axis, got a scalar");
  Shape out = x;
  out.back() = y.back();
  return {out};
}

std::vector<DataType> combine_dtypes(DataType x, DataType, const paddle::optional<DataType>&,
                                     const paddle::optional<DataType>&) {
  return {x};
}

// x gives the result its dtype and leading axes. With no rows and weights, this converts y.
std::vector<Tensor> combine(const Tensor& x, const Tensor& y, const Tensor& rows,
                            const Tensor& weights) {
  const Device device(x);
  CombineArgs args = {};
  args.out_dtype = float_dtype(x, "x");
  const Shape shape = combine_shapes(x.shape(), y.shape(), {}, {})[0];
  const int64_t tokens = rows_of(x), top_k = rows.defined() ? columns_of(rows, "rows") : 1;
  require_within(shape.back(), "N", 0, QGEMM_MAX_CHANNELS);
  require_within(top_k, "top_k", 1, QGEMM_MAX_ROWS);
  require_within(tokens * top_k, "tokens * top_k", 0, QGEMM_MAX_ROWS);
  require_values(y, "y", {DataType::BFLOAT16}, tokens * top_k * shape.back(), x);
  if (rows.defined()) require_values(rows, "rows", {DataType::INT32}, tokens * top_k, x);
  if (weights.defined()) {
    args.weights_dtype = float_dtype(weights, "topk_weights");
    require_size(weights, "topk_weights", tokens * top_k);
    require_same_place(weights, "topk_weights", x);
  }

  const Tensor out = allocate(shape, x.dtype(), x);
  args.tokens = tokens;
  args.top_k = top_k;
  args.n = shape.back();
  args.y = data_or_null(y);
  args.rows = data_or_null<int32_t>(rows);
  args.weights = data_or_null(weights);
  args.out = data_or_null(out);
  device.is_cpu() ? cpu::combine(args) : device.launch(QGEMM_KERNEL(qgemm_saved_combine), args);
  return {out};
}

}  // namespace
}  // namespace qgemm::ops

PD_BUILD_OP(qgemm_dispatch)
    .Inputs({"x", "topk_ids"})
    .Attrs({"first: int", "experts: int", "blocks: bool"})
    .Outputs({"q", "scale", "offsets", "rows"})
    .SetKernelFn(PD_KERNEL(qgemm::ops::dispatch))
    .SetInferShapeFn(PD_INFER_SHAPE(qgemm::ops::dispatch_shapes))
    .SetInferDtypeFn(PD_INFER_DTYPE(qgemm::ops::dispatch_dtypes));

PD_BUILD_OP(qgemm_swiglu)
    .Inputs({"x", "offsets"})
    .Attrs({"blocks: bool"})
    .Outputs({"q", "scale"})
    .SetKernelFn(PD_KERNEL(qgemm::ops::swiglu))
    .SetInferShapeFn(PD_INFER_SHAPE(qgemm::ops::swiglu_shapes))
    .SetInferDtypeFn(PD_INFER_DTYPE(qgemm::ops::swiglu_dtypes));

PD_BUILD_OP(qgemm_combine)
    .Inputs({"x", "y", paddle::Optional("rows"), paddle::Optional("weights")})
    .Outputs({"out"})
    .SetKernelFn(PD_KERNEL(qgemm::ops::combine))
    .SetInferShapeFn(PD_INFER_SHAPE(qgemm::ops::combine_shapes))
    .SetInferDtypeFn(PD_INFER_DTYPE(qgemm::ops::combine_dtypes));
