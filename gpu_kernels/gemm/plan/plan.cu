// Lays a variant's choices out in shared memory and over the SMs.
#include <algorithm>

#include "gemm/plan/plan.h"

namespace qgemm {
namespace {

constexpr int kMinStages = 3;           // one being multiplied, one arriving and one being freed
constexpr int kMostClusterWaves = 8;    // most of these clusters find no tile, and leave at once
constexpr int kCachedBytes = 14 << 20;  // what stays in the L2 while weights stream through it

// No grouping of these rows has more row tiles.
int64_t most_row_tiles(const Problem& problem, int spacing) {
  if (problem.fusion == Fusion::kBySlot) return problem.rows;
  switch (problem.grouping) {
    case QGEMM_DENSE:
      return ceil_div(problem.rows, spacing);
    case QGEMM_MASKED:
      return int64_t{problem.experts} * ceil_div(problem.rows / problem.experts, spacing);
    case QGEMM_OFFSETS: {
      const int groups = std::min(problem.experts, problem.rows);
      return groups + (problem.rows - groups) / spacing;
    }
    case QGEMM_SPANS:  // which may overlap
      return int64_t{problem.experts} * ceil_div(problem.rows, spacing);
    default:
      return problem.rows;
  }
}

// As few CTAs as take each slot's tiles in the fewest rounds, to leave room for the next kernel's.
int ctas_by_slot(int slots, int channel_tiles, int most_ctas) {
  if (slots > most_ctas) return 0;
  return slots * ceil_div(channel_tiles, ceil_div(channel_tiles, most_ctas / slots));
}

// Its sums are in another order than the other kernels', and its grid cannot be limited.
Plan few_rows_plan(const Problem& problem, const Variant& variant, int warps) {
  Plan plan = {&variant, variant.max_rows, variant.max_rows, warps};
  if (problem.grouping != QGEMM_DENSE || problem.rows > variant.max_rows || problem.k % kBlockK ||
      problem.batch_invariant || problem.gpu.leaves_others() || warps > variant.max_splits)
    return plan;
  plan.ctas = ceil_div(problem.n, variant.channels);
  plan.stages = variant.few_rows->stages;
  plan.shared_bytes = warps * variant.few_rows->warp_bytes;
  plan.starts_next = problem.followed;
  return plan;
}

}  // namespace

Plan make_plan(const Problem& problem, const Variant& variant, int row_spacing, int splits) {
  if (variant.few_rows) return few_rows_plan(problem, variant, splits);
  const Gpu& gpu = problem.gpu;
  row_spacing = std::max(row_spacing, variant.row_step);  // so that no tile is empty
  const int tile_rows = ceil_div(row_spacing, variant.row_step) * variant.row_step;
  Plan plan = {&variant, row_spacing, tile_rows, splits};
  // A split launch is not persistent: it has a cluster for every tile that there could be.
  const int64_t tiles =
      most_row_tiles(problem, row_spacing) * ceil_div(problem.n, variant.channels);
  // CTAs go to empty SMs first, so a grid that must leave some free has one for each of its own.
  const int ctas_per_sm = splits > 1 ? kMostClusterWaves : variant.ctas_per_sm;
  const int most_ctas = gpu.sms() * (gpu.leaves_others() ? 1 : ctas_per_sm);
  if (splits > variant.max_splits || (splits > 1 && tiles * splits > most_ctas)) return plan;
  plan.ctas = std::min<int64_t>(tiles * splits, most_ctas);
  const bool by_slot = problem.fusion == Fusion::kBySlot;
  if (by_slot && splits == 1)
    plan.ctas = ctas_by_slot(problem.rows, tiles / problem.rows, most_ctas);
  if (plan.ctas == 0) return plan;
  plan.starts_next = problem.followed && !gpu.leaves_others();

  // Operand stages come first, once each consumer has two store buffers, or all that a tile fills.
  // A tile that would not fit otherwise makes do with one.
  const int fixed_bytes = variant.control_bytes + (problem.gathers ? kSourceListBytes : 0);
  const int room = shared_bytes_per_cta(variant.ctas_per_sm) - fixed_bytes;
  const int chunks = ceil_div(tile_rows / kChunkRows, splits);
  plan.store_bytes = std::min(tile_rows, kStoreRows) * kSlab * 2;
  const int buffer_pair = kConsumers * plan.store_bytes;
  const int least_buffers = variant.channels > kBlockN || tile_rows > kStoreRows ? 2 : 1;
  plan.stage_bytes =
      variant.stage_head_bytes + (by_slot ? 0 : tile_rows * variant.token_lines * kLineBytes);
  const int beside_one_buffer = std::min((room - buffer_pair) / plan.stage_bytes, kMinStages);
  const int stages = std::clamp((room - least_buffers * buffer_pair) / plan.stage_bytes,
                                beside_one_buffer, kMaxDepth);
  const int ring_bytes = stages * plan.stage_bytes;
  const int partial_bytes = chunks * splits * kChunkRows * variant.channels * sizeof(float);
  if (stages < kMinStages || (splits > 1 && partial_bytes > ring_bytes)) return plan;
  plan.stages = stages;
  plan.store_buffers = std::min((room - ring_bytes) / buffer_pair, kMaxDepth);
  plan.shared_bytes = fixed_bytes + ring_bytes + plan.store_buffers * buffer_pair;

  // Weights that pass once or twice should not push small activations and outputs out of the L2. A
  // block's should not push out large ones either, as its next launch reads whatever has stayed.
  const float rows = rows_of_expert(problem);
  const bool crowded = held_rows(problem) * problem.bytes_of_row() >= kCachedBytes;
  plan.stream_weights = problem.in_moe ? rows <= std::min(tile_rows, kMostStreamedRows)
                                       : rows <= 2 * tile_rows && !crowded;
  // In a crowded L2, a streamed line that was fetched ahead would be gone before its turn.
  plan.narrow_fetch = plan.stream_weights && crowded;
  if (problem.grouping == QGEMM_DENSE || problem.settled) {
    plan.prefetch_blocks =
        std::min(kPrefetchBytes / (plan.ctas * variant.stage_head_bytes), stages);
  }
  return plan;
}

}  // namespace qgemm
