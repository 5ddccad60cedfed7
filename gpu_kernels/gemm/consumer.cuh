// A consumer warpgroup: multiplies its part of each tile, and hands the rounded result to its
// writer.
#pragma once

#include "gemm/split_k.cuh"
#include "gemm/tile.cuh"

namespace qgemm {

template <class Tile, int kRows>
__device__ __forceinline__ void multiply(const Params& p, typename Tile::Sums& sums, Ring& stages,
                                         int consumer) {
  const unsigned channel = Tile::first_channel(consumer);
  const auto [begin, end] = own_blocks(p);
  // Through a shuffle, or the compiler works it out again on every step's critical path.
  const int row = __shfl_sync(~0u, fragment_row(), lane());
  bool full = true;  // the caller waited for the first stage
#pragma unroll 1
  for (int block = begin; block < end; ++block, stages.advance()) {
    if (!full) stages.await_full();
    full = stages.next_is_full();  // asked now, so that the answer's latency passes during the step
    const uint8_t* stage = stages.buffer();
    const Operands operands = {stage + channel / kBlock * Tile::Format::kTileBytes,
                               stage + Tile::kTokensOffset,
                               reinterpret_cast<const float*>(stage + Tile::kScalesOffset),
                               int(channel / kBlock),
                               int(channel % kBlock / kSlab),
                               consumer,
                               block,
                               row};
    Tile::Format::template step<kRows>(p, operands, sums);
    stages.release();
  }
}

template <class Tile>
__device__ __forceinline__ void consume(const Params& p, Tile& shared, int consumer) {
  Ring stages = shared.operand_ring(p.plan), slots = shared.output_ring(p.plan, consumer);
  auto& output = shared.outputs[consumer];

  for (int parity = 0;;) {
    stages.await_full();
    const int rows = uniform(shared.rows[stages.index()]);
    if (rows == 0) return;
    typename Tile::Sums sums = {};
    Tile::with_rows(rows, consumer, [&](auto own_rows) {
      multiply<Tile, decltype(own_rows)::value>(p, sums, stages, consumer);
    });
    if constexpr (Tile::kSplitsK) {
      if (p.plan.splits > 1) reduce_over_cluster(p, sums, rows, shared);
    }
    const unsigned chunks = Tile::own_chunks(p, rows, consumer);
    if (chunks == 0) continue;
    Barrier::wait(&output.scales_ready, parity);
    parity ^= 1;
    if (p.args.out_dtype == QGEMM_FP16) {
      Tile::template finish<true>(p, sums, chunks, output, slots);
    } else {
      Tile::template finish<false>(p, sums, chunks, output, slots);
    }
  }
}

}  // namespace qgemm
