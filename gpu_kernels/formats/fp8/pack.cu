// Packs fp8 and block_fp8, whose layout is rows at an aligned pitch.
#include "pack/block.cuh"
#include "pack/to_fp8.cuh"

namespace qgemm::pack {
namespace {

__global__ void __launch_bounds__(kThreads) pad_rows(const qgemm_pack_args args) {
  wait_for_previous_kernel();
  const SourceBlock block(args);
  const int pitch = padded_pitch(args.k), column = threadIdx.x % 8 * 16;
  if (block.left + column >= pitch) return;
  bool refused = false;
  for (int row = threadIdx.x / 8; row < kBlock && block.channel(row) >= 0; row += kThreads / 8) {
    uint32_t words[4] = {};
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const uint32_t code = block(row, column + i);
      refused |= is_nan(code);
      words[i / 4] |= code << i % 4 * 8;
    }
    const int64_t position = block.channel(row) * pitch + block.left + column;
    static_cast<uint4*>(args.w)[position / 16] = as_vector(words);
  }
  if (refused) *args.refused = 1;
}

void lay_out(const qgemm_pack_args& args, void* stream) { run_on_blocks(pad_rows, args, stream); }

}  // namespace

void round_weight_to_fp8(const qgemm_quantize_weight_args& args, void* stream) {
  with_dtype(args.weight_dtype, [&](auto element) {
    run(round_to_fp8<decltype(element)>,
        args.experts * fp8_scales_per_expert(args.format, args.n, args.k) * kWarp, kRoundingThreads,
        args, stream);
  });
}

const Packer kRowMajorFp8Packer = {round_weight_to_fp8, lay_out};

}  // namespace qgemm::pack
