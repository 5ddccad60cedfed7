#include <algorithm>

#include "moe/block.h"

namespace qgemm {

Scratch::Scratch(const Moe& block, void* base) {
  const int64_t all = block.rows(), routed = block.masked() ? 0 : all;
  Allocator memory(base);
  offsets = memory.take<int32_t>(block.masked() ? 0 : block.experts + 1);
  rows = memory.take<int32_t>(routed);
  source_rows = memory.take<int32_t>(routed);
  h = memory.take_rows(all, block.inner, block.second());
  slot_gate_up = memory.take<uint16_t>(routed <= kMostSlots ? routed * 2 * block.inner : 0);

  // The second GEMM writes y only when x and gate_up have been used up.
  Allocator reused = memory;
  y = reused.take<uint16_t>(routed * block.hidden);
  // Routed 16-bit rows may be sorted, though they could be read as they are.
  const bool copies_x = !block.x_is_operand() || (block.first().weight_only() && routed);
  x = memory.take_rows(copies_x ? all : 0, block.hidden, block.first());
  gate_up = memory.take<uint16_t>(all * 2 * block.inner);
  bytes = std::max(memory.bytes(), reused.bytes());
}

}  // namespace qgemm
