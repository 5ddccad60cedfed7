// Times are in nanoseconds. The constants here and in each format's kCost were fitted together to
// 6,500 timed plans of 670 problems on an H100. They rank plans; none is a measurement by itself.
#include <algorithm>
#include <cmath>

#include "gemm/cost_model.h"

namespace qgemm {
namespace {

// Bytes a nanosecond.
constexpr double kMemoryRate = 3110;
constexpr double kMemoryRateOfSm = 81;
constexpr double kL2Rate = 13000;

constexpr double kRereadShare = 0.084;  // of the weights, read again for each further row tile
constexpr double kLoadLatency = 705;
constexpr double kLoopTurn = 60.2;
constexpr double kSerialShare = 0.211;  // of a row's cost, for each slab of one consumer
constexpr double kTileStart = 267;
constexpr double kFinishRow = 8.58;  // a row of 128 channels
constexpr double kSendRow = 18.7;    // the same, to another CTA
constexpr double kClusterStart = 837;
constexpr double kClusterMember = 227;
constexpr double kOverlapOnIdleSms = 1160;  // saved when the next launch can start beside this one
constexpr double kOverlapOnSharedSms = 745;

// A maximum with a rounded corner: limits that are nearly equal hinder each other.
template <class... Times>
double slowest(Times... times) {
  return std::sqrt(std::sqrt(((times * times * (times * times)) + ...)));
}

// A plan's tiles, on average over the groups' likely sizes.
struct Tiling {
  double row_tiles, rows;  // of a group; of a tile, padding included
  double ctas, blocks;     // blocks of K, for each CTA
};

Tiling tile(const qgemm_matmul_args& args, const Workload& load, const Plan& plan) {
  const auto mean_pieces = [&](int size) {
    const auto pieces = [&](double deviations) {
      return ceil_div(std::clamp<int>(load.rows + deviations * load.spread, 1, load.most_rows),
                      size);
    };
    if (load.spread == 0) return double(pieces(0));
    return 0.3 * pieces(-1) + 0.35 * pieces(0) + 0.3 * pieces(1) + 0.05 * pieces(3);
  };
  const int step = plan.variant->row_step;
  const double row_tiles = mean_pieces(plan.row_spacing);
  return {row_tiles, mean_pieces(step) * step / row_tiles,
          load.groups * row_tiles * ceil_div(args.n, plan.variant->channels) * plan.splits,
          double(ceil_div(ceil_div(args.k, kBlock), plan.splits))};
}

// One CTA's tile, on an SM that `sharers` CTAs have to themselves.
double tile_time(const Plan& plan, const Tiling& tiles, double sharers) {
  const Variant& variant = *plan.variant;
  const BlockCost& cost = variant.cost;
  const double width = double(variant.channels) / kBlock, weight_bytes = width * cost.weight_bytes;

  const double multiply = width * (cost.fixed + cost.row * tiles.rows);

  const double from_memory = weight_bytes / tiles.row_tiles / kMemoryRateOfSm;
  const double consumer = kLoopTurn + std::max(width, 1.0) * cost.serial +
                          kSerialShare * cost.row * variant.consumer_channels / kSlab *
                              std::min<double>(tiles.rows, variant.consumer_rows);
  const double block = slowest(sharers * multiply, sharers * from_memory, consumer,
                               kLoadLatency / (plan.stages - 1));

  const double own_rows = width * tiles.rows / plan.splits;
  const double sending =
      plan.splits == 1 ? 0 : kClusterMember * plan.splits + kSendRow * own_rows * (plan.splits - 1);
  return kTileStart + tiles.blocks * block + sending + kFinishRow * own_rows;
}

// One CTA's part of the time of memory or of the L2, which all SMs share.
double traffic_time(const qgemm_matmul_args& args, const Workload& load, const Plan& plan,
                    const Tiling& tiles) {
  const double weights =
      tiles.blocks * plan.variant->cost.weight_bytes * plan.variant->channels / kBlock;
  const double activations = load.groups * load.rows * (args.k + 2.0 * args.n) / tiles.ctas;
  const double reads = (1 + kRereadShare * (tiles.row_tiles - 1)) / tiles.row_tiles;
  const double memory = (weights * reads + activations) / kMemoryRate;
  const double l2 = (weights + tiles.blocks * tiles.rows * kBlock) / kL2Rate;
  return std::sqrt(slowest(memory * memory, l2 * l2));
}

}  // namespace

Workload guess_workload(const qgemm_matmul_args& args) {
  if (args.experts == 1) return {1, double(expected_rows(args)), 0, args.rows};
  const double mean = expected_rows(args);
  const double used = 1 - std::exp(-mean);  // as for tokens routed at random
  return {std::max(args.experts * used, 1.0), mean / used, 1.2 * std::sqrt(mean / used),
          args.grouping == QGEMM_MASKED ? args.rows / args.experts : args.rows};
}

double usable_sms(int multiprocessors, int splits) {
  return multiprocessors * (splits <= 2 ? 1 : splits <= 4 ? 0.85 : 0.73);
}

double estimate(const qgemm_matmul_args& args, const Workload& load, const Plan& plan,
                int multiprocessors) {
  const Variant& variant = *plan.variant;
  Tiling tiles = tile(args, load, plan);
  const double sms = usable_sms(multiprocessors, plan.splits), resident = sms * variant.ctas_per_sm;
  const double full_waves = std::ceil(tiles.ctas / resident) - 1;
  const double last_wave = tiles.ctas - full_waves * resident;
  // The tallest tile decides a single wave; over many, the heights even out.
  const double tallest = std::ceil(tiles.rows / variant.row_step - 1e-9) * variant.row_step;
  tiles.rows += (tallest - tiles.rows) / (full_waves + 1);

  const double traffic = traffic_time(args, load, plan, tiles);
  const auto wave = [&](double running) {
    const double own = tile_time(plan, tiles, running > sms ? 2 : 1), shared = running * traffic;
    return std::sqrt(slowest(own * own, shared * shared));
  };
  const bool leaves_sms = 2 * last_wave <= multiprocessors &&
                          (full_waves == 0 || variant.ctas_per_sm == 1) &&
                          args.grouping == QGEMM_DENSE;
  const bool shares_sms = variant.ctas_per_sm > 1 && tiles.ctas <= multiprocessors;
  const double overlap = leaves_sms ? kOverlapOnIdleSms : shares_sms * kOverlapOnSharedSms;
  const double earlier_waves = full_waves > 0 ? full_waves * wave(resident) : 0;
  return (plan.splits > 1) * kClusterStart + earlier_waves + wave(last_wave) - overlap;
}

}  // namespace qgemm
