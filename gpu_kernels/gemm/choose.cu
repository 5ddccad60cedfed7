// Lists the sensible plans for a problem, and takes the one that the cost model finds fastest.
#include <algorithm>
#include <array>
#include <limits>

#include "gemm/cost_model.h"
#include "status.h"

namespace qgemm {
namespace {

constexpr int kLeastSpacing = 32;  // shorter tiles only read the weights more often

using Spacings = std::array<int, 7>;  // 0 is none

// The fewest row tiles; a few more; and as many as fill the last wave, or one more wave.
Spacings dense_spacings(int rows, const Variant& variant, int channel_tiles, int multiprocessors) {
  if (variant.row_step > kChunk) {  // whole slabs: a mix of the two heights evens nothing out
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
  if (variant.row_step > kChunk && 2 * large <= variant.row_step) return {};  // mostly padding
  const int fewest = ceil_div(large, variant.max_rows);
  const auto cut = [&](int count) {
    const int spacing = round_up(ceil_div(large, count));
    const bool idle = load.groups * count * channel_tiles <= multiprocessors;
    return spacing >= (idle ? kLeastSpacing : kBlock) ? spacing : 0;
  };
  return {round_up(std::min({2 * round_up(large), load.most_rows, variant.max_rows})), cut(fewest),
          cut(fewest + 1)};
}

}  // namespace

Plan choose_plan(const qgemm_matmul_args& args, const Variants& variants, int multiprocessors) {
  const Workload load = guess_workload(args);
  // Splitting K changes the order of the additions.
  const int most_splits = args.batch_invariant ? 1 : ceil_div(args.k, kBlock) / 2;

  Plan best = {};
  double best_time = std::numeric_limits<double>::infinity();
  for (const Variant& variant : variants) {
    const int channel_tiles = ceil_div(args.n, variant.channels);
    const Spacings spacings =
        load.spread > 0 ? grouped_spacings(load, variant, channel_tiles, multiprocessors)
                        : dense_spacings(load.rows, variant, channel_tiles, multiprocessors);
    for (auto spacing = spacings.begin(); spacing != spacings.end(); ++spacing) {
      if (*spacing == 0 || std::count(spacings.begin(), spacing, *spacing)) continue;
      const double tiles = load.groups * ceil_div(load.rows, *spacing) * channel_tiles;
      for (const int splits : {1, 2, 3, 4, 6, 8}) {
        const bool one_wave = tiles * splits <= usable_sms(multiprocessors, splits);
        if (splits > 1 && (splits > most_splits || !one_wave)) break;
        const Plan plan = make_plan(args, variant, *spacing, splits, multiprocessors);
        if (plan.stages == 0) continue;
        const double time = estimate(args, load, plan, multiprocessors);
        if (time < best_time) best = plan, best_time = time;
      }
    }
  }
  require(best.variant, "no kernel fits this problem");
  return best;
}

}  // namespace qgemm
