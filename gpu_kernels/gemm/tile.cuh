// A compiled kernel's shape, and how it lays out shared memory: this struct, then the ring of
// operand stages, then each consumer's ring of output slots.
#pragma once

#include "gemm/output.cuh"
#include "gemm/ring.cuh"

namespace qgemm {

constexpr int kSwizzleBytes = 1024;  // the alignment of a swizzled operand

template <class Format_, int kChannels_, int kMaxRows_, int kCtasPerSm_>
struct alignas(kSwizzleBytes) Tile : Format_::template Orientation<kChannels_, kMaxRows_> {
  using Format = Format_;
  using Orientation = typename Format::template Orientation<kChannels_, kMaxRows_>;
  static constexpr int kChannels = kChannels_, kMaxRows = kMaxRows_, kCtasPerSm = kCtasPerSm_;
  static constexpr int kWeightTiles = kChannels / Format::kTileChannels;

  // A stage is weight tiles, block scales and tokens.
  using ScaleLoader = typename Format::template ScaleLoader<kMaxRows>;
  static constexpr int kScalesOffset = kWeightTiles * Format::kTileBytes;
  static constexpr int kTokensOffset =
      ceil_div(kScalesOffset + Format::scale_bytes(kMaxRows), kSwizzleBytes) * kSwizzleBytes;
  static constexpr bool kBlockScales = Format::scale_bytes(kMaxRows) > 0;

  RingBarriers stages;
  int rows[kMaxDepth];  // of the tile that a stage belongs to; 0 when the work is done
  uint64_t peers_idle, inbox_full;
  Output<Orientation::kConsumerChannels, kMaxRows> outputs[kConsumers];

  // The chunks of a tile that a consumer stores, as a bit mask.
  __device__ static unsigned own_chunks(const Params& p, int rows, int consumer) {
    constexpr unsigned kShare = (1 << Orientation::kConsumerRows / kChunk) - 1;
    return chunks_of_cta(p, rows) & (kShare << Orientation::first_token(consumer) / kChunk);
  }

  __device__ uint8_t* buffers() { return reinterpret_cast<uint8_t*>(this + 1); }

  __device__ Ring operand_ring(const Plan& plan) {
    return {stages, buffers(), plan.stages, plan.stage_bytes};
  }

  __device__ Ring output_ring(const Plan& plan, int consumer) {
    return {outputs[consumer].slots,
            buffers() + plan.stages * plan.stage_bytes + consumer * plan.slots * plan.slot_bytes,
            plan.slots, plan.slot_bytes};
  }
};

}  // namespace qgemm
