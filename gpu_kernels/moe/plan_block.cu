// Describes a block's two GEMMs, and chooses what to fuse into them.
#include <algorithm>

#include "gemm/choose.h"
#include "moe/block.h"

namespace qgemm {
namespace {

// What both GEMMs share, whatever is fused.
Gemm projection(const Block& block, const Scratch& scratch, const qgemm_projection& weight, int n,
                int k) {
  Gemm gemm = {};
  gemm.format = weight.format;
  gemm.grouping = block.masked() ? QGEMM_MASKED : QGEMM_OFFSETS;
  gemm.groups = block.masked() ? block.counts : scratch.offsets;
  gemm.experts = block.experts, gemm.rows = block.rows(), gemm.n = n, gemm.k = k;
  gemm.expected_rows = block.expected_rows;
  gemm.a_scale_rows = 1;
  gemm.w = weight.w, gemm.w_pitch = weight.w_pitch, gemm.w_meta = weight.w_meta;
  gemm.w_scale = weight.w_scale, gemm.w_scale_dtype = weight.w_scale_dtype;
  gemm.bias = weight.bias, gemm.bias_expert_stride = weight.bias_expert_stride;
  gemm.bias_dtype = weight.bias_dtype;
  gemm.out_dtype = QGEMM_BF16;
  gemm.promote = block.promote, gemm.batch_invariant = block.batch_invariant;
  gemm.activation = Activation::of(block.activation, block.limit);
  if (qgemm_knobs[2]) gemm.activation.plain = 2;
  return gemm;
}

// A loader reads column-major block scales fastest, unless it gathers them.
void read_from(Gemm& gemm, const Fp8Rows& rows) {
  const bool by_token = gemm.source_rows && traits_of(gemm.format).block_scales();
  gemm.a = rows.codes, gemm.a_pitch = rows.pitch;
  gemm.a_scale = by_token ? qgemm_scales{rows.scales, 0, ceil_div(gemm.k, kBlockK), 1}
                          : qgemm_scales{rows.scales, gemm.rows / gemm.experts, 1, gemm.rows};
}

bool decide(qgemm_choice choice, bool possible, bool needed, bool pays, const char* refusal) {
  require(choice == QGEMM_ALWAYS ? possible : choice != QGEMM_NEVER || !needed, refusal);
  return choice == QGEMM_CHOOSE ? possible && (needed || pays) : choice == QGEMM_ALWAYS;
}

class Planner {
 public:
  Planner(const Block& block, const Scratch& scratch, const qgemm_moe_plan& wish,
          int multiprocessors)
      : block_(block), scratch_(scratch), wish_(wish), multiprocessors_(multiprocessors) {
    plan_.gate_up = projection(block, scratch, block.gate_up, 2 * block.inner, block.hidden);
    plan_.gate_up.out = scratch.gate_up;
    plan_.down = projection(block, scratch, block.down, block.hidden, block.inner);
    plan_.down.out = block.masked() ? block.out : scratch.y;
    if (block.masked()) plan_.down.out_dtype = block.out_dtype;
    plan_.down.settled = qgemm_knobs[3] == 0;
  }

  BlockPlan plan() {
    if (!plan_by_slot()) plan_by_expert();
    require(plan_.gate_up_plan.variant && plan_.down_plan.variant,
            "no kernel fits this block and plan");
    return plan_;
  }

 private:
  TimedPlan choose(const Gemm& gemm, qgemm_plan wish) const {
    wish.max_sms = block_.max_sms;
    return choose_plan(gemm, wish, multiprocessors_);
  }

  bool plan_by_slot() {
    const Block& b = block_;
    const char* refusal =
        "by_slot needs few routed slots, aligned 16-bit rows of at most 8192, and a format with "
        "such a kernel";
    const auto fits = [](int k) { return k % kVectorWidth == 0 && k <= kMaxSlotK; };
    const bool possible =
        !b.masked() && b.rows() <= kMostSlots && !b.x_scale.data && b.x_dtype != QGEMM_FP32 &&
        reinterpret_cast<uintptr_t>(b.x) % QGEMM_ALIGNMENT == 0 && fits(b.hidden) &&
        fits(b.inner) && wish_.gather_in_loads != QGEMM_ALWAYS &&
        wish_.gated_epilogue != QGEMM_ALWAYS;
    if (!decide(wish_.by_slot, possible, false, b.tokens == 1, refusal)) return false;

    Gemm first = plan_.gate_up, second = plan_.down;
    first.a = b.x, first.a_dtype = b.x_dtype, first.top_k = b.top_k;
    // Some CTAs may still be reading gate_up when others store y, so it goes where y is not.
    second.a = first.out = scratch_.slot_gate_up;
    for (Gemm* gemm : {&first, &second}) gemm->fusion = Fusion::kBySlot, gemm->ids = b.routed_ids();
    const Plan first_plan = choose(first, wish_.gate_up).plan,
               second_plan = choose(second, wish_.down).plan;
    if (!decide(wish_.by_slot, first_plan.variant && second_plan.variant, false, true, refusal))
      return false;
    plan_ = {true, false, false, first, second, first_plan, second_plan};
    return true;
  }

  void plan_by_expert() {
    const Block& b = block_;
    Gemm& first = plan_.gate_up;
    const float rows = expected_rows(first);
    plan_.gather_in_loads =
        decide(wish_.gather_in_loads, !b.masked(), !b.masked() && b.x_scale.data, true,
               "gather_in_loads is for routed rows, and routed FP8 rows need it");
    if (plan_.gather_in_loads) first.source_rows = scratch_.source_rows;
    read_from(first, scratch_.x);
    if (b.x_is_operand()) first.a = b.x, first.a_pitch = b.x_pitch, first.a_scale = b.x_scale;
    // A kernel that makes the operand waits for the groups before it lets this GEMM start.
    first.settled = !plan_.gather_in_loads && !b.x_is_operand() && qgemm_knobs[3] == 0;
    read_from(plan_.down, scratch_.h);

    Gemm gated = first;
    gated.fusion = Fusion::kGated;
    if (b.gate_up_by_blocks()) gated.out = scratch_.h.codes, gated.out_scales = scratch_.h.scales;
    // Gating changes a rounding, and whether it pays depends on the batch.
    const bool possible = b.inner % kBlockN == 0 && !b.batch_invariant &&
                          (b.down_by_blocks() || !b.gate_up_by_blocks());
    const TimedPlan plain_plan = choose(first, wish_.gate_up);
    const TimedPlan gated_plan = possible ? choose(gated, wish_.gate_up) : TimedPlan{};
    const double elements = double(rows) * b.experts * b.inner;
    const double saved = b.gate_up_by_blocks() ? 1500 + elements * 5 / 2700 : elements * 2 / 2700;
    plan_.gated_epilogue = decide(wish_.gated_epilogue, gated_plan.plan.variant, false,
                                  gated_plan.estimate - saved < plain_plan.estimate,
                                  "gated_epilogue needs inner a multiple of 128, no "
                                  "batch_invariant, and formats with such a kernel");
    if (plan_.gated_epilogue) first = gated;
    plan_.gate_up_plan = (plan_.gated_epilogue ? gated_plan : plain_plan).plan;
    plan_.down_plan = choose(plan_.down, wish_.down).plan;
  }

  const Block& block_;
  const Scratch& scratch_;
  const qgemm_moe_plan& wish_;
  const int multiprocessors_;
  BlockPlan plan_ = {};
};

}  // namespace

BlockPlan plan_block(const Block& block, const Scratch& scratch, const qgemm_moe_plan& wish,
                     int multiprocessors) {
  return Planner(block, scratch, wish, multiprocessors).plan();
}

Lookahead look_ahead_at(const Gemm& gemm, int64_t bytes) {
  const FormatTraits& traits = traits_of(gemm.format);
  const PackedSizes sizes = traits.sizes(gemm.n, traits.strided ? gemm.w_pitch : gemm.k);
  const int64_t values = sizes.bytes(), meta = sizes.meta_words * 4;
  const double experts = double(bytes) / (values + meta);
  if (bytes == 0) return {};
  const int whole = std::max<int>(std::lround(experts), 1);
  const auto start_of = [&](const void* data, int64_t size) {
    return Lookahead::Array{static_cast<const uint8_t*>(data), size,
                            int(size * std::min(experts / whole, 1.0)) / 16 * 16};
  };
  return {{start_of(gemm.w, values), start_of(gemm.w_meta, meta)}, whole};
}

}  // namespace qgemm
