// Describes a block's two GEMMs, and chooses what to fuse into them.
#include <algorithm>
#include <cmath>
#include <limits>

#include "gemm/plan/choose.h"
#include "gemm/plan/cost_model.h"
#include "moe/moe.h"

namespace qgemm {
namespace {

constexpr double kStreamingRate = 2800;  // bytes a nanosecond, of the kernels around the GEMMs
constexpr double kShortKernel = 2500;    // nanoseconds that a launch adds, however little it does
constexpr double kLateStart = 500;       // nanoseconds, if a GEMM must wait to ask for its weights
constexpr int kLeastGatedRows = 12;      // of an expert; with fewer, gating saves too few bytes

// Sorted copies of the tokens cost more while weights stream, as the two crowd each other out of
// the L2.
constexpr double kCrowdingRate = 800;
constexpr double kMemoryBound = 0.7;  // the share of a GEMM's time that its weights then take

// With more slots whose experts are held here, the launches that going by slot saves hardly count.
constexpr int kMostHeldSlots = 64;

// This many repeated weights cost as much as going by slot saves in launches. They mostly hit the
// L2, but those of four bits have to be decoded again.
double most_repeated_weights(const FormatTraits& format) { return format.four_bit() ? 16e6 : 64e6; }

// What both GEMMs share, whatever is fused.
Gemm projection(const Moe& moe, const Scratch& scratch, const qgemm_projection& weight, int n,
                int k) {
  Gemm gemm = {};
  set_weight(gemm, weight);
  gemm.grouping = moe.masked() ? QGEMM_MASKED : QGEMM_OFFSETS;
  gemm.groups = moe.masked() ? moe.counts : scratch.offsets;
  gemm.experts = moe.experts, gemm.rows = moe.rows(), gemm.n = n, gemm.k = k;
  gemm.expected_rows = moe.masked() ? moe.expected_rows : 0;
  gemm.total_experts = moe.masked() ? 0 : moe.total_experts;
  gemm.a_scale_rows = 1;
  gemm.out_dtype = QGEMM_BF16;
  gemm.fast_sum = moe.fast_sum, gemm.batch_invariant = moe.batch_invariant;
  gemm.activation = Activation::of(moe.activation, moe.limit);
  gemm.in_moe = gemm.followed = true;
  return gemm;
}

// A loader reads column-major block scales fastest, unless it gathers them.
void read_from(Gemm& gemm, const OperandRows& rows) {
  const bool by_token = gemm.source_rows && traits_of(gemm.format).block_scales();
  gemm.a = rows.data, gemm.a_pitch = rows.pitch;
  gemm.a_scale = by_token ? qgemm_scales{rows.scales, 0, ceil_div(gemm.k, kBlockK), 1}
                          : qgemm_scales{rows.scales, gemm.rows / gemm.experts, 1, gemm.rows};
}

// By slot, an expert is multiplied once for each token that chose it. This counts the weights of
// those repeats, if tokens choose at random.
double repeated_weights(const Moe& moe) {
  const double chance = std::min(double(moe.top_k) / moe.choices(), 1.0);
  const double repeats = moe.experts * (moe.tokens * chance - 1 + std::pow(1 - chance, moe.tokens));
  return repeats * 3 * moe.hidden * moe.inner;
}

// The ways to weigh for one step: 0 is without it, and 1 with it.
struct Options {
  int first, last;
};

Options options(qgemm_choice choice, bool can_take, bool can_leave, const char* refusal) {
  const Options left = {choice == QGEMM_ALWAYS || !can_leave, choice != QGEMM_NEVER && can_take};
  require(left.first <= left.last, refusal);
  return left;
}

// What the first GEMM's epilogue does.
enum Gate { kUngated, kStoresBf16, kStoresFp8 };

class Planner {
 public:
  Planner(const Moe& moe, const Scratch& scratch, const qgemm_moe_plan& wish, const Gpu& gpu)
      : moe_(moe), scratch_(scratch), wish_(wish), gpu_(gpu) {
    plan_.gate_up = projection(moe, scratch, moe.gate_up, 2 * moe.inner, moe.hidden);
    plan_.gate_up.out = scratch.gate_up;
    if (!moe.x_scale.data && moe.x_dtype == QGEMM_FP16) plan_.gate_up.a_dtype = QGEMM_FP16;
    plan_.down = projection(moe, scratch, moe.down, moe.hidden, moe.inner);
    plan_.down.out = moe.masked() ? moe.out : scratch.y;
    if (moe.masked()) plan_.down.out_dtype = moe.out_dtype, plan_.down.followed = false;
    plan_.down.settled = true;
  }

  MoePlan plan() {
    if (!plan_by_slot()) plan_by_expert();
    require(plan_.gate_up_plan.variant && plan_.down_plan.variant,
            "no kernel fits this block and plan");
    return plan_;
  }

 private:
  TimedPlan choose(const Gemm& gemm, const qgemm_plan& wish) const {
    return choose_plan({gemm, gpu_}, wish);
  }

  bool plan_by_slot() {
    const Moe& moe = moe_;
    const char* refusal =
        "by_slot needs few routed slots, aligned 16-bit rows of at most 8192, and a format with "
        "such a kernel";
    const auto fits = [](int k) { return k % kVectorWidth == 0 && k <= kMaxSlotK; };
    const bool possible =
        !moe.masked() && moe.rows() <= kMostSlots && !moe.x_scale.data &&
        moe.x_dtype != QGEMM_FP32 && reinterpret_cast<uintptr_t>(moe.x) % QGEMM_ALIGNMENT == 0 &&
        fits(moe.hidden) && fits(moe.inner) && wish_.gather_in_loads != QGEMM_ALWAYS &&
        wish_.gated_epilogue != QGEMM_ALWAYS;
    const Options ways = options(wish_.by_slot, possible, true, refusal);
    const bool pays = held_rows(plan_.gate_up) <= kMostHeldSlots &&
                      repeated_weights(moe) <= most_repeated_weights(moe.first());
    if (!ways.last || (!ways.first && !pays)) return false;

    Gemm first = plan_.gate_up, second = plan_.down;
    first.a = moe.x, first.top_k = moe.top_k;
    // Some CTAs may still be reading gate_up when others store y, so it goes where y is not.
    second.a = first.out = scratch_.slot_gate_up;
    for (Gemm* gemm : {&first, &second})
      gemm->fusion = Fusion::kBySlot, gemm->ids = moe.routed_ids();
    const Plan first_plan = choose(first, wish_.gate_up).plan,
               second_plan = choose(second, wish_.down).plan;
    if (!options(wish_.by_slot, first_plan.variant && second_plan.variant, true, refusal).last)
      return false;
    plan_ = {first, second, first_plan, second_plan};
    return true;
  }

  // Gate and up, with the choices applied.
  Gemm first_gemm(bool gathers, Gate gate) const {
    const Moe& moe = moe_;
    Gemm gemm = plan_.gate_up;
    if (gathers) gemm.source_rows = scratch_.source_rows;
    read_from(gemm, scratch_.x);
    const bool reads_x = moe.x_is_operand() && (gathers || moe.masked());
    if (reads_x) gemm.a = moe.x, gemm.a_pitch = moe.x_scale.data ? moe.x_pitch : 2 * moe.hidden;
    // A scale for each FP8 token goes to the sum, so that its codes are widened exactly.
    if (reads_x || (moe.first().weight_only() && moe.x_scale.block_stride == 0))
      gemm.a_scale = moe.x_scale;
    // Any other kernel that makes the operand waits for the groups before it lets this GEMM start.
    gemm.settled = !gathers && !reads_x;
    if (gate == kUngated) return gemm;
    gemm.fusion = Fusion::kGated;
    if (gate == kStoresFp8) gemm.out_scales = scratch_.h.scales;
    if (gemm.out_scales || moe.second().weight_only()) gemm.out = scratch_.h.data;
    return gemm;
  }

  // The nanoseconds of the short kernels' work that depends on the choices.
  double time_around(const Gemm& first, double estimate) const {
    const Moe& moe = moe_;
    const double rows = held_rows(first);
    const double weights =
        guess_workload({first, gpu_}).groups * moe.first().sizes(first.n, first.k).bytes();
    const double rate = weights / kMachineCost.memory_rate > kMemoryBound * estimate
                            ? kCrowdingRate
                            : kStreamingRate;
    double time = (first.a == moe.x ? 0 : kShortKernel) + (first.settled ? 0 : kLateStart);
    if (!first.source_rows) time += rows * moe.hidden * moe.first().activation_bytes() / rate;
    if (first.out == scratch_.h.data) return time;
    const int bytes_of_h =
        (first.fusion == Fusion::kGated ? 2 : 4) + moe.second().activation_bytes();
    return time + kShortKernel + rows * moe.inner * bytes_of_h / kStreamingRate;
  }

  void plan_by_expert() {
    const Moe& moe = moe_;
    const Options gathers =
        options(wish_.gather_in_loads, !moe.masked(), moe.masked() || !moe.x_scale.data,
                "gather_in_loads is for routed rows, and routed FP8 rows need it");
    const bool can_store_fp8 =
        moe.first().takes_block_scales() && moe.second().takes_block_scales();
    // Gating changes a rounding, and whether it pays depends on the batch.
    const bool can_gate = moe.inner % kBlockN == 0 && !moe.batch_invariant &&
                          (can_store_fp8 || !moe.first().block_scales());
    const bool worth_weighing = wish_.gated_epilogue == QGEMM_ALWAYS ||
                                moe.second().weight_only() ||
                                rows_of_expert(plan_.gate_up) >= kLeastGatedRows;
    const Options gates =
        options(wish_.gated_epilogue, can_gate && worth_weighing, true,
                "gated_epilogue needs inner a multiple of 128, no batch_invariant, and after "
                "block_fp8 a second projection in fp8 or block_fp8");
    const Gate last_gate = !gates.last ? kUngated : can_store_fp8 ? kStoresFp8 : kStoresBf16;

    read_from(plan_.down, scratch_.h);
    MoePlan best = plan_;
    double best_time = std::numeric_limits<double>::infinity();
    for (int gather = gathers.first; gather <= gathers.last; ++gather) {
      for (int gate = gates.first; gate <= last_gate; ++gate) {
        const Gemm first = first_gemm(gather, Gate(gate));
        Gemm second = plan_.down;
        second.block_scaled = gate == kStoresFp8;
        const TimedPlan of_first = choose(first, wish_.gate_up),
                        of_second = choose(second, wish_.down);
        const double time =
            of_first.estimate + time_around(first, of_first.estimate) + of_second.estimate;
        if (time < best_time)
          best_time = time, best = {first, second, of_first.plan, of_second.plan};
      }
    }
    plan_ = best;
  }

  const Moe& moe_;
  const Scratch& scratch_;
  const qgemm_moe_plan& wish_;
  const Gpu gpu_;
  MoePlan plan_ = {};
};

}  // namespace

MoePlan plan_moe(const Moe& moe, const Scratch& scratch, const qgemm_moe_plan& wish,
                 const Gpu& gpu) {
  return Planner(moe, scratch, wish, gpu).plan();
}

Lookahead look_ahead_at(const Gemm& gemm) {
  const FormatTraits& traits = traits_of(gemm.format);
  const PackedSizes sizes = traits.sizes(gemm.n, traits.strided ? gemm.w_pitch : gemm.k);
  const int64_t values = sizes.bytes(), meta = sizes.meta_words * 4;
  const double experts = double(kPrefetchBytes) / (values + meta);
  const int whole = std::max<int>(std::lround(experts), 1);
  const auto start_of = [&](const void* data, int64_t size) {
    return Lookahead::Array{static_cast<const uint8_t*>(data), size,
                            int(size * std::min(experts / whole, 1.0)) / 16 * 16};
  };
  return {{start_of(gemm.w, values), start_of(gemm.w_meta, meta)}, whole};
}

}  // namespace qgemm
