// A consumer warpgroup: multiplies its share of each tile, and hands the rounded result to its
// writer.
#pragma once

#include "gemm/main_loops.cuh"
#include "gemm/split_k.cuh"
#include "gemm/tile.cuh"

namespace qgemm {

// Only a consumer's share: ptxas would move any other zeros into the main loop.
template <int kSlabs, int kWidth, class Sums>
__device__ __forceinline__ void clear(Sums& sums) {
#pragma unroll
  for (int i = 0; i < kSlabs * kWidth / 2; ++i) sums[i % kSlabs][i / kSlabs] = 0;
}

template <class Tile>
__device__ __forceinline__ void consume(const Params& p, Tile& shared, int consumer) {
  using Format = typename Tile::Format;
  Ring stages = shared.operand_ring(p.plan), slots = shared.output_ring(p.plan, consumer);
  auto& output = shared.outputs[consumer];

  for (int parity = 0;;) {
    stages.await_full();
    const int rows = uniform(shared.rows[stages.index()]);
    if (rows == 0) return;

    typename Tile::Sums sums;
    Feed<Tile> feed(p, stages, rows, consumer);
    Tile::with_share(rows, consumer, [&](auto slabs, auto width) {
      clear<slabs.value, width.value>(sums);
      Format::Loop::template run<Format, slabs.value, width.value>(p, feed, sums);
    });
    if constexpr (Tile::kSplitsK) {
      if (p.plan.splits > 1) reduce_over_cluster(p, sums, rows, shared);
    }
    const unsigned chunks = Tile::own_chunks(p, rows, consumer);
    if (chunks == 0) continue;
    await_phase(&output.scales_ready, parity);
    parity ^= 1;
    if (p.args.out_dtype == QGEMM_FP16) {
      Tile::template finish<true>(p, sums, chunks, consumer, output, slots);
    } else {
      Tile::template finish<false>(p, sums, chunks, consumer, output, slots);
    }
  }
}

}  // namespace qgemm
