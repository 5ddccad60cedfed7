#include <algorithm>
#include <array>
#include <limits>
#include <map>

#include "gemm/plan/choose.h"
#include "gemm/plan/cost_model.h"
#include "gemm/plan/variants.h"

namespace qgemm {
namespace {

constexpr int kLeastSpacing = 32;       // shorter tiles only read the weights more often
constexpr int kLeastBusySpacing = 128;  // the same, when every SM has work anyway

using Spacings = std::array<int, 7>;  // 0 is none

// The fewest row tiles; a few more; and as many as fill the last wave, or one more wave.
Spacings dense_spacings(int rows, const Variant& variant, int channel_tiles, int multiprocessors) {
  if (variant.row_step > kChunkRows) {  // whole slabs: a mix of the two heights evens nothing out
    return {rows > variant.row_step ? variant.max_rows : 0, variant.row_step};
  }
  const int fewest = ceil_div(rows, variant.max_rows);
  const auto cut = [&](int count) {
    const int spacing = ceil_div(rows, count);
    return count > fewest && spacing >= kLeastSpacing ? spacing : 0;
  };
  const auto fill = [&](int more_waves) {
    if (fewest == 1) return 0;
    const int64_t waves = (int64_t{fewest} * channel_tiles - 1) / multiprocessors + 1 + more_waves;
    return cut(waves * multiprocessors / channel_tiles);
  };
  return {ceil_div(rows, fewest), cut(fewest + 1), cut(fewest + 2), cut(2 * fewest),
          cut(4 * fewest),        fill(0),         fill(1)};
}

// A tile that is too tall costs only some depth of the ring, so there is room for skewed routing.
// Shorter ones are for large groups, or for SMs that would be idle.
Spacings grouped_spacings(const Workload& load, const Variant& variant, int channel_tiles,
                          int multiprocessors) {
  const auto round_up = [&](int rows) {
    return ceil_div(rows, variant.row_step) * variant.row_step;
  };
  const int large = std::min<double>(load.rows + 2.5 * load.spread, load.most_rows);
  if (variant.row_step > kChunkRows && 2 * large <= variant.row_step) return {};  // mostly padding
  const int fewest = ceil_div(large, variant.max_rows);
  const auto cut = [&](int count) {
    const int spacing = round_up(ceil_div(large, count));
    const bool idle = load.groups * count * channel_tiles <= multiprocessors;
    return spacing >= (idle ? kLeastSpacing : kLeastBusySpacing) ? spacing : 0;
  };
  return {round_up(std::min({2 * round_up(large), load.most_rows, variant.max_rows})), cut(fewest),
          cut(fewest + 1)};
}

Spacings spacings_of(const Workload& load, const Variant& variant, const qgemm_plan& wish,
                     int channel_tiles, int multiprocessors) {
  if (variant.fusion == Fusion::kBySlot) return {variant.row_step};
  if (wish.row_spacing) return {wish.row_spacing <= variant.max_rows ? wish.row_spacing : 0};
  const Spacings spacings =
      load.spread > 0 ? grouped_spacings(load, variant, channel_tiles, multiprocessors)
                      : dense_spacings(load.rows, variant, channel_tiles, multiprocessors);
  return (wish.variant || variant.fusion != Fusion::kNone) && spacings == Spacings{}
             ? Spacings{variant.row_step}
             : spacings;
}

template <class Visit>
void visit_plans(const Problem& problem, const qgemm_plan& wish, Visit visit) {
  const Workload load = guess_workload(problem);
  const int sms = problem.gpu.sms();
  const Variant* const named = wish.variant ? &variant_named(wish.variant) : nullptr;
  // Splitting K changes the order of the additions.
  const int most_splits = problem.batch_invariant ? 1 : ceil_div(problem.k, kBlockK);

  for (const Variant& variant : variants_of(problem.format)) {
    if (variant.fusion != problem.fusion || !variant.serves(problem)) continue;
    if (variant.stores_fp8 != problem.stores_fp8) continue;
    if (problem.block_scales() && variant.activations == Activations::kFp8ByToken) continue;
    if (named ? &variant != named : problem.gpu.leaves_others() && variant.ctas_per_sm > 1)
      continue;
    const auto weigh = [&](int spacing, int splits) {
      if (!variant.few_rows && splits > problem.gpu.max_cluster) return;
      const Plan plan = make_plan(problem, variant, spacing, splits);
      if (plan.stages > 0) visit(TimedPlan{plan, estimate(problem, load, plan)});
    };
    if (variant.few_rows) {
      for (int warps = 1; warps <= std::min(most_splits, kMostWarps); ++warps) {
        if (wish.splits ? warps == wish.splits : warps % 2 == 0 || warps == most_splits)
          weigh(0, warps);
      }
      continue;
    }
    const int channel_tiles = ceil_div(problem.n, variant.channels);
    const Spacings spacings = spacings_of(load, variant, wish, channel_tiles, sms);
    for (auto spacing = spacings.begin(); spacing != spacings.end(); ++spacing) {
      if (*spacing == 0 || std::count(spacings.begin(), spacing, *spacing)) continue;
      if (wish.splits <= most_splits) weigh(*spacing, std::max(wish.splits, 1));
      if (wish.splits) continue;
      const double tiles = load.groups * ceil_div(load.rows, *spacing) * channel_tiles;
      for (const int splits : {2, 3, 4, 6, 8}) {
        if (2 * splits > most_splits || tiles * splits > usable_sms(variant, sms, splits)) break;
        weigh(*spacing, splits);
      }
    }
  }
}

TimedPlan search(const Problem& problem, const qgemm_plan& wish) {
  TimedPlan best = {{}, std::numeric_limits<double>::infinity()};
  visit_plans(problem, wish, [&](const TimedPlan& each) {
    if (each.estimate < best.estimate) best = each;
  });
  return best;
}

}  // namespace

// A model's layers ask the same few questions, and a block's searches take the host as long as two
// of its launches.
TimedPlan choose_plan(const Problem& problem, const qgemm_plan& wish) {
  if (wish.variant || wish.row_spacing || wish.splits) return search(problem, wish);
  constexpr size_t kMostAnswers = 4096;
  thread_local std::map<Problem, TimedPlan> answers;
  if (const auto known = answers.find(problem); known != answers.end()) return known->second;
  if (answers.size() == kMostAnswers) answers.clear();
  return answers[problem] = search(problem, wish);
}

std::vector<TimedPlan> rank_plans(const Problem& problem) {
  std::vector<TimedPlan> plans;
  visit_plans(problem, {}, [&](const TimedPlan& each) { plans.push_back(each); });
  std::stable_sort(plans.begin(), plans.end(),
                   [](const TimedPlan& a, const TimedPlan& b) { return a.estimate < b.estimate; });
  return plans;
}

}  // namespace qgemm
