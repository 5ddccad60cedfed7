// The block of 128 x 128 that a CTA lays out.
#pragma once

#include "pack/matrices.cuh"

namespace qgemm::pack {

constexpr int kThreads = kBlock * kBlock / 32;  // a thread takes 32 values

// This CTA's block. The packed arrays hold their blocks in the order of the grid.
struct SourceBlock {
  int64_t band, expert;  // a band is 128 channels of one expert
  int top, left;
  Matrix<uint8_t> values;

  __device__ explicit SourceBlock(const qgemm_pack_args& args)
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

  // Where the scale of a weight's group lies, or -1 if the whole group is padding.
  template <int kGroup>
  __device__ int64_t group(int row, int column) const {
    const int index = (left + column) / kGroup, groups = groups_in<kGroup>(values.k);
    return channel(row) < 0 || index >= groups ? -1 : channel(row) * groups + index;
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

// The first of the two channels of a quad of threads, counted through both slabs. The other is 8
// on.
__device__ inline int row_of_quad(int quad) { return quad / 8 * 16 + quad % 8; }

// The weights of kSteps steps that one thread of a 16-bit wgmma holds. A block has such runs in the
// order [slab, run, thread].
template <int kSteps>
struct Fragments {
  int row, column;

  __device__ explicit Fragments(int index)
      : row(row_of_quad(index / 128 / (8 / kSteps) * 32 + index % 128 / 4)),
        column(index / 128 % (8 / kSteps) * kSteps * 16 + index % 4 * 2) {}

  // The indices are named as in docs/layouts.md, with `step` counted from the run's first.
  template <class Visit>
  __device__ void for_each(Visit visit) const {
#pragma unroll
    for (int i = 0; i < 8 * kSteps; ++i) {
      const int step = i / 8, j = i / 4 % 2, c = i / 2 % 2, h = i % 2;
      visit(step, j, c, h, row + 8 * h, column + 16 * step + 8 * j + c);
    }
  }
};

}  // namespace qgemm::pack
