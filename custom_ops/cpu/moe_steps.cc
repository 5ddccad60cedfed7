#include "cpu/moe_steps.h"

#include <numeric>

#include "cpu/activation.h"
#include "cpu/groups.h"
#include "cpu/numbers.h"
#include "cpu/parallel.h"
#include "cpu/quantize.h"
#include "errors.h"
#include "sizes.h"

namespace qgemm::cpu {
namespace {

// Counted from the range's first; -1 outside the range.
int64_t expert_of(const qgemm_route_args& args, int64_t slot) {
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

void route(const qgemm_route_args& args) {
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

void gather(const qgemm_gather_args& args) {
  const qgemm_quantize_args& out = args.quantize;
  const int64_t tokens = out.capacity, slots = tokens * args.top_k;
  const int64_t blocks = out.granularity == QGEMM_PER_BLOCK ? ceil_div(out.k, kScaleGroup) : 1;
  std::vector<uint8_t> codes(tokens * out.q_pitch);
  std::vector<float> scales(tokens * blocks);
  qgemm_quantize_args by_token = out;
  by_token.q = codes.data();
  by_token.scale = scales.data();
  by_token.scale_row_stride = blocks;
  by_token.scale_block_stride = 1;
  quantize(by_token);

  for (int64_t slot = 0; slot < slots; ++slot) {
    const int64_t token = slot / args.top_k, row = row_of(args.rows, slot, slots);
    if (row < 0) continue;
    std::copy_n(&codes[token * out.q_pitch], out.q_pitch,
                static_cast<uint8_t*>(out.q) + row * out.q_pitch);
    for (int64_t block = 0; block < blocks; ++block) {
      out.scale[row * out.scale_row_stride + block * out.scale_block_stride] =
          scales[token * blocks + block];
    }
  }
}

void swiglu(const qgemm_quantize_args& args) {
  const auto groups = masked_groups(args.counts, args.experts, args.capacity);
  const int64_t rows = int64_t{args.experts} * args.capacity, k = args.k;
  std::vector<float> products(rows * k);
  parallel_for(rows, kCyclesPerActivation * k, [&](int64_t row) {
    if (row % args.capacity >= groups[row / args.capacity].rows) return;
    for (int64_t i = 0; i < k; ++i) {
      const float gate = load_float(args.x, args.x_dtype, 2 * row * k + i);
      const float up = load_float(args.x, args.x_dtype, (2 * row + 1) * k + i);
      products[row * k + i] = activate(QGEMM_SWIGLU, 0, gate, up);
    }
  });
  qgemm_quantize_args plain = args;
  plain.x = products.data();
  plain.x_dtype = QGEMM_FP32;
  quantize(plain);
}

void combine(const qgemm_combine_args& args) {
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
