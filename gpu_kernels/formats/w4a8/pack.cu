// Lays out w4a8 as docs/layouts.md says.
#include <cuda_bf16.h>

#include "formats/w4a8/round.cuh"
#include "pack/block.cuh"

namespace qgemm::pack {
namespace {

// Above 15 for a value that is no int4.
__device__ uint32_t zigzag(uint32_t byte) {
  const int value = static_cast<int8_t>(byte);
  return value >= 0 ? 2 * value : -2 * value - 1;
}

// A thread writes the 16 bytes that one thread of the GEMM will load.
template <class Scale>
__global__ void __launch_bounds__(kThreads) order_int4_fragments(const qgemm_pack_args args) {
  wait_for_previous_kernel();
  const SourceBlock block(args);
  const int thread = threadIdx.x, q = thread % 4, g = thread / 4 % 8, warp = thread / 32 % 4;
  const int pair = thread / 128 % 2, half = thread / 256, row = 64 * half + 16 * warp + g;
  uint32_t words[4] = {};
  bool refused = false;
#pragma unroll
  for (int byte = 0; byte < 16; ++byte) {
    const int word = byte / 4, b = byte % 4, column = 64 * pair + 16 * word + 4 * q + b;
    const uint32_t low = zigzag(block(row, column)), high = zigzag(block(row + 8, column));
    refused |= (low | high) > 15;
    words[word] |= (low | high << 4) << 8 * b;
  }
  if (refused) *args.refused = 1;
  static_cast<uint4*>(args.w)[int64_t{blockIdx.x} * kThreads + thread] = as_vector(words);

  if (thread >= kBlock) return;
  const int64_t channel = block.channel(thread);
  static_cast<Scale*>(args.w_scale)[int64_t{blockIdx.x} * kBlock + thread] =
      Scale(channel < 0 ? 0.0f : args.scales[channel * blocks(args.k) + block.left / kBlock]);
}

void round(const qgemm_quantize_weight_args& args, void* stream) {
  with_dtype(args.weight_dtype, [&](auto element) {
    run_on_groups<kBlock>(round_to_int4<decltype(element)>, args, stream);
  });
}

void lay_out(const qgemm_pack_args& args, void* stream) {
  const bool bf16 = args.w_scale_dtype == QGEMM_BF16;
  run_on_blocks(bf16 ? order_int4_fragments<nv_bfloat16> : order_int4_fragments<float>, args,
                stream);
}

}  // namespace

const Packer kW4a8Packer = {round, lay_out};

}  // namespace qgemm::pack
