// Lays out MXFP4, in two launches: a group's exponent counts from its channel's unit, which depends
// on all of K.
#include "formats/mxfp4/round.cuh"
#include "pack/block.cuh"

namespace qgemm::pack {
namespace {

constexpr int kExponentBias = 8, kHighestExponent = 14, kNanExponent = 15;
constexpr int kSteps = kBlock / kMxGroup;  // a channel's groups in a block

// The 32 values that share a scale. Past either edge of the weight, they and the scale are zero.
struct MxGroup {
  uint32_t nibbles[4] = {};
  float scale = 0;

  __device__ MxGroup(const qgemm_pack_args& args, int64_t expert, int row, int index) {
    if (row >= args.n || index >= groups_in<kMxGroup>(args.k)) return;
    scale = args.scales[(expert * args.n + row) * groups_in<kMxGroup>(args.k) + index];
    if (scale == 0) return;  // no exponent says zero, so the values must
    const Matrix<uint8_t> pairs(args.values, expert, args.n, (args.k + 1) / 2);
#pragma unroll
    for (int i = 0; i < kMxGroup; i += 2) {
      const int k = index * kMxGroup + i;
      nibbles[i / 8] |= (pairs(row, k / 2) & (k + 1 < args.k ? 0xffu : 0xfu)) << i % 8 * 4;
    }
  }

  // A group of zeros may have any scale, so it has no say in the unit.
  __device__ bool is_live() const {
    return (nibbles[0] | nibbles[1] | nibbles[2] | nibbles[3]) & 0x77777777 && !isnan(scale);
  }

  // Negative if the scale cannot be stored.
  __device__ int exponent(float unit) const {
    if (isinf(scale)) return -1;
    if (!is_live()) return isnan(scale) ? kNanExponent : 0;
    int power, unit_power;
    if (frexpf(scale, &power) != frexpf(unit, &unit_power)) return -1;
    return power - unit_power + kExponentBias;
  }
};

// A warp takes a channel, padding included.
__global__ void __launch_bounds__(kThreads) find_units(const qgemm_pack_args args) {
  wait_for_previous_kernel();
  const int64_t channel = (int64_t{blockIdx.x} * kThreads + threadIdx.x) / kWarp;
  const int64_t height = kBlock * blocks(args.n);
  float largest = 0;
  const auto consider = [&](float scale) {
    if (fabsf(scale) > fabsf(largest)) largest = scale;
  };
  for (int index = threadIdx.x % kWarp; index < groups_in<kMxGroup>(args.k); index += kWarp) {
    const MxGroup group(args, channel / height, channel % height, index);
    if (group.is_live()) consider(group.scale);
  }
  for (int step = 1; step < kWarp; step *= 2) consider(__shfl_xor_sync(~0u, largest, step));
  if (threadIdx.x % kWarp == 0) {
    static_cast<float*>(args.w_scale)[channel] =
        largest / (1 << (kHighestExponent - kExponentBias));
  }
}

// Moves the sign of the ith of four nibbles to bit 8 i + 3.
__device__ uint32_t spread_signs(uint32_t quad) {
  return (quad & 0x8) | (quad & 0x80) << 4 | (quad & 0x800) << 8 | (quad & 0x8000) << 12;
}

// A thread takes a group, which gives one word to each of four threads of the GEMM.
__global__ void __launch_bounds__(kThreads) order_e2m1_fragments(const qgemm_pack_args args) {
  wait_for_previous_kernel();
  const SourceBlock block(args);
  const int h = threadIdx.x % 2, step = threadIdx.x / 2 % kSteps;
  const int quad = threadIdx.x / 8 % 32, slab = threadIdx.x / 256;
  const int row = 64 * slab + quad / 8 * 16 + 8 * h + quad % 8;
  const MxGroup group(args, block.expert, block.top + row, block.left / kMxGroup + step);

  constexpr int64_t kWords = traits_of(QGEMM_MXFP4).sizes(kBlock, kBlock).bytes() / 4;
  uint32_t* words = static_cast<uint32_t*>(args.w) + blockIdx.x * kWords;
#pragma unroll
  for (int q = 0; q < 4; ++q) {
    const uint32_t low = group.nibbles[q / 2] >> q % 2 * 16 & 0xffff;
    const uint32_t high = group.nibbles[2 + q / 2] >> q % 2 * 16 & 0xffff;
    words[1024 * slab + step / 2 * 512 + 4 * (4 * quad + q) + step % 2 * 2 + h] =
        ((low | high << 16) & 0x77777777) | spread_signs(low) << 4 | spread_signs(high);
  }

  const int exponent = group.exponent(static_cast<float*>(args.w_scale)[block.band * kBlock + row]);
  if (exponent < 0) *args.refused = 1;
  // Eight neighbouring lanes hold the nibbles of one word, in its order.
  uint32_t word = (exponent & 15u) << threadIdx.x % 8 * 4;
  for (int distance = 1; distance < 8; distance *= 2) word |= __shfl_xor_sync(~0u, word, distance);
  if (threadIdx.x % 8 == 0) words[kBlock * kBlock / 8 + threadIdx.x / 8] = word;
}

void round(const qgemm_quantize_weight_args& args, void* stream) {
  with_dtype(args.weight_dtype, [&](auto element) {
    run(round_to_e2m1<decltype(element)>, int64_t{args.experts} * args.n * kWarp, kRoundingThreads,
        args, stream);
  });
}

void lay_out(const qgemm_pack_args& args, void* stream) {
  run(find_units, args.experts * blocks(args.n) * kBlock * kWarp, kThreads, args, stream);
  run_on_blocks(order_e2m1_fragments, args, stream);
}

}  // namespace

const Packer kMxfp4Packer = {round, lay_out};

}  // namespace qgemm::pack
