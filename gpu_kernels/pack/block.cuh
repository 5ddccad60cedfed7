// The block of 128 x 128 that a CTA lays out.
#pragma once

#include "pack/matrices.cuh"

namespace qgemm::pack {

constexpr int kThreads = kBlock * kBlock / 32;  // a thread takes 32 values

// This CTA's block. The packed arrays hold their blocks in the order of the grid.
struct WeightBlock {
  int64_t band, expert;  // a band is 128 channels of one expert
  int top, left;
  Matrix<uint8_t> values;

  __device__ explicit WeightBlock(const qgemm_pack_args& args)
      : band(blockIdx.x / blocks(args.k)),
        expert(band / blocks(args.n)),
        top(band % blocks(args.n) * kBlock),
        left(blockIdx.x % blocks(args.k) * kBlock),
        values(args.values, expert, args.n, args.k) {}

  __device__ uint32_t operator()(int row, int column) const {
    return values(top + row, left + column);
  }

  // Where a row's channel lies among those of all experts, or -1 if it is padding.
  __device__ int64_t channel(int row) const {
    return top + row < values.n ? expert * values.n + top + row : -1;
  }
};

// Launches a CTA for each block.
inline void run_on_blocks(void (*kernel)(qgemm_pack_args), const qgemm_pack_args& args,
                          void* stream) {
  run(kernel, args.experts * blocks(args.n) * blocks(args.k) * kThreads, kThreads, args, stream);
}

__device__ inline bool is_nan(uint32_t e4m3) { return (e4m3 & 0x7f) == 0x7f; }

__device__ inline uint4 as_vector(const uint32_t (&words)[4]) {
  return {words[0], words[1], words[2], words[3]};
}

}  // namespace qgemm::pack
