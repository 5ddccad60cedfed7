// Times are in nanoseconds. kMachineCost and each format's kCost are fitted together to timed plans
// on an H100, as benchmarks/README.md describes. They rank plans; none is a measurement by itself.
#include <algorithm>
#include <cmath>

#include "gemm/cost_model.h"

namespace qgemm {

const qgemm_machine_cost kMachineCost = {
    .memory_rate = 3110,
    .memory_rate_of_sm = 81,
    .l2_rate = 13000,
    .reread_share = 0.084,
    .load_latency = 705,
    .loop_turn = 60.2,
    .serial_share = 0.211,
    .tile_start = 267,
    .epilogue_row = 8.58,
    .send_row = 18.7,
    .cluster_start = 837,
    .cluster_member = 227,
    .overlap_on_idle_sms = 1160,
    .overlap_on_shared_sms = 745,
};

namespace {

// Gathering costs each row of a K block twice: some of the shared memory's bandwidth, which the
// tensor core then lacks, and the time of the one warp that copies it. Both were fitted to timed
// blocks.
constexpr double kGatherRow = 1.8, kGatherWarpRow = 6;

// A maximum with a rounded corner: limits that are nearly equal hinder each other.
template <class... Times>
double slowest(Times... times) {
  return std::sqrt(std::sqrt(((times * times * (times * times)) + ...)));
}

// The same with a sharper corner, for limits that share no hardware.
double slower(double a, double b) { return std::sqrt(slowest(a * a, b * b)); }

// A plan's tiles, on average over the groups' likely sizes.
struct Tiling {
  double row_tiles, rows;  // of a group; of a tile, padding included
  double ctas, blocks;     // blocks of K, for each CTA
};

Tiling tile(const Gemm& args, const Workload& load, const Plan& plan) {
  const auto mean_pieces = [&](int size) {
    const auto pieces = [&](double deviations) {
      return ceil_div(std::clamp<int>(load.rows + deviations * load.spread, 1, load.most_rows),
                      size);
    };
    if (load.spread == 0) return double(pieces(0));
    // Four points stand for a normal distribution with a long upper tail.
    return 0.3 * pieces(-1) + 0.35 * pieces(0) + 0.3 * pieces(1) + 0.05 * pieces(3);
  };
  const int step = plan.variant->row_step;
  const double row_tiles = mean_pieces(plan.row_spacing);
  return {row_tiles, mean_pieces(step) * step / row_tiles,
          load.groups * row_tiles * ceil_div(args.n, plan.variant->channels) * plan.splits,
          double(ceil_div(ceil_div(args.k, kBlockK), plan.splits))};
}

// One CTA's tile, on an SM that `sharers` CTAs have to themselves.
double tile_time(const Gemm& args, const Plan& plan, const Tiling& tiles, double sharers,
                 const qgemm_machine_cost& machine) {
  const Variant& variant = *plan.variant;
  const qgemm_block_cost& cost = variant.cost;
  const double width = double(variant.channels) / kBlockN,
               weight_bytes = width * variant.weight_bytes;

  const double gathered = args.source_rows ? tiles.rows : 0;
  const double multiply = width * (cost.fixed + cost.row * tiles.rows) + kGatherRow * gathered;
  const double from_memory = weight_bytes / tiles.row_tiles / machine.memory_rate_of_sm;
  const double consumer = machine.loop_turn + std::max(width, 1.0) * cost.serial +
                          machine.serial_share * cost.row * variant.consumer_channels / kSlab *
                              std::min<double>(tiles.rows, variant.consumer_rows);
  const double block = slowest(sharers * multiply, sharers * from_memory, consumer,
                               machine.load_latency / (plan.stages - 1), kGatherWarpRow * gathered);

  const double own_rows = width * tiles.rows / plan.splits;
  const double sending = plan.splits == 1 ? 0
                                          : machine.cluster_member * plan.splits +
                                                machine.send_row * own_rows * (plan.splits - 1);
  return machine.tile_start + tiles.blocks * block + sending + machine.epilogue_row * own_rows;
}

// One CTA's part of the time of memory or of the L2, which all SMs share.
double traffic_time(const Gemm& args, const Workload& load, const Plan& plan, const Tiling& tiles,
                    const qgemm_machine_cost& machine) {
  const double weights =
      tiles.blocks * plan.variant->weight_bytes * plan.variant->channels / kBlockN;
  const double activations = load.groups * load.rows * bytes_of_row(args) / tiles.ctas;
  const double reads = (1 + machine.reread_share * (tiles.row_tiles - 1)) / tiles.row_tiles;
  const double memory = (weights * reads + activations) / machine.memory_rate;
  const double l2 = (weights + tiles.blocks * tiles.rows * kRowBytes) / machine.l2_rate;
  return slower(memory, l2);
}

}  // namespace

Workload guess_workload(const Gemm& args) {
  if (args.fusion == Fusion::kBySlot) return {double(args.rows), 1, 0, 1};
  if (args.experts == 1) return {1, double(expected_rows(args)), 0, args.rows};
  const double mean = expected_rows(args);
  const double used = 1 - std::exp(-mean);  // as for tokens routed at random
  return {std::max(args.experts * used, 1.0), mean / used, 1.2 * std::sqrt(mean / used),
          args.grouping == QGEMM_MASKED ? args.rows / args.experts : args.rows};
}

double usable_sms(int multiprocessors, int splits) {
  return multiprocessors * (splits <= 2 ? 1 : splits <= 4 ? 0.85 : 0.73);
}

double estimate(const Gemm& args, const Workload& load, const Plan& plan, int multiprocessors,
                const qgemm_machine_cost& machine) {
  const Variant& variant = *plan.variant;
  Tiling tiles = tile(args, load, plan);
  const double sms = usable_sms(multiprocessors, plan.splits), resident = sms * variant.ctas_per_sm;
  const double full_waves = std::ceil(tiles.ctas / resident) - 1;
  const double last_wave = tiles.ctas - full_waves * resident;
  // The tallest tile decides a single wave; over many, the heights even out.
  const double tallest = std::ceil(tiles.rows / variant.row_step - 1e-9) * variant.row_step;
  tiles.rows += (tallest - tiles.rows) / (full_waves + 1);

  const double traffic = traffic_time(args, load, plan, tiles, machine);
  const auto wave = [&](double running) {
    return slower(tile_time(args, plan, tiles, running > sms ? 2 : 1, machine), running * traffic);
  };
  const bool leaves_sms = 2 * last_wave <= multiprocessors &&
                          (full_waves == 0 || variant.ctas_per_sm == 1) &&
                          args.grouping == QGEMM_DENSE;
  const bool shares_sms = variant.ctas_per_sm > 1 && tiles.ctas <= multiprocessors;
  const double overlap =
      leaves_sms ? machine.overlap_on_idle_sms : shares_sms * machine.overlap_on_shared_sms;
  const double earlier_waves = full_waves > 0 ? full_waves * wave(resident) : 0;
  return (plan.splits > 1) * machine.cluster_start + earlier_waves + wave(last_wave) - overlap;
}

}  // namespace qgemm
