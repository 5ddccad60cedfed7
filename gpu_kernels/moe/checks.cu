// What the C interface refuses of a block's arguments.
#include "gemm/plan/checks.h"
#include "moe/moe.h"

namespace qgemm {
namespace {

constexpr int64_t kMostGatheredBytes = int64_t{1} << 36;  // gathered.cuh counts 16 bytes in 32 bits

}  // namespace

void check_sizes(const Moe& moe) {
  require(moe.experts > 0 && moe.experts <= QGEMM_MAX_EXPERTS, "experts must be 1 to 2^16");
  require(moe.hidden > 0 && moe.hidden <= QGEMM_MAX_CHANNELS, "hidden must be 1 to 2^20");
  require(moe.inner > 0 && moe.inner <= QGEMM_MAX_CHANNELS / 2, "inner must be 1 to 2^19");
  require(!(moe.ids && moe.counts), "a block takes ids or counts, not both");
  require(moe.masked() || moe.top_k > 0, "top_k must be positive");
  check_slots(moe.tokens, moe.masked() ? 1 : moe.top_k);
  require(moe.activation >= QGEMM_SWIGLU && moe.activation <= QGEMM_GEGLU_TANH,
          "activation is not a qgemm_activation");
  require(moe.limit >= 0, "limit must be positive, or 0 for none");
  require(moe.max_sms >= 0, "max_sms must not be negative");
  const auto check_gemm = [&](qgemm_format format, int n, int k) {
    check_sizes(qgemm_matmul_args{format, moe.masked() ? QGEMM_MASKED : QGEMM_OFFSETS, moe.experts,
                                  moe.rows(), n, k});
  };
  check_gemm(moe.gate_up.format, 2 * moe.inner, moe.hidden);
  check_gemm(moe.down.format, moe.hidden, moe.inner);
  require(!moe.first().weight_only() || 2 * int64_t{moe.tokens} * moe.hidden < kMostGatheredBytes,
          "16-bit tokens must be below 64 GB");
}

void check_tensors(const Moe& moe, const Scratch& scratch) {
  require(moe.x && moe.out, "x and out are needed");
  require(!moe.x_scale.data || (aligned(moe.x, moe.x_pitch) && moe.x_pitch >= moe.hidden &&
                                moe.x_pitch < kMostGatheredBytes / moe.tokens),
          "FP8 x and x_pitch must be aligned to 16 bytes, with x_pitch at least hidden, and x "
          "below 64 GB");
  require((moe.x_scale.data || is_dtype(moe.x_dtype)) && is_dtype(moe.out_dtype) &&
              (moe.masked() || is_dtype(moe.weights_dtype)),
          "a dtype must be QGEMM_BF16, QGEMM_FP16 or QGEMM_FP32");
  if (!moe.masked()) {
    require(moe.ids && moe.weights, "a block needs ids and weights, or counts");
    check_ids(moe.routed_ids());
  }
  require(aligned(moe.workspace) && moe.workspace_bytes >= scratch.bytes,
          "workspace must be aligned to 16 bytes, and hold what qgemm_moe_workspace_bytes says");
  check_weight(moe.gate_up, 2 * moe.inner, moe.hidden);
  check_weight(moe.down, moe.hidden, moe.inner);
  require(!moe.masked() || moe.out_dtype != QGEMM_FP32, "a masked out must be bfloat16 or float16");
  require(has_short_rows(moe.x_scale), "x_scale's row stride must fit in 32 bits");
}

}  // namespace qgemm
