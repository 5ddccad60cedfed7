// What the C interface refuses of a block's arguments.
#include "gemm/plan/checks.h"
#include "moe/block.h"

namespace qgemm {
namespace {

constexpr int64_t kMostGatheredBytes = int64_t{1} << 36;  // gathered.cuh counts 16 bytes in 32 bits

}  // namespace

void check_sizes(const Moe& b) {
  require(b.experts > 0 && b.experts <= QGEMM_MAX_EXPERTS, "experts must be 1 to 2^16");
  require(b.hidden > 0 && b.hidden <= QGEMM_MAX_CHANNELS, "hidden must be 1 to 2^20");
  require(b.inner > 0 && b.inner <= QGEMM_MAX_CHANNELS / 2, "inner must be 1 to 2^19");
  require(!(b.ids && b.counts), "a block takes ids or counts, not both");
  require(b.masked() || b.top_k > 0, "top_k must be positive");
  check_slots(b.tokens, b.masked() ? 1 : b.top_k);
  require(b.activation >= QGEMM_SWIGLU && b.activation <= QGEMM_GEGLU_TANH,
          "activation is not a qgemm_activation");
  require(b.limit >= 0, "limit must be positive, or 0 for none");
  require(b.max_sms >= 0, "max_sms must not be negative");
  const auto check_gemm = [&](qgemm_format format, int n, int k) {
    check_sizes(qgemm_matmul_args{format, b.masked() ? QGEMM_MASKED : QGEMM_OFFSETS, b.experts,
                                  b.rows(), n, k});
  };
  check_gemm(b.gate_up.format, 2 * b.inner, b.hidden);
  check_gemm(b.down.format, b.hidden, b.inner);
  require(!b.first().weight_only() || 2 * int64_t{b.tokens} * b.hidden < kMostGatheredBytes,
          "16-bit tokens must be below 64 GB");
}

void check_tensors(const Moe& b, const Scratch& scratch) {
  require(b.x && b.out, "x and out are needed");
  require(!b.x_scale.data || (aligned(b.x, b.x_pitch) && b.x_pitch >= b.hidden &&
                              b.x_pitch < kMostGatheredBytes / b.tokens),
          "FP8 x and x_pitch must be aligned to 16 bytes, with x_pitch at least hidden, and x "
          "below 64 GB");
  require((b.x_scale.data || is_dtype(b.x_dtype)) && is_dtype(b.out_dtype) &&
              (b.masked() || is_dtype(b.weights_dtype)),
          "a dtype must be QGEMM_BF16, QGEMM_FP16 or QGEMM_FP32");
  if (!b.masked()) {
    require(b.ids && b.weights, "a block needs ids and weights, or counts");
    check_ids(b.routed_ids());
  }
  require(aligned(b.workspace) && b.workspace_bytes >= scratch.bytes,
          "workspace must be aligned to 16 bytes, and hold what qgemm_moe_workspace_bytes says");
  check_weight(b.gate_up, 2 * b.inner, b.hidden);
  check_weight(b.down, b.hidden, b.inner);
  require(!b.masked() || b.out_dtype != QGEMM_FP32, "a masked out must be bfloat16 or float16");
  require(has_short_rows(b.x_scale), "x_scale's row stride must fit in 32 bits");
}

}  // namespace qgemm
