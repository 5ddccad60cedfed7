#include "cpu/moe_steps.h"

#include <numeric>

#include "cpu/numbers.h"
#include "cpu/parallel.h"
#include "errors.h"

namespace qgemm::cpu {
namespace {

// Counted from the range's first; -1 outside the range.
int64_t expert_of(const RouteArgs& args, int64_t slot) {
  const int64_t id = args.id_bytes == 4 ? static_cast<const int32_t*>(args.ids)[slot]
                                        : static_cast<const int64_t*>(args.ids)[slot];
  const bool held = id >= args.first_expert && id - args.first_expert < args.experts;
  return held ? id - args.first_expert : -1;
}

int64_t row_of(const int32_t* rows, int64_t slot, int64_t slots) {
  const int64_t row = rows ? rows[slot] : slot;
  require(-1 <= row && row < slots, "rows must be from -1 to ", slots - 1, ", got ", row);
  return row;
}

}  // namespace

void route(const RouteArgs& args) {
  std::vector<int32_t> next_row(args.experts + 1);
  for (int64_t slot = 0; slot < args.slots; ++slot) {
    if (const int64_t expert = expert_of(args, slot); expert >= 0) ++next_row[expert + 1];
  }
  std::partial_sum(next_row.begin(), next_row.end(), next_row.begin());
  std::copy(next_row.begin(), next_row.end(), args.offsets);
  for (int64_t slot = 0; slot < args.slots; ++slot) {
    const int64_t expert = expert_of(args, slot);
    args.rows[slot] = expert < 0 ? -1 : next_row[expert]++;
  }
}

void combine(const CombineArgs& args) {
  const int64_t n = args.n, top_k = args.top_k, slots = args.tokens * top_k;
  parallel_for(args.tokens, 4 * top_k * n, [&](int64_t token) {
    std::vector<float> sums(n);
    for (int64_t slot = token * top_k; slot < (token + 1) * top_k; ++slot) {
      const int64_t row = row_of(args.rows, slot, slots);
      if (row < 0) continue;
      const float weight = args.weights ? load_float(args.weights, args.weights_dtype, slot) : 1;
      for (int64_t i = 0; i < n; ++i) {
        sums[i] = std::fma(weight, load_float(args.y, QGEMM_BF16, row * n + i), sums[i]);
      }
    }
    for (int64_t i = 0; i < n; ++i) store_float(args.out, args.out_dtype, token * n + i, sums[i]);
  });
}

}  // namespace qgemm::cpu
