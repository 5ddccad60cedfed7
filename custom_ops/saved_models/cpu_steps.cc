#include "saved_models/cpu_steps.h"

#include "cpu/activation.h"
#include "cpu/groups.h"
#include "cpu/numbers.h"
#include "cpu/parallel.h"
#include "cpu/quantize.h"
#include "sizes.h"

namespace qgemm::cpu {

void sort_tokens(const SortArgs& args) {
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
    const int64_t token = slot / args.top_k, row = args.rows[slot];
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

}  // namespace qgemm::cpu
