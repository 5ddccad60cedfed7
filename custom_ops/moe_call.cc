#include "moe_call.h"

#include <algorithm>
#include <cmath>

#include "options.h"
#include "saved_models/attributes.h"
#include "scales.h"

namespace qgemm::ops {
namespace {

// Whether `tensor` begins with the axes of x's rows, and has `more` axes after them.
bool has_rows_of(const Tensor& x, const Tensor& tensor, int more) {
  const auto &own = tensor.dims(), &of_x = x.dims();
  const int axes = of_x.size() - 1;
  return own.size() == axes + more && std::equal(of_x.Get(), of_x.Get() + axes, own.Get());
}

void read_options(const MoeCall& call, qgemm_moe_args& args) {
  require_within(args.hidden = call.hidden, "H", 1, QGEMM_MAX_CHANNELS);
  require_within(args.inner = call.inner, "I", 1, QGEMM_MAX_CHANNELS / 2);
  require_within(args.first_expert = call.first_expert, "first_expert", 0, QGEMM_MAX_EXPERTS);
  require_within(args.max_sms = call.max_sms, "max_sms", 0, INT32_MAX);
  args.activation = choose<qgemm_activation>(call.activation, "activation",
                                             {{"swiglu", QGEMM_SWIGLU},
                                              {"swiglu_oai", QGEMM_SWIGLU_OAI},
                                              {"geglu_tanh", QGEMM_GEGLU_TANH}});
  require(call.limit >= 0 && std::isfinite(call.limit),
          "limit must be positive and finite, or 0 for none, got ", call.limit);
  args.limit = call.limit;
  args.expected_rows = std::clamp<int>(call.expected_rows, 0, QGEMM_MAX_ROWS);
  args.fast_sum = call.fast_sum != 0;
  args.batch_invariant = call.batch_invariant != 0;
}

void read_tokens(const MoeCall& call, qgemm_moe_args& args) {
  const Tensor& x = call.x;
  int64_t padded = args.hidden;
  if (call.x_scale.defined()) {
    require_dtype(x, "x, when x_scale is given,", {DataType::FLOAT8_E4M3FN});
    padded = round_up(args.hidden, QGEMM_ALIGNMENT);  // as qgemm_quantize leaves it
  } else if (x.defined() && x.dtype() == DataType::FLOAT8_E4M3FN) {
    fail(Error::kType, "x_scale must be given with an FP8 x");
  } else {
    args.x_dtype = float_dtype(x, "x");
  }
  args.x_pitch = columns_of(x, "x");
  require(args.x_pitch == args.hidden || args.x_pitch == padded, "x must have shape [..., ",
          args.hidden, "], got [", x.dims(), "]");
  require_within(rows_of(x), "the number of rows of x", 0, QGEMM_MAX_ROWS);
  args.tokens = rows_of(x);
  args.x = data_or_null(x);
}

void read_weights(const MoeCall& call, qgemm_moe_args& args) {
  const auto read = [&](const WeightTensors& tensors, const WeightNames& names,
                        const FormatTraits& format, int64_t n, int64_t k) {
    const auto scale_axes = format.scale_of == ScaleOf::kChannel ? "er" : "erk";
    return checked_weight(tensors, names, format, n, k, scale_axes, call.x);
  };
  const CheckedWeight gate_up =
      read(call.gate_up, kGateUpNames, format_named(call.gate_up_format, "gate_up_format"),
           2 * args.inner, args.hidden);
  const CheckedWeight down =
      read(call.down, kDownNames, format_named(call.down_format, "down_format"), args.hidden,
           args.inner);
  require(down.experts == gate_up.experts, "down must have the ", gate_up.experts,
          " experts of gate_up, got ", down.experts);
  args.experts = gate_up.experts;
  args.gate_up = gate_up.projection;
  args.down = down.projection;
}

void read_routing(const MoeCall& call, qgemm_moe_args& args) {
  const Tensor &ids = call.ids, &weights = call.weights;
  require_dtype(ids, "topk_ids", {DataType::INT32, DataType::INT64});
  require_same_place(ids, "topk_ids", call.x);
  const int64_t top_k = columns_of(ids, "topk_ids");
  require(top_k > 0 && has_rows_of(call.x, ids, 1), "topk_ids must have at least one id for each ",
          "row of x, which has shape [", call.x.dims(), "]; got shape [", ids.dims(), "]");
  require_within(top_k, "top_k", 1, QGEMM_MAX_ROWS);
  require_within(ids.numel(), "tokens * top_k", 0, QGEMM_MAX_ROWS);
  args.top_k = top_k;
  args.ids = data_or_null(ids);
  args.id_bytes = phi::SizeOf(ids.dtype());

  args.weights_dtype = float_dtype(weights, "topk_weights");
  require_same_place(weights, "topk_weights", call.x);
  require(weights.dims() == ids.dims(), "topk_weights must have shape [", ids.dims(),
          "], as topk_ids has; got [", weights.dims(), "]");
  args.weights = data_or_null(weights);

  args.total_experts = std::max(call.total_experts, args.first_expert + args.experts);
}

void read_counts(const MoeCall& call, qgemm_moe_args& args) {
  require(!call.ids.defined() && !call.weights.defined(),
          "topk_ids and counts each say which expert a row goes to; give only one");
  const auto& dims = call.x.dims();
  require(dims.size() == 3 && dims[0] == args.experts, "with counts, x must have shape [",
          args.experts, ", capacity, ", args.hidden, "], got [", dims, "]");
  require_values(call.counts, "counts", {DataType::INT32}, args.experts, call.x);
  args.counts = data_or_null<int32_t>(call.counts);
}

// The shape tells one scale for each token from one for each 1 x 128.
void read_token_scales(const MoeCall& call, qgemm_moe_args& args) {
  const Tensor &x = call.x, &scale = call.x_scale;
  const int64_t blocks = ceil_div(args.hidden, kScaleGroup);
  const bool has_blocks = has_rows_of(x, scale, 1);
  const int64_t last = has_blocks ? columns_of(scale, "x_scale") : 1;
  require((has_blocks || has_rows_of(x, scale, 0)) && (last == 1 || last == blocks),
          "x_scale must have the leading axes of x, which has shape [", x.dims(), "], and then 1 ",
          "(per token) or ", blocks, " (per 1x128 block); got shape [", scale.dims(), "]");

  const int64_t experts = args.counts ? args.experts : 1;
  std::string axes = args.counts ? "er" : x.dims().size() > 1 ? "r" : "";
  if (has_blocks) axes += 'k';
  args.x_scale = locate_scales(scale, "x_scale", axes, {experts, args.tokens / experts, blocks}, x);
}

}  // namespace

MoeOptions::MoeOptions(std::string_view text) {
  read_named(text, {{"gate_up_format", &gate_up_format, Option::kRequired},
                    {"down_format", &down_format, Option::kRequired},
                    {"hidden", &hidden, Option::kRequired},
                    {"inner", &inner, Option::kRequired},
                    {"first_expert", &first_expert},
                    {"total_experts", &total_experts},
                    {"activation", &activation},
                    {"limit", &limit},
                    {"fast_sum", &fast_sum},
                    {"batch_invariant", &batch_invariant},
                    {"max_sms", &max_sms},
                    {"out_dtype", &out_dtype},
                    {"expected_rows", &expected_rows},
                    kSavedPromote});
}

qgemm_moe_args checked_args(const MoeCall& call) {
  qgemm_moe_args args = {};
  read_options(call, args);
  read_tokens(call, args);
  read_weights(call, args);
  call.counts.defined() ? read_counts(call, args) : read_routing(call, args);
  if (call.x_scale.defined()) read_token_scales(call, args);
  return args;
}

}  // namespace qgemm::ops
