// Chooses a plan by estimating the time of each sensible one.
//
// Times are in nanoseconds. The constants here and in each format's kCost were fitted together
// to 4,500 timed plans of 300 problems on an H100. They rank plans; none is a measurement by
// itself.
#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "gemm/plan.h"
#include "status.h"

namespace qgemm {
namespace {

constexpr double kBytesPerNs = 3540;
constexpr double kRereadShare = 0.064;  // of the weights, fetched again by each further row tile
constexpr double kLoadLatency = 762;
constexpr double kTokenLoad = 0.715;  // a row and K block
constexpr double kTileStart = 331;
constexpr double kFinishRow = 5.0;  // a row of 128 channels
constexpr double kSendRow = 33.7;   // the same, to another CTA
constexpr double kClusterMember = 200;
constexpr double kOverlapOnIdleSms = 1110;  // saved when the next launch can start beside this one
constexpr double kOverlapOnSharedSms = 569;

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
  if (load.spread == 0) return tiles(0);
  return 0.3 * tiles(-1) + 0.35 * tiles(0) + 0.3 * tiles(1) + 0.05 * tiles(3);
}

// A cluster lies within one GPC, so large ones leave some SMs unused.
double usable_sms(int multiprocessors, int splits) {
  return multiprocessors * (splits <= 2 ? 1 : splits <= 4 ? 0.87 : 0.79);
}

// The rows of a tile, rounded up to what takes as long.
double paid_rows(const Workload& load, const Plan& plan, double row_tiles) {
  const double rows = load.rows / row_tiles;
  if (load.spread > 0) return std::clamp<double>(rows + kChunk / 2, kChunk, plan.tile_rows);
  // Slabs of tokens go to the consumers in turn, so an odd one costs as much as two.
  const int step = plan.variant->row_step == kSlab ? kConsumers * kSlab : kChunk;
  return std::ceil(rows / step) * step;
}

double estimate(const qgemm_matmul_args& args, const Workload& load, const Plan& plan,
                int multiprocessors) {
  const Variant& variant = *plan.variant;
  const StepCost& cost = variant.cost;
  const double splits = plan.splits, weight_tiles = variant.channels / kBlock;
  const double blocks = ceil_div(ceil_div(args.k, kBlock), plan.splits);
  const double row_tiles = mean_row_tiles(load, plan.tile_rows);
  const double ctas = load.groups * row_tiles * ceil_div(args.n, variant.channels) * splits;
  const double rows = paid_rows(load, plan, row_tiles);

  // One CTA's tile.
  const double throughput = weight_tiles * (cost.fixed + cost.row * rows) + kTokenLoad * rows;
  const double chain = weight_tiles * (cost.serial + cost.row * rows / 2);
  const double sending =
      splits > 1 ? kClusterMember * splits + kSendRow * rows * weight_tiles * (1 - 1 / splits) : 0;
  const double ends = kTileStart + kFinishRow * rows * weight_tiles / splits + sending;
  const double bytes =
      weight_tiles * blocks * cost.weight_bytes * (1 + kRereadShare * (row_tiles - 1)) / row_tiles +
      load.groups * load.rows * (args.k + 2.0 * args.n) / ctas;

  // The CTAs run in waves, each as slow as a tile or as its bytes.
  const double sms = usable_sms(multiprocessors, plan.splits);
  const auto wave = [&](double running) {
    const double sharers = running > sms ? 2 : 1;
    const double tile =
        blocks * slowest(sharers * throughput, chain, kLoadLatency / (plan.stages - 1)) + ends;
    const double memory = running * bytes / kBytesPerNs;
    return std::sqrt(slowest(tile * tile, memory * memory));
  };
  const double resident = sms * variant.ctas_per_sm, full_waves = std::ceil(ctas / resident) - 1;
  const double last_wave = ctas - full_waves * resident;
  const bool leaves_sms = 2 * last_wave <= multiprocessors &&
                          (full_waves == 0 || variant.ctas_per_sm == 1) &&
                          args.grouping == QGEMM_DENSE;
  const bool shares_sms = variant.ctas_per_sm > 1 && ctas <= multiprocessors;
  return full_waves * wave(resident) + wave(last_wave) - leaves_sms * kOverlapOnIdleSms -
         shares_sms * kOverlapOnSharedSms;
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
    if (load.spread > 0 && variant.row_step > kChunk) continue;  // wastes too much on ragged groups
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
        const bool one_wave = tiles * splits <= usable_sms(multiprocessors, splits);
        if (splits > 1 && (splits > most_splits || !one_wave)) break;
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
