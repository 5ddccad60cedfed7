// Times are in nanoseconds.
#include <algorithm>
#include <cmath>

#include "gemm/plan/cost_model.h"

namespace qgemm {

namespace {

// Gathering costs each row of a K block twice: some of the shared memory's bandwidth, which the
// tensor core then lacks, and the time of the one warp that copies it. Both were fitted to timed
// blocks.
constexpr double kGatherRow = 2.7, kGatherWarpRow = 6;

constexpr double kGatedEpilogue = 1.5;  // times the plain one; also from timed blocks

// A writer fetches a tile's scales only after it has stored the last, which paces narrow tiles with
// a short K.
constexpr double kWriterTile = 800, kWriterRow = 20;

// The model cannot tell closer plans apart, and the unsplit one has the same bits in any batch.
constexpr double kSplitMargin = 1.02;

// By slot, a cluster learns that it has no tile only from the ids; from timed blocks.
constexpr double kEmptySlotWave = 1500;

constexpr int kLongLoop = 40;  // K blocks

// Real routers have favourites, so groups differ by this share of their mean, beyond chance.
constexpr double kSkew = 0.2;

// A masked GEMM's hint of 1 is also all that a caller can say when most experts have no row.
constexpr double kRowsOfLeastHint = 0.75;

// A maximum with a rounded corner: limits that are nearly equal hinder each other.
template <class... Times>
double slowest(Times... times) {
  return std::sqrt(std::sqrt(((times * times * (times * times)) + ...)));
}

// The same with a rounder corner, for the SMs' limits and memory's, which draw on the same power.
double hindering(double a, double b) { return std::cbrt(a * a * a + b * b * b); }

// The same with a sharper corner, for limits that share no hardware.
double slower(double a, double b) { return std::sqrt(slowest(a * a, b * b)); }

// A plan's tiles, on average over the groups' likely sizes.
struct Tiling {
  double row_tiles, rows;  // of a group; of a tile, padding included
  double ctas, spread;     // mean and standard deviation
  double blocks;           // of K, for each CTA
};

Tiling tile(const Problem& problem, const Workload& load, const Plan& plan) {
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
  const double across = ceil_div(problem.n, plan.variant->channels) * plan.splits;
  // A group may have a row tile more or less, or no rows at all.
  const double fraction = row_tiles - std::floor(row_tiles);
  const double unused = load.spread > 0 ? 1 - load.groups / problem.experts : 0;
  return {row_tiles, mean_pieces(step) * step / row_tiles, load.groups * row_tiles * across,
          std::sqrt(load.groups * (fraction * (1 - fraction) + unused)) * across,
          double(ceil_div(ceil_div(problem.k, kBlockK), plan.splits))};
}

// One CTA's tile, on an SM that `sharers` CTAs have to themselves.
double tile_time(const Problem& problem, const Plan& plan, const Tiling& tiles, double sharers,
                 bool last, const qgemm_machine_cost& machine) {
  const Variant& variant = *plan.variant;
  const qgemm_variant_cost& cost = variant.cost;
  const double width = double(variant.channels) / kBlockN,
               weight_bytes = width * variant.weight_bytes;

  const double gathered = problem.gathers ? tiles.rows : 0;
  const double multiply =
      cost.block + cost.block_row * tiles.rows + kGatherRow * gathered * variant.token_lines;
  const double from_memory = weight_bytes / tiles.row_tiles / machine.memory_rate_of_sm;
  const double block =
      slowest(sharers * multiply, sharers * from_memory, cost.serial + cost.serial_row * tiles.rows,
              machine.load_latency / (plan.stages - 1), kGatherWarpRow * gathered);

  const double own_rows = width * tiles.rows / plan.splits;
  const double sending = plan.splits == 1 ? 0
                                          : machine.cluster_member * plan.splits +
                                                machine.send_row * own_rows * (plan.splits - 1);
  const double loop = tiles.blocks * block,
               rest = cost.tile +
                      (problem.fusion == Fusion::kGated ? kGatedEpilogue : 1) * cost.tile_row *
                          tiles.rows / plan.splits +
                      sending;
  if (last) return loop + rest;
  // The other consumer's loop, or the other CTA's, runs beside this one's epilogue.
  if (variant.takes_turns) {
    const double writer = kWriterTile + kWriterRow * tiles.rows;
    return slower(loop, std::max(loop + rest, writer) / kConsumers);
  }
  return sharers > 1 ? slower(loop, loop / sharers + rest) : loop + rest;
}

// One CTA's part of the time of memory or of the L2, which all SMs share.
double traffic_time(const Problem& problem, const Workload& load, const Plan& plan,
                    const Tiling& tiles, const qgemm_machine_cost& machine) {
  const double weights =
      tiles.blocks * plan.variant->weight_bytes * plan.variant->channels / kBlockN;
  const double activations = load.groups * load.rows * problem.bytes_of_row() / tiles.ctas;
  const double reads = (1 + machine.reread_share * (tiles.row_tiles - 1)) / tiles.row_tiles;
  const double memory = (weights * reads + activations) / machine.memory_rate;
  const double tokens = tiles.blocks * tiles.rows * plan.variant->token_lines * kLineBytes;
  const double l2 = (weights + tokens) / machine.l2_rate;
  return slower(memory, l2);
}

// What is saved if the next launch can start before this one ends.
double overlap(const Problem& problem, const Variant& variant, double ctas, double last_wave,
               double sms, const qgemm_machine_cost& machine) {
  if (!problem.followed) return 0;
  const bool dense = problem.grouping == QGEMM_DENSE;  // any other waits for its groups
  if (dense && 2 * ctas <= sms) return machine.overlap_on_idle_sms;
  if (variant.ctas_per_sm > 1) return ctas <= sms ? machine.overlap_on_shared_sms : 0;
  if (!dense || ctas <= sms) return 0;
  return machine.overlap_in_last_wave * std::min(2 * (1 - last_wave / sms), 1.0);
}

// `traffic` is one CTA's.
double launch_time(const Problem& problem, const Plan& plan, Tiling tiles, double traffic,
                   const qgemm_machine_cost& machine) {
  const Variant& variant = *plan.variant;
  const double sms = usable_sms(variant, problem.gpu.sms(), plan.splits),
               resident = sms * variant.ctas_per_sm;
  const double full_waves = std::ceil(tiles.ctas / resident) - 1;
  const double last_wave = tiles.ctas - full_waves * resident;
  // The tallest tile decides a single wave; over many, the heights even out.
  const double tallest = std::ceil(tiles.rows / variant.row_step - 1e-9) * variant.row_step;
  tiles.rows += (tallest - tiles.rows) / (full_waves + 1);

  const bool busy = 2 * tiles.ctas > sms;  // two such launches do not fit side by side
  // A long launch's CTAs end at different times, and the next one's then pair up on the empty SMs.
  const bool uneven = variant.ctas_per_sm > 1 && busy && tiles.blocks > kLongLoop &&
                      problem.grouping == QGEMM_DENSE;
  const auto wave = [&](double running, bool last) {
    const double sharers = running > sms ? 2 : 1 + uneven * machine.crowding;
    return hindering(tile_time(problem, plan, tiles, sharers, last, machine), running * traffic);
  };
  const double waves =
      (full_waves > 0 ? full_waves * wave(resident, false) : 0) + wave(last_wave, true);
  const double empty_waves = std::max(plan.ctas / resident - 1 - full_waves, 0.0);
  // A cluster that needs whole SMs cannot start until all of them have left the last launch.
  const bool queued = busy && variant.ctas_per_sm == 1 && problem.grouping == QGEMM_DENSE;
  const double empty_wave = problem.fusion == Fusion::kBySlot ? kEmptySlotWave : machine.empty_wave;
  const double clusters =
      plan.splits > 1 ? queued * machine.cluster_start + empty_waves * empty_wave : 0;
  const double margin = plan.splits > 1 && problem.grouping == QGEMM_DENSE ? kSplitMargin : 1;
  return margin *
         (clusters + waves - overlap(problem, variant, tiles.ctas, last_wave, sms, machine));
}

// For the kernel of few_rows/, a block's costs are those of one warp's K block, and a tile's those
// of its start and end.
double few_rows_time(const Problem& problem, const Plan& plan, const qgemm_machine_cost& machine) {
  const Variant& variant = *plan.variant;
  const qgemm_variant_cost& cost = variant.cost;
  const int blocks = problem.k / kBlockK, warps = plan.splits, rows = problem.rows;
  const int ctas = ceil_div(plan.ctas, problem.gpu.sms());  // of the busiest SM
  const int resident = std::min(variant.few_rows->resident_warps / warps,
                                shared_bytes_per_cta(1) / plan.shared_bytes);
  const int own_blocks = ceil_div(blocks, warps);
  const double of_warp = machine.round_trip * ceil_div(own_blocks, plan.stages) +
                         own_blocks * (cost.serial + cost.serial_row * rows);
  // An SM's four quarters take the warps in turn, and the fullest decides.
  const double uneven = 4.0 * ceil_div(ctas * warps, 4) / (ctas * warps);
  const double of_sm =
      uneven * ctas *
      (blocks * (cost.block + cost.block_row * rows) + warps * (cost.tile + cost.tile_row * rows));
  const double memory =
      double(problem.n) / kBlockN * blocks * variant.weight_bytes / machine.memory_rate;
  return hindering(std::hypot(ceil_div(ctas, resident) * of_warp, of_sm), memory) - machine.set_up;
}

double quantizer_time(const Problem& problem, const Variant& variant,
                      const qgemm_machine_cost& machine) {
  const bool skipped = problem.quantized_first && variant.activations == Activations::k16Bit;
  if (!problem.settled || problem.in_moe || skipped) return 0;
  if (variant.few_rows) return machine.late_quantizer + machine.late_row * problem.rows;
  return machine.quantizer + 3.0 * problem.rows * problem.k / machine.memory_rate;
}

}  // namespace

Workload guess_workload(const Problem& problem) {
  if (problem.fusion == Fusion::kBySlot)
    return {std::max(std::round(held_rows(problem)), 1.0), 1, 0, 1};
  if (problem.experts == 1) return {1, std::ceil(rows_of_expert(problem)), 0, problem.rows};
  const bool masked = problem.grouping == QGEMM_MASKED;
  const double mean =
      masked && problem.expected_rows == 1 ? kRowsOfLeastHint : rows_of_expert(problem);
  const double used = 1 - std::exp(-mean);  // as for tokens routed at random
  const double rows = mean / used;
  return {std::max(problem.experts * used, 1.0), rows,
          std::hypot(1.2 * std::sqrt(rows), kSkew * rows),
          masked ? problem.rows / problem.experts : problem.rows};
}

double usable_sms(const Variant& variant, int multiprocessors, int splits) {
  // Two of these CTAs fit on an SM, and in FP8 are too light to hinder each other.
  if (variant.fusion == Fusion::kBySlot && variant.token_lines == 1 && splits <= 4)
    return multiprocessors;
  return multiprocessors * (splits <= 2 ? 1 : splits <= 4 ? 0.85 : 0.73);
}

double estimate(const Problem& problem, const Workload& load, const Plan& plan,
                const qgemm_machine_cost& machine) {
  const double before = quantizer_time(problem, *plan.variant, machine);
  if (plan.variant->few_rows) return before + few_rows_time(problem, plan, machine);
  const Tiling tiles = tile(problem, load, plan);
  const double traffic = traffic_time(problem, load, plan, tiles, machine);
  const auto with_more_ctas = [&](double more) {
    Tiling those = tiles;
    those.ctas = std::max(tiles.ctas + more, 1.0);
    return before + launch_time(problem, plan, those, traffic, machine);
  };
  // A count that is expected just short of another wave will often be just past it.
  if (tiles.spread == 0) return with_more_ctas(0);
  return (with_more_ctas(-tiles.spread) + with_more_ctas(0) + with_more_ctas(tiles.spread)) / 3;
}

}  // namespace qgemm
