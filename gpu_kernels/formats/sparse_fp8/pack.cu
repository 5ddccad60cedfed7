// Lays out sparse_fp8 as docs/layouts.md says.
#include "pack/block.cuh"
#include "pack/two_four.cuh"

namespace qgemm::pack {
namespace {

// A thread's eight quads give 16 bytes of data and one word of metadata.
__global__ void __launch_bounds__(kThreads) compress_two_of_four(const qgemm_pack_args args) {
  wait_for_previous_kernel();
  const SourceBlock block(args);
  const int row = threadIdx.x / 4, column = threadIdx.x % 4;
  uint32_t data[4] = {}, meta = 0;
  bool refused = false;
#pragma unroll
  for (int quad = 0; quad < 8; ++quad) {
    uint32_t codes = 0, pattern = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t code = block(row, 32 * column + 4 * quad + i);
      refused |= is_nan(code);
      if (code & 0x7f) codes |= code << 8 * i, pattern |= 1 << i;  // -0 is stored as 0
    }
    refused |= is_crowded(pattern);
    const KeptPair kept = covering_pair(pattern);
    const uint32_t pair = (codes >> 8 * kept.first & 0xff) | (codes >> 8 * kept.second & 0xff) << 8;
    data[quad / 2] |= pair << quad % 2 * 16;
    meta |= kept.nibble() << 4 * quad;
  }
  if (refused) *args.refused = 1;

  const int64_t start = int64_t{blockIdx.x} * kThreads;
  const int stored_row = row % 64 * 2 + row / 64;
  static_cast<uint4*>(args.w)[start + 4 * stored_row + column] = as_vector(data);
  const int j = row / 16, h = row / 8 % 2, i = row % 8, s = column / 2, t = column % 2;
  static_cast<uint32_t*>(args.w_meta)[start + 256 * s + 32 * j + 4 * i + 2 * t + h] = meta;
  if (block.left == 0 && column == 0) {
    const int64_t channel = block.channel(row);
    static_cast<float*>(args.w_scale)[block.band * kBlock + 16 * j + 2 * i + h] =
        channel < 0 ? 0.0f : args.scales[channel];
  }
}

void lay_out(const qgemm_pack_args& args, void* stream) {
  run_on_blocks(compress_two_of_four, args, stream);
}

}  // namespace

const Packer kSparseFp8Packer = {round_weight_to_fp8, lay_out};

}  // namespace qgemm::pack
