#include "matmul_call.h"

#include <algorithm>

#include "scales.h"

namespace qgemm::ops {
namespace {

// `w` is one expert of the given shape, or a stack of them.
int32_t count_experts(const MatmulCall& call, std::initializer_list<int64_t> expert_shape) {
  const auto& dims = call.w.dims();
  const int leading = dims.size() - static_cast<int>(expert_shape.size());
  if ((leading != 0 && leading != 1) ||
      !std::equal(expert_shape.begin(), expert_shape.end(), dims.Get() + leading)) {
    fail(Error::kValue, "w must have shape [", common::make_ddim(expert_shape),
         "] for each expert of a ", call.format, " weight with N ", call.n, " and K ", call.k,
         ", got [", dims, "]");
  }
  const int64_t experts = leading ? dims[0] : 1;
  require_within(experts, "the number of experts", 1, QGEMM_MAX_EXPERTS);
  return experts;
}

void require_flat_scales(const MatmulCall& call, std::initializer_list<DataType> dtypes,
                         int64_t per_expert, qgemm_matmul_args& args) {
  require_values(call.w_scale, "w_scale", dtypes, args.experts * per_expert, call.x);
  require_contiguous(call.w_scale, "w_scale");
  args.w_scale.data = data_or_null(call.w_scale);
}

void read_sparse_weight(const MatmulCall& call, qgemm_matmul_args& args) {
  const int64_t n = round_up(args.n, kBlock), k = round_up(args.k, kBlock);
  args.experts = count_experts(call, {n, k / 2});
  require(call.w_meta.defined(), "a sparse_fp8 weight needs w_meta");
  require_values(call.w_meta, "w_meta", {DataType::INT32}, args.experts * n * k / 32, call.x);
  args.w_meta = data_or_null(call.w_meta);
  require_flat_scales(call, {DataType::FLOAT32}, n, args);
}

// One scale covers `channels` channels, and K is cut into `blocks`.
void read_row_major_weight(const MatmulCall& call, int64_t channels, int64_t blocks,
                           qgemm_matmul_args& args) {
  // Layers keep FP8 as raw bytes, which paddle.save preserves. int8 would be a different number.
  require_dtype(call.w, "w", {DataType::FLOAT8_E4M3FN, DataType::UINT8});
  args.w_pitch = columns_of(call.w, "w");
  require(args.w_pitch >= args.k, "w must have at least K = ", args.k, " columns, got ",
          args.w_pitch);
  args.experts = count_experts(call, {args.n, args.w_pitch});
  args.w_scale = locate_scales(call.w_scale, "w_scale", call.w_scale_axes,
                               {args.experts, ceil_div(args.n, channels), blocks}, call.x);
}

void read_int4_weight(const MatmulCall& call, qgemm_matmul_args& args) {
  const int64_t n_tiles = ceil_div(args.n, kBlock), k_tiles = ceil_div(args.k, kBlock);
  args.experts = count_experts(call, {n_tiles, k_tiles, kBlock * kBlock / 2});
  require_flat_scales(call, {DataType::BFLOAT16, DataType::FLOAT32}, n_tiles * k_tiles * kBlock,
                      args);
}

void read_sglang_weight(const MatmulCall& call, qgemm_matmul_args& args) {
  require(args.n % 8 == 0 && args.k % kBlock == 0,
          "w in SGLang's layout needs N a multiple of 8 and K of 128, got N ", args.n, " and K ",
          args.k);
  args.w_pitch = args.k / 2;
  args.experts = count_experts(call, {args.n, args.w_pitch});
  require_flat_scales(call, {DataType::BFLOAT16}, args.n * (args.k / kBlock), args);
}

void read_weight(const MatmulCall& call, qgemm_matmul_args& args) {
  require_dtype(call.w, "w", {DataType::FLOAT8_E4M3FN, DataType::UINT8, DataType::INT8});
  require_same_place(call.w, "w", call.x);
  args.w = data_or_null(call.w);
  args.w_scale_dtype = float_dtype(call.w_scale, "w_scale");
  switch (args.format) {
    case QGEMM_SPARSE_FP8:
      return read_sparse_weight(call, args);
    case QGEMM_FP8:
      return read_row_major_weight(call, 1, 1, args);
    case QGEMM_BLOCK_FP8:
      return read_row_major_weight(call, kBlock, ceil_div(args.k, kBlock), args);
    case QGEMM_W4A8:
      return read_int4_weight(call, args);
    case QGEMM_W4A8_SGLANG:
      return read_sglang_weight(call, args);
  }
}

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
  const bool blocked = args.format == QGEMM_BLOCK_FP8;
  const int64_t shared = args.a_scale_rows = call.x_scale_rows;
  require(shared == 1 || (blocked && shared == kBlock),
          "x_scale_rows must be 1, or 128 with block_fp8, got ", shared);
  if (!call.x_scale.defined()) return;

  const auto locate = [&](int64_t experts, int64_t rows) {
    const int64_t blocks = blocked ? ceil_div(args.k, kBlock) : 1;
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

void read_bias(const MatmulCall& call, qgemm_matmul_args& args) {
  if (!call.bias.defined()) return;
  const Tensor& bias = call.bias;
  args.bias_dtype = float_dtype(bias, "bias");
  require_same_place(bias, "bias", call.x);
  const int64_t rows = rows_of(bias);
  require(columns_of(bias, "bias") == args.n && (rows == 1 || rows == args.experts),
          "bias must have shape [", args.n, "] or [", args.experts, ", ", args.n, "], got [",
          bias.dims(), "]");
  args.bias = data_or_null(bias);
  args.bias_expert_stride = rows == 1 ? 0 : args.n;
}

}  // namespace

qgemm_matmul_args checked_args(const MatmulCall& call) {
  require(call.words.empty(), "options has more words than this version of paddle-qgemm knows");
  qgemm_matmul_args args = {};
  args.format = qgemm_format(
      choose(call.format, "format", {"sparse_fp8", "fp8", "block_fp8", "w4a8", "w4a8_sglang"}));
  args.grouping = qgemm_grouping(
      choose(call.grouping, "grouping", {"dense", "offsets", "masked", "spans", "row_index"}));
  require_within(args.n = call.n, "N", 0, QGEMM_MAX_CHANNELS);
  require_within(args.k = call.k, "K", 1, QGEMM_MAX_CHANNELS);
  args.expected_rows = std::clamp<int>(call.expected_rows, 0, QGEMM_MAX_ROWS);
  args.promote = call.promote;
  args.batch_invariant = call.batch_invariant;

  require_dtype(call.x, "x", {DataType::FLOAT8_E4M3FN});
  args.a_pitch = columns_of(call.x, "x");
  require(args.a_pitch >= args.k, "x must have at least K = ", args.k, " columns, got shape [",
          call.x.dims(), "]");
  require_within(rows_of(call.x), "the number of rows of x", 0, QGEMM_MAX_ROWS);
  args.rows = rows_of(call.x);
  args.a = data_or_null(call.x);

  read_weight(call, args);
  read_groups(call, args);
  read_activation_scales(call, args);
  read_bias(call, args);
  return args;
}

}  // namespace qgemm::ops
