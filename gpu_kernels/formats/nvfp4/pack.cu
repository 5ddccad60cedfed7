// Lays out nvfp4 as docs/layouts.md says.
#include "formats/nvfp4/round.cuh"
#include "pack/block.cuh"

namespace qgemm::pack {
namespace {

// The scale of a weight's group, or zero for padding.
__device__ inline float group_scale(const qgemm_pack_args& args, const SourceBlock& block, int row,
                                    int column) {
  const int64_t group = block.group<kNvGroup>(row, column);
  return group < 0 ? 0.0f : args.scales[group];
}

// A thread writes the 16 bytes that one thread of the GEMM loads at once, and two scales.
__global__ void __launch_bounds__(kThreads) order_nvfp4_fragments(const qgemm_pack_args args) {
  wait_for_previous_kernel();
  const SourceBlock block(args);
  const Matrix<uint8_t> pairs(args.values, block.expert, args.n, (args.k + 1) / 2);
  constexpr int64_t kBytes = traits_of(QGEMM_NVFP4).sizes(kBlock, kBlock).bytes();
  uint8_t* bytes = static_cast<uint8_t*>(args.w) + blockIdx.x * kBytes;
  const int thread = threadIdx.x;

  uint32_t words[4] = {};
  Fragments<4>(thread).for_each([&](int step, int j, int c, int h, int row, int column) {
    const int k = block.left + column, r = 2 * j + h;
    const uint32_t code = k < args.k ? pairs(block.top + row, k / 2) >> 4 * c & 15 : 0;
    // The GEMM takes no negative scale, so the values get its sign.
    const uint32_t sign = code >> 3 ^ __float_as_uint(group_scale(args, block, row, column)) >> 31;
    words[step] |= ((code & 7) << 3 * r | sign << (12 + (r ^ 1))) << 16 * c;
  });
  reinterpret_cast<uint4*>(bytes)[thread] = as_vector(words);

  const int row = row_of_quad(thread / 8) + thread % 2 * 8;  // [slab, quad, step / 2, h]
  for (int odd = 0; odd < 2; ++odd) {
    const float scale = group_scale(args, block, row, (thread / 2 % 4 * 2 + odd) * kNvGroup);
    const __nv_fp8_e4m3 stored(scale);
    if (static_cast<float>(stored) != scale) *args.refused = 1;
    bytes[kBlock * kBlock / 2 + 2 * thread + odd] = stored.__x & 0x7f;
  }

  if (block.left == 0 && thread < kBlock) {
    const int64_t channel = block.channel(thread);
    static_cast<float*>(args.w_scale)[block.band * kBlock + thread] =
        channel < 0 ? 0.0f : args.global_scales[channel];
  }
}

void round(const qgemm_quantize_weight_args& args, void* stream) {
  with_dtype(args.weight_dtype, [&](auto element) {
    run(round_to_nvfp4<decltype(element)>, int64_t{args.experts} * args.n * kWarp, kRoundingThreads,
        args, stream);
  });
}

void lay_out(const qgemm_pack_args& args, void* stream) {
  run_on_blocks(order_nvfp4_fragments, args, stream);
}

}  // namespace

const Packer kNvfp4Packer = {round, lay_out};

}  // namespace qgemm::pack
