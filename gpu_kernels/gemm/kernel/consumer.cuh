// A consumer warpgroup: multiplies its share of each tile, and hands the rounded result to its
// writer.
#pragma once

#include "gemm/kernel/main_loops.cuh"
#include "gemm/kernel/split_k.cuh"
#include "gemm/kernel/tile.cuh"

namespace qgemm {

// Only the accumulators in use are cleared: ptxas would move any other zeros into the main loop.
template <int kSlabs, int kWidth, class Accumulators>
__device__ __forceinline__ void clear(Accumulators& acc) {
#pragma unroll
  for (int i = 0; i < kSlabs * kWidth / 2; ++i) acc[i % kSlabs][i / kSlabs] = 0;
}

template <class Tile>
__device__ __forceinline__ void consume(const Params& p, Tile& shared, int consumer) {
  using Format = typename Tile::Format;
  Ring stages = shared.operand_ring(p.plan), stores = shared.store_ring(p.plan, consumer);
  Tile::Tokens::prepare(p, shared);

  // If they take turns, consumer 0 has the first.
  if (consumer == 1) pass_turn(shared, stages.position(), consumer);
  for (int parity = 0; await_turn(shared, stages, consumer, parity);) {
    stages.await_full();
    const int rows = uniform(shared.rows[stages.index()]);
    if (rows == 0) return pass_turn(shared, kNoMoreTurns, consumer);

    typename Tile::Accumulators acc;
    Feed<Tile> feed(p, shared, stages, rows, consumer);
    Tile::with_share(p, rows, [&](auto slabs, auto width) {
      clear<slabs.value, width.value>(acc);
      Format::Loop::template run<Format, slabs.value, width.value>(p, feed, acc);
    });
    if constexpr (Tile::kSplitsK) {
      if (p.plan.splits > 1) reduce_over_cluster(p, acc, rows, shared);
    }
    Tile::Tokens::scale(shared, acc);
    const unsigned chunks = Tile::own_chunks(p, rows, consumer);
    if (chunks == 0) continue;  // never in turns, where the parity must follow every tile
    await_phase(&shared.outputs[consumer].scales_ready, parity);
    parity ^= 1;
    Store<Tile> store = {shared, stores, consumer, chunks, parity};
    Tile::epilogue(p, acc, store);
  }
}

}  // namespace qgemm
