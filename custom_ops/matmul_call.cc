#include "matmul_call.h"

#include <algorithm>

#include "options.h"
#include "saved_models/attributes.h"
#include "scales.h"

namespace qgemm::ops {
namespace {

void read_groups(const MatmulCall& call, qgemm_matmul_args& args) {
  const auto integers = [&](const Tensor& tensor, const char* name, int64_t count) {
    require(tensor.defined(), "the ", call.grouping, " grouping needs ", name);
    require_values(tensor, name, {DataType::INT32}, count, call.x);
    return data_or_null<int32_t>(tensor);
  };
  switch (args.grouping) {
    case QGEMM_DENSE:
      require(args.experts == 1, "a weight of ", args.experts,
              " experts needs offsets, counts or expert_index");
      break;
    case QGEMM_OFFSETS:
      args.groups = integers(call.groups, "offsets", args.experts + 1);
      break;
    case QGEMM_MASKED:
      args.groups = integers(call.groups, "counts", args.experts);
      require(call.x.dims().size() == 2
                  ? args.rows % args.experts == 0
                  : call.x.dims().size() == 3 && call.x.dims()[0] == args.experts,
              "with counts, x must have shape [", args.experts, ", capacity, K], got [",
              call.x.dims(), "]");
      break;
    case QGEMM_SPANS:
      args.groups = integers(call.groups, "offsets", args.experts);
      args.span_sizes = integers(call.span_sizes, "span_sizes", 3 * args.experts);
      break;
    case QGEMM_ROW_INDEX:
      args.groups = integers(call.groups, "expert_index", args.rows);
      break;
  }
}

void read_activation_scales(const MatmulCall& call, qgemm_matmul_args& args) {
  const bool blocked = traits_of(args.format).block_scales();
  const int64_t shared = args.a_scale_rows = call.x_scale_rows;
  require(shared == 1 || (blocked && shared == kScaleRows),
          "x_scale_rows must be 1, or 128 with a format of block scales, got ", shared);
  if (!call.x_scale.defined()) return;

  const auto locate = [&](int64_t experts, int64_t rows) {
    const int64_t blocks = blocked ? ceil_div(args.k, kScaleGroup) : 1;
    return locate_scales(call.x_scale, "x_scale", call.x_scale_axes,
                         {experts, ceil_div(rows, shared), blocks}, call.x);
  };
  const int64_t capacity = args.rows / args.experts;
  if (args.grouping != QGEMM_MASKED) {
    args.a_scale = locate(1, args.rows);
    return;
  }
  if (call.x_scale_axes.find('e') != std::string_view::npos) {
    args.a_scale = locate(args.experts, capacity);
    return;
  }
  // The experts' rows lie end to end on one axis.
  args.a_scale = locate(1, args.rows);
  require(capacity % shared == 0 || args.a_scale.row_stride == 0 || args.experts == 1,
          "x_scale needs an axis of experts, as a capacity of ", capacity,
          " is no multiple of 128");
  args.a_scale.expert_stride = capacity / shared * args.a_scale.row_stride;
}

}  // namespace

MatmulOptions::MatmulOptions(std::string_view text) {
  // Saved models may hold the first of these by position, so a new option goes last.
  const std::initializer_list<Option> options = {
      {"format", &format, Option::kRequired},
      {"grouping", &grouping},
      {"n", &n, Option::kRequired},
      {"k", &k, Option::kRequired},
      {"out_dtype", &out_dtype},
      {"x_scale_axes", &x_scale_axes},
      {"x_scale_rows", &x_scale_rows},
      {"w_scale_axes", &w_scale_axes},
      kSavedPromote,
      {"batch_invariant", &batch_invariant},
      {"expected_rows", &expected_rows},
      {"max_sms", &max_sms},
      {"fast_sum", &fast_sum},
  };
  const bool named = text.find('=') != text.npos;
  named ? read_named(text, options) : read_positional(text, options.begin());
}

qgemm_matmul_args checked_args(const MatmulCall& call) {
  qgemm_matmul_args args = {};
  const FormatTraits& format = format_named(call.format, "format");
  args.grouping = choose<qgemm_grouping>(call.grouping, "grouping",
                                         {{"dense", QGEMM_DENSE},
                                          {"offsets", QGEMM_OFFSETS},
                                          {"masked", QGEMM_MASKED},
                                          {"spans", QGEMM_SPANS},
                                          {"row_index", QGEMM_ROW_INDEX}});
  require_within(args.n = call.n, "N", 0, QGEMM_MAX_CHANNELS);
  require_within(args.k = call.k, "K", 1, QGEMM_MAX_CHANNELS);
  args.expected_rows = std::clamp<int>(call.expected_rows, 0, QGEMM_MAX_ROWS);
  args.fast_sum = call.fast_sum != 0;
  args.batch_invariant = call.batch_invariant != 0;
  require_within(call.max_sms, "max_sms", 0, INT32_MAX);

  if (format.weight_only()) {
    require_dtype(call.x, "x", {DataType::BFLOAT16, DataType::FLOAT16});
    args.a_dtype = float_dtype(call.x, "x");
  } else {
    require_dtype(call.x, "x", {DataType::FLOAT8_E4M3FN});
  }
  require(columns_of(call.x, "x") >= args.k, "x must have at least K = ", args.k,
          " columns, got shape [", call.x.dims(), "]");
  args.a_pitch = columns_of(call.x, "x") * format.activation_bytes();
  require_within(rows_of(call.x), "the number of rows of x", 0, QGEMM_MAX_ROWS);
  args.rows = rows_of(call.x);
  args.a = data_or_null(call.x);

  const CheckedWeight weight = checked_weight(call.weight(), {"w", "w_meta", "w_scale", "bias"},
                                              format, args.n, args.k, call.w_scale_axes, call.x);
  args.experts = weight.experts;
  set_weight(args, weight.projection);
  read_groups(call, args);
  read_activation_scales(call, args);
  return args;
}

}  // namespace qgemm::ops
