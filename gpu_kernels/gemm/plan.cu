// Lays a variant's choices out in shared memory and over the SMs.
#include <algorithm>

#include "gemm/plan.h"

namespace qgemm {
namespace {

constexpr int kMinStages = 3;

constexpr int kPrefetchBytes = 6 << 20;  // what memory delivers in the gap between two launches
constexpr int kCachedBytes = 14 << 20;

// No grouping of these rows has more row tiles.
int64_t most_row_tiles(const qgemm_matmul_args& args, int spacing) {
  switch (args.grouping) {
    case QGEMM_DENSE:
      return ceil_div(args.rows, spacing);
    case QGEMM_MASKED:
      return int64_t{args.experts} * ceil_div(args.rows / args.experts, spacing);
    case QGEMM_OFFSETS: {
      const int groups = std::min(args.experts, args.rows);
      return groups + (args.rows - groups) / spacing;
    }
    case QGEMM_SPANS:  // which may overlap
      return int64_t{args.experts} * ceil_div(args.rows, spacing);
    default:
      return args.rows;
  }
}

}  // namespace

float expected_rows(const qgemm_matmul_args& args) {
  const float mean = float(args.rows) / args.experts;
  return args.expected_rows > 0 ? std::min<float>(args.expected_rows, mean) : mean;
}

Plan make_plan(const qgemm_matmul_args& args, const Variant& variant, int row_spacing, int splits,
               int multiprocessors) {
  row_spacing = std::max(row_spacing, variant.row_step);  // so that no tile is empty
  const int tile_rows = ceil_div(row_spacing, variant.row_step) * variant.row_step;
  Plan plan = {&variant, row_spacing, tile_rows, splits};
  // A split launch is not persistent: it has a cluster for every tile that there could be.
  const int64_t tiles = most_row_tiles(args, row_spacing) * ceil_div(args.n, variant.channels);
  if (splits > variant.max_splits || (splits > 1 && tiles * splits > 8 * multiprocessors))
    return plan;
  plan.ctas =
      splits > 1 ? tiles * splits : std::min<int64_t>(tiles, multiprocessors * variant.ctas_per_sm);

  // Operand stages come first, once each consumer has two output slots, or all that a tile fills.
  const int room = shared_bytes_per_cta(variant.ctas_per_sm) - variant.control_bytes;
  const int chunks = ceil_div(tile_rows / kChunk, splits);
  plan.slot_bytes = std::min(tile_rows, kSlotRows) * kSlab * 2;
  const int slot_pair = kConsumers * plan.slot_bytes;
  const int least_slots = variant.channels > kBlock || tile_rows > kSlotRows ? 2 : 1;
  plan.stage_bytes = variant.stage_head_bytes + tile_rows * kBlock;
  const int stages = std::min((room - least_slots * slot_pair) / plan.stage_bytes, kMaxDepth);
  const int ring_bytes = stages * plan.stage_bytes;
  const int inbox_bytes = chunks * splits * kChunk * variant.channels * sizeof(float);
  if (stages < kMinStages || (splits > 1 && inbox_bytes > ring_bytes)) return plan;
  plan.stages = stages;
  plan.slots = std::min((room - ring_bytes) / slot_pair, kMaxDepth);
  plan.shared_bytes = variant.control_bytes + ring_bytes + plan.slots * slot_pair;

  // Weights that pass once or twice should not push small activations and outputs out of the L2.
  const float rows = expected_rows(args);
  plan.stream_weights =
      rows <= 2 * tile_rows && rows * args.experts * (args.k + 2 * args.n) < kCachedBytes;
  if (args.grouping == QGEMM_DENSE) {
    plan.prefetch_blocks =
        std::min(kPrefetchBytes / (plan.ctas * variant.stage_head_bytes), stages);
  }
  return plan;
}

}  // namespace qgemm
