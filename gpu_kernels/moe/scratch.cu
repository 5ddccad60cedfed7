#include <algorithm>

#include "moe/moe.h"

namespace qgemm {

Scratch::Scratch(const Moe& moe, void* base) {
  const int64_t all = moe.rows(), routed = moe.masked() ? 0 : all;
  Allocator memory(base);
  offsets = memory.take<int32_t>(moe.masked() ? 0 : moe.experts + 1);
  rows = memory.take<int32_t>(routed);
  source_rows = memory.take<int32_t>(routed);
  // A gated epilogue may leave block scales, for any format that takes them.
  h = memory.take_rows(
      all, moe.inner,
      moe.second().takes_block_scales() ? traits_of(QGEMM_BLOCK_FP8) : moe.second());
  // A larger batch keeps this room too, so that its workspace serves every smaller one.
  slot_gate_up = memory.take<uint16_t>(std::min<int64_t>(routed, kMostSlots) * 2 * moe.inner);

  // The second GEMM writes y only when x and gate_up have been used up.
  Allocator reused = memory;
  y = reused.take<uint16_t>(routed * moe.hidden);
  // Routed 16-bit rows may be sorted, though they could be read as they are.
  const bool copies_x = !moe.x_is_operand() || (moe.first().weight_only() && routed);
  x = memory.take_rows(copies_x ? all : 0, moe.hidden, moe.first());
  gate_up = memory.take<uint16_t>(all * 2 * moe.inner);
  bytes = std::max(memory.bytes(), reused.bytes());
}

}  // namespace qgemm
