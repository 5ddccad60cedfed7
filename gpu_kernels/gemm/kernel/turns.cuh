// Consumers that take whole tiles in turn, so that one's epilogue runs beside the other's wgmmas.
//
// A stage's barrier tells only two phases apart, so a consumer cannot wait for a stage that lies a
// whole tile ahead. It waits for its turn instead, and is told where the ring then stands.
#pragma once

#include "gemm/kernel/ring.cuh"

namespace qgemm {

constexpr int kNoMoreTurns = -1;  // in place of a position

template <class Tile>
__device__ inline void pass_turn(Tile& shared, int position, int consumer) {
  if constexpr (Tile::kTakesTurns) {
    if (warpgroup_thread() == 0) shared.next_stage[1 - consumer] = position;
    warp_arrive(&shared.turn[1 - consumer]);
  }
}

// False if the other consumer has met the end of the work.
template <class Tile>
__device__ inline bool await_turn(Tile& shared, Ring& stages, int consumer, int parity) {
  if constexpr (Tile::kTakesTurns) {
    await_phase(&shared.turn[consumer], parity);
    const int position = uniform(shared.next_stage[consumer]);
    if (position == kNoMoreTurns) return false;
    stages.move_to(position);
  }
  return true;
}

}  // namespace qgemm
