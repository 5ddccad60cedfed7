// A compiled kernel's shape, and how it lays out shared memory: this struct, then the ring of
// operand stages, then each consumer's ring of store buffers.
#pragma once

#include "gemm/epilogue/output.cuh"
#include "gemm/kernel/ring.cuh"

namespace qgemm {

constexpr int kSwizzleBytes = 1024;  // the alignment of a swizzled operand

template <class Format_, int kChannels_, int kMaxRows_, int kCtasPerSm_>
struct alignas(kSwizzleBytes) Tile : Format_::template Orientation<kChannels_, kMaxRows_>,
                                     Format_::Tokens,
                                     Format_::Table {
  using Format = Format_;
  using Mma = typename Format::Mma;
  using Tokens = typename Format::Tokens;
  static constexpr Fusion kFusion = Format::kFusion;
  using Orientation = typename Format::template Orientation<kChannels_, kMaxRows_>;
  static constexpr int kChannels = kChannels_, kMaxRows = kMaxRows_, kCtasPerSm = kCtasPerSm_;
  static constexpr int kWeightBlocks = kChannels / Format::kBlockChannels;

  // A stage is weight blocks, block scales, the tokens' first lines, and any second ones.
  using ScaleLoader = typename Format::template ScaleLoader<Tile>;
  static constexpr int kScalesOffset = kWeightBlocks * Format::kBlockBytes;
  static constexpr int kTokensOffset =
      ceil_div(kScalesOffset + Format::scale_bytes(kMaxRows), kSwizzleBytes) * kSwizzleBytes;
  static constexpr bool kBlockScales = Format::kActivations == Activations::kFp8ByBlock;

  static_assert(kChannels % Format::kBlockChannels == 0, "a tile holds whole weight blocks");
  static_assert(kChunkRows * kLineBytes % kSwizzleBytes == 0, "every stage must stay aligned");
  static_assert(kMaxRows / kChunkRows < 32, "a tile's chunks must fit in a bit mask");
  static_assert(kMaxRows * sizeof(int) <= kSourceListBytes);

  RingBarriers stages;
  int rows[kMaxDepth];         // of the tile that starts at a stage; 0 when the work is done
  int next_stage[kConsumers];  // where each goes on, if they take turns
  uint64_t turn[kConsumers], peers_idle, partials_full;
  Output<Orientation::kConsumerChannels, kMaxRows> outputs[kConsumers];

  // A consumer's share of a tile's output is kColumns wide.
  static constexpr int kColumns = Orientation::kConsumerChannels / Orientation::kChannelsPerColumn;

  __device__ static int channels(const Params& p) {
    return Orientation::kAnyWidth ? p.tile_channels : kChannels;
  }

  __device__ static int first_column(const Work& work, int consumer) {
    return unsigned(work.first_channel) / Orientation::kChannelsPerColumn +
           (kColumns * Orientation::kChannelsPerColumn < kChannels ? consumer * kColumns : 0);
  }

  // The chunks of a tile that a consumer stores, as a bit mask.
  __device__ static unsigned own_chunks(const Params& p, int rows, int consumer) {
    constexpr unsigned kShare = (1 << Orientation::kConsumerRows / kChunkRows) - 1;
    return chunks_of_cta(p, rows) & (kShare << Orientation::first_token(consumer) / kChunkRows);
  }

  __device__ uint8_t* buffers() { return reinterpret_cast<uint8_t*>(this + 1); }

  __device__ Ring operand_ring(const Plan& plan) {
    return {stages, buffers(), plan.stages, plan.stage_bytes};
  }

  __device__ unsigned* source_list(const Plan& plan) {
    return reinterpret_cast<unsigned*>(reinterpret_cast<uint8_t*>(this) + plan.shared_bytes -
                                       kSourceListBytes);
  }

  __device__ Ring store_ring(const Plan& plan, int consumer) {
    return {outputs[consumer].stores,
            buffers() + plan.stages * plan.stage_bytes +
                consumer * plan.store_buffers * plan.store_bytes,
            plan.store_buffers, plan.store_bytes};
  }
};

}  // namespace qgemm
