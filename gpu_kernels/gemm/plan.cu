// Lays a variant's choices out in shared memory and over the SMs.
#include <algorithm>

#include "gemm/plan.h"

namespace qgemm {
namespace {

constexpr int kMinStages = 3;
constexpr int kBand = 12;                 // a wave of 132 tiles is then about square
constexpr int kPrefetchBytes = 16 << 20;  // well inside the L2, beside the running kernel's data

// No grouping of these rows has more row tiles.
int64_t most_row_tiles(const qgemm_matmul_args& args, int tile_rows) {
  switch (args.grouping) {
    case QGEMM_DENSE:
      return ceil_div(args.rows, tile_rows);
    case QGEMM_MASKED:
      return int64_t{args.experts} * ceil_div(args.rows / args.experts, tile_rows);
    case QGEMM_OFFSETS: {
      const int groups = std::min(args.experts, args.rows);
      return groups + (args.rows - groups) / tile_rows;
    }
    case QGEMM_SPANS:  // which may overlap
      return int64_t{args.experts} * ceil_div(args.rows, tile_rows);
    default:
      return args.rows;
  }
}

}  // namespace

Plan make_plan(const qgemm_matmul_args& args, const Variant& variant, int tile_rows, int splits,
               int ctas_per_sm, int multiprocessors) {
  Plan plan = {&variant, tile_rows, splits};
  const int64_t tiles = most_row_tiles(args, tile_rows) * ceil_div(args.n, variant.channels);
  const int resident = multiprocessors * ctas_per_sm;
  if (splits > 1 && tiles * splits > 8 * multiprocessors) return plan;
  plan.ctas = splits > 1 ? tiles * splits : std::min<int64_t>(tiles, resident);

  // Operand stages come first, up to a depth that hides the L2's latency; then output slots.
  const int room = shared_bytes_per_cta(variant.ctas_per_sm) - kControlBytes;
  const int slot_bytes = variant.channels / kSlab * kSlabChunkBytes;
  plan.stage_bytes = variant.stage_head_bytes + tile_rows * kBlock;
  const int stages = std::min((room - 2 * slot_bytes) / plan.stage_bytes, kMaxStages);
  plan.store_slots = std::min((room - stages * plan.stage_bytes) / slot_bytes / 2 * 2, 6);
  plan.shared_bytes = stages * plan.stage_bytes + plan.store_slots * slot_bytes + kControlBytes;
  const int inbox_bytes = ceil_div(tile_rows / kChunk, splits) * splits * 2 * slot_bytes;
  if (stages < kMinStages || (splits > 1 && inbox_bytes > stages * plan.stage_bytes)) return plan;
  plan.stages = stages;

  plan.band = kBand;
  plan.stream_weights = typical_rows(args) <= tile_rows;
  if (args.grouping == QGEMM_DENSE) {
    plan.prefetch_blocks =
        kPrefetchBytes / (plan.ctas * variant.cost.weight_bytes * variant.channels / kBlock);
  }
  return plan;
}

int typical_rows(const qgemm_matmul_args& args) {
  const int mean = ceil_div(args.rows, args.experts);
  return args.expected_rows > 0 && args.grouping == QGEMM_MASKED
             ? std::min(args.expected_rows, mean)
             : mean;
}

}  // namespace qgemm
