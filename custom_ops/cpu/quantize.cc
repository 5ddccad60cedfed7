#include "cpu/quantize.h"

#include "cpu/groups.h"
#include "cpu/numbers.h"
#include "cpu/parallel.h"
#include "sizes.h"

namespace qgemm::cpu {
namespace {

// As bits, which order like magnitudes and put NaN above them all.
QGEMM_ALSO_FOR("avx2")
uint32_t largest_magnitude(const void* x, qgemm_dtype dtype, int64_t first, int64_t count) {
  uint32_t largest = 0;
  for (int64_t i = first; i < first + count; ++i) {
    largest = std::max(largest, bits_of(load_float(x, dtype, i)) & 0x7FFFFFFF);
  }
  return largest;
}

QGEMM_ALSO_FOR("avx2")
void encode(const void* x, qgemm_dtype dtype, int64_t first, int64_t count, float scale,
            uint8_t* codes) {
  for (int64_t i = 0; i < count; ++i) codes[i] = to_e4m3(load_float(x, dtype, first + i) / scale);
}

float scale_for(uint32_t magnitude, bool power_of_two) {
  const float scale = from_bits(std::max(magnitude, bits_of(QGEMM_MIN_AMAX))) / 448;
  constexpr uint32_t kMantissa = 0x7FFFFF;
  if (!power_of_two || std::isnan(scale)) return scale;
  return from_bits((bits_of(scale) + kMantissa) & ~kMantissa);
}

void quantize_row(const qgemm_quantize_args& args, int64_t row) {
  uint8_t* codes = static_cast<uint8_t*>(args.q) + row * args.q_pitch;
  const bool own_scale = args.granularity >= QGEMM_PER_TOKEN;
  const int64_t step = args.granularity == QGEMM_PER_BLOCK ? kScaleGroup : args.k;
  for (int64_t k = 0; k < args.k; k += step) {
    const int64_t first = row * args.k + k, count = std::min(step, args.k - k);
    float* scale = args.scale;
    if (own_scale) {
      scale += row / args.capacity * args.scale_expert_stride +
               row % args.capacity * args.scale_row_stride + k / step * args.scale_block_stride;
      *scale = scale_for(largest_magnitude(args.x, args.x_dtype, first, count), args.power_of_two);
    }
    encode(args.x, args.x_dtype, first, count, *scale, codes + k);
  }
  std::fill(codes + args.k, codes + args.q_pitch, 0);
}

}  // namespace

void quantize(const qgemm_quantize_args& args) {
  const auto groups = masked_groups(args.counts, args.experts, args.capacity);
  if (args.granularity == QGEMM_PER_TENSOR) {
    uint32_t largest = 0;
    for (const auto& [expert, first_row, rows] : groups) {
      largest = std::max(
          largest, largest_magnitude(args.x, args.x_dtype, first_row * args.k, rows * args.k));
    }
    *args.scale = scale_for(largest, args.power_of_two);
  }
  parallel_for(int64_t(args.experts) * args.capacity, args.k, [&](int64_t row) {
    if (row % args.capacity < groups[row / args.capacity].rows) quantize_row(args, row);
  });
}

}  // namespace qgemm::cpu
