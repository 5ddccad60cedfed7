// Chooses a plan by estimating the time of each sensible one.
//
// Times are in nanoseconds. The constants here and in each format's kCost are one least-squares fit
// to about 5,000 timed plans of 300 problems on an H100.
#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "gemm/plan.h"
#include "status.h"

namespace qgemm {
namespace {

constexpr double kBytesPerNs = 3340;
constexpr double kRereadShare = 0.118;  // of the weights, fetched again by each further row tile
constexpr double kLoadLatency = 577;
constexpr double kTokenLoad = 0.826;  // a row and K block
constexpr double kTileStart = 359;
constexpr double kFinishRow = 5.26;  // a row of 128 channels
constexpr double kSendRow = 26.8;    // the same, to another CTA
constexpr double kClusterMember = 129;
constexpr double kOverlapOnIdleSms = 961;  // saved when the next launch can start beside this one
constexpr double kOverlapOnSharedSms = 427;

// A maximum with a rounded corner: two limits that are nearly equal hinder each other.
double slowest(double a, double b, double c = 0) {
  const auto fourth = [](double x) { return x * x * (x * x); };
  return std::sqrt(std::sqrt(fourth(a) + fourth(b) + fourth(c)));
}

// What the host can guess of the groups, whose true sizes are on the device.
struct Workload {
  double groups;        // that have any rows
  double rows, spread;  // of such a group: mean and standard deviation
  int most_rows;
};

Workload guess_workload(const qgemm_matmul_args& args) {
  if (args.experts == 1) return {1, double(expected_rows(args)), 0, args.rows};
  const double mean = expected_rows(args);
  const double used = 1 - std::exp(-mean);  // as for tokens routed at random
  return {std::max(args.experts * used, 1.0), mean / used, 1.2 * std::sqrt(mean / used),
          args.grouping == QGEMM_MASKED ? args.rows / args.experts : args.rows};
}

double mean_row_tiles(const Workload& load, int tile_rows) {
  const auto tiles = [&](double deviations) {
    const int rows = std::clamp<int>(load.rows + deviations * load.spread, 1, load.most_rows);
    return ceil_div(rows, tile_rows);
  };
  return 0.3 * tiles(-1) + 0.35 * tiles(0) + 0.3 * tiles(1) + 0.05 * tiles(3);
}

double estimate(const qgemm_matmul_args& args, const Workload& load, const Plan& plan,
                int multiprocessors) {
  const Variant& variant = *plan.variant;
  const StepCost& cost = variant.cost;
  const double splits = plan.splits, weight_tiles = variant.channels / kBlock,
               step = variant.row_step;
  const double blocks = ceil_div(ceil_div(args.k, kBlock), plan.splits);
  const double row_tiles = mean_row_tiles(load, plan.tile_rows);
  const double rows =
      std::clamp<double>(load.spread ? load.rows / row_tiles + step / 2
                                     : std::ceil(load.rows / step / std::round(row_tiles)) * step,
                         step, plan.tile_rows);
  const double ctas = load.groups * (load.spread ? row_tiles : std::round(row_tiles)) *
                      ceil_div(args.n, variant.channels) * splits;

  // One CTA's tile.
  const double throughput = weight_tiles * (cost.fixed + cost.row * rows) + kTokenLoad * rows;
  const double chain = weight_tiles * (cost.serial + cost.row * rows / 2);
  const double sending =
      splits > 1 ? kClusterMember * splits + kSendRow * rows * weight_tiles * (1 - 1 / splits) : 0;
  const double ends = kTileStart + kFinishRow * rows * weight_tiles / splits + sending;
  const double bytes =
      weight_tiles * blocks * cost.weight_bytes * (1 + kRereadShare * (row_tiles - 1)) / row_tiles +
      load.groups * load.rows * (args.k + 2.0 * args.n) / ctas;

  // A cluster lies within one GPC, so large ones leave some SMs unused.
  const double sms = multiprocessors * (splits <= 2 ? 1 : splits <= 4 ? 0.91 : 0.79);
  const auto wave = [&](double running) {
    const double sharers = running > sms ? 2 : 1;
    const double tile =
        blocks * slowest(sharers * throughput, chain, kLoadLatency / plan.stages) + ends;
    const double memory = running * bytes / kBytesPerNs;
    return std::sqrt(slowest(tile * tile, memory * memory));
  };
  const double resident = sms * variant.ctas_per_sm, full_waves = std::ceil(ctas / resident) - 1;
  const double idle = std::clamp(double(multiprocessors) / plan.ctas - 1, 0.0, 1.0);
  return full_waves * wave(resident) + wave(ctas - full_waves * resident) -
         kOverlapOnIdleSms * idle - kOverlapOnSharedSms * (variant.ctas_per_sm - 1);
}

}  // namespace

Plan choose_plan(const qgemm_matmul_args& args, const Variants& variants, int multiprocessors) {
  const Workload load = guess_workload(args);
  // A tile that is too tall costs only some depth of the ring, so groups get room for skewed
  // routing.
  const int rows =
      std::min<double>(load.spread ? 2 * (load.rows + 3 * load.spread) : load.rows, load.most_rows);
  // Splitting K changes the order of the additions.
  const int most_splits = args.batch_invariant ? 1 : ceil_div(args.k, kBlock) / 2;

  Plan best = {};
  double best_time = std::numeric_limits<double>::infinity();
  for (const Variant& variant : variants) {
    const int fewest = ceil_div(rows, variant.max_rows);
    int previous = 0;
    for (const int row_tiles : {fewest, fewest + 1, fewest + 2, 4 * fewest}) {
      const int tile_rows =
          load.spread && row_tiles == fewest && fewest > 1
              ? variant.max_rows
              : ceil_div(ceil_div(rows, variant.row_step), row_tiles) * variant.row_step;
      if (tile_rows == std::exchange(previous, tile_rows)) continue;
      const double tiles =
          load.groups * ceil_div(load.rows, tile_rows) * ceil_div(args.n, variant.channels);
      if (row_tiles > fewest && load.spread && tiles > multiprocessors) break;
      for (const int splits : {1, 2, 3, 4, 6, 8}) {
        if (splits > 1 &&
            (splits > most_splits || tiles * splits > multiprocessors * variant.ctas_per_sm))
          break;
        const Plan plan = make_plan(args, variant, tile_rows, splits, multiprocessors);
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
