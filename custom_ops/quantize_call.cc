#include "quantize_call.h"

namespace qgemm::ops {

qgemm_granularity parse_granularity(const std::string& granularity) {
  return choose<qgemm_granularity>(granularity, "granularity",
                                   {{"static", QGEMM_STATIC_TENSOR},
                                    {"tensor", QGEMM_PER_TENSOR},
                                    {"token", QGEMM_PER_TOKEN},
                                    {"block", QGEMM_PER_BLOCK}});
}

std::vector<Shape> quantized_shapes(const Shape& x, qgemm_granularity granularity,
                                    bool column_major) {
  require(!x.empty(), "x must have at least one axis, got a scalar");
  const int64_t k = x.back();
  Shape q = x, scale = x;
  q.back() = k < 0 ? k : round_up(k, QGEMM_ALIGNMENT);
  if (granularity == QGEMM_PER_BLOCK) {
    scale.back() = k < 0 ? k : ceil_div(k, kScaleGroup);
    if (column_major && x.size() > 1) std::swap(scale.back(), scale[x.size() - 2]);
  } else if (granularity == QGEMM_PER_TOKEN) {
    scale.back() = 1;
  } else {
    scale = {1};
  }
  return {q, scale};
}

qgemm_quantize_args describe_input(const Tensor& x, const Tensor& counts,
                                   qgemm_granularity granularity, bool column_major) {
  qgemm_quantize_args args = {};
  args.granularity = granularity;
  args.x_dtype = float_dtype(x, "x");
  args.x = data_or_null(x);
  const int64_t k = columns_of(x, "x"), rows = rows_of(x);
  require_within(k, "K, the last axis of x,", 1, QGEMM_MAX_CHANNELS);
  require_within(rows, "the number of rows of x", 0, QGEMM_MAX_ROWS);

  const auto& dims = x.dims();
  const bool transposed = column_major && granularity == QGEMM_PER_BLOCK && dims.size() > 1;
  if (counts.defined()) {
    require(dims.size() == 3, "with counts, x must have shape [E, capacity, K], got [", dims, "]");
    require_values(counts, "counts", {DataType::INT32}, dims[0], x);
    args.counts = data_or_null<int32_t>(counts);
  }
  const int64_t capacity = counts.defined() || transposed ? dims[dims.size() - 2] : rows;
  const int64_t experts = rows ? rows / capacity : 0;
  require_within(experts, "the number of experts", 0, QGEMM_MAX_EXPERTS);
  args.experts = experts;
  args.capacity = rows ? capacity : 0;
  args.k = k;

  if (granularity == QGEMM_PER_TOKEN || granularity == QGEMM_PER_BLOCK) {
    const int64_t blocks = granularity == QGEMM_PER_BLOCK ? ceil_div(k, kScaleGroup) : 1;
    args.scale_expert_stride = capacity * blocks;
    args.scale_row_stride = transposed ? 1 : blocks;
    args.scale_block_stride = transposed ? capacity : 1;
  }
  return args;
}

void set_outputs(qgemm_quantize_args& args, const Tensor& q, const Tensor& scale, const Tensor& x) {
  require_dtype(q, "q", {DataType::FLOAT8_E4M3FN});
  require_same_place(q, "q", x);
  args.q_pitch = columns_of(q, "q");
  require(args.q_pitch >= args.k && rows_of(q) == rows_of(x), "q must have ", rows_of(x),
          " rows of at least K = ", args.k, ", got shape [", q.dims(), "]");
  const bool per_tensor = args.granularity <= QGEMM_PER_TENSOR;
  require_values(scale, "scale", {DataType::FLOAT32},
                 per_tensor ? 1 : args.experts * args.scale_expert_stride, x);
  args.q = data_or_null(q);
  args.scale = data_or_null<float>(scale);
}

}  // namespace qgemm::ops
