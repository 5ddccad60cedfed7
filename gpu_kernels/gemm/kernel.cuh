// The skeleton of every GEMM: persistent, with one producer warp and two consumer warpgroups.
//
// Weights are wgmma's operand A and tokens its operand B, whose width each tile picks at run time,
// so ragged groups waste at most 15 rows. A format plugs in as a struct with:
//
//   kTileBytes, kCost   a weight tile's size in a stage, and its step's cost
//   describe(params)    on the host: the weights' tensor maps
//   fetch(...)          the copies that bring one weight tile
//   step<kRows>(...)    one K block's products, added to the sums
//
// and whatever it overrides of FormatDefaults.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "gemm/copy.cuh"
#include "gemm/epilogue.cuh"
#include "gemm/ring.cuh"
#include "gemm/scheduler.cuh"
#include "gemm/split_k.cuh"
#include "gemm/wgmma.cuh"
#include "launch.cuh"

namespace qgemm {

struct FormatDefaults {
  static constexpr bool kChannelScales = false;  // channel_scale(...) multiplies the finished sums
  static constexpr float kUnit = 1;              // or else this does
  static constexpr bool kBlockScales = false;    // a ScaleLoader brings scales with each K block
  struct ScaleLoader {
    __device__ ScaleLoader(const Params&, const Work&) {}
    __device__ void load(float*, int, uint64_t*) const {}
  };
};

template <class Format_, int kChannels_, int kMaxRows_, int kCtasPerSm_>
struct Tile {
  using Format = Format_;
  static constexpr int kChannels = kChannels_, kMaxRows = kMaxRows_, kCtasPerSm = kCtasPerSm_;
  static constexpr int kWeightTiles = kChannels / kBlock;
  static constexpr int kSlabs = kChannels / kSlab / kConsumers;  // of each consumer

  // A stage is weight tiles, block scales and tokens. Swizzled operands start on 1024 bytes.
  static constexpr int kScalesOffset = kWeightTiles * Format::kTileBytes;
  static constexpr int kTokensOffset =
      (ceil_div(kScalesOffset, 1024) + Format::kBlockScales) * 1024;

  // A CTA that has an SM to itself needs nearly all its registers for sums. They can only be moved
  // between whole warpgroups, so its producer warp brings three idle ones.
  static constexpr bool kMovesRegisters = kCtasPerSm == 1;
  static constexpr int kThreads = kConsumers * 128 + (kMovesRegisters ? 128 : 32);
};

template <class Tile>
__device__ __forceinline__ WeightTile weight_tile(const Params& p, const Work& work, int i,
                                                  int block) {
  // A tile past N repeats the last one, so that no consumer multiplies stale bytes.
  return {work.expert, min(work.first_channel / kBlock + i, p.n_tiles - 1), block};
}

__device__ __forceinline__ void prefetch_tensor_maps(const Params& p) {
  if (!cute::elect_one_sync()) return;
  cute::prefetch_tma_descriptor(&p.weights);
  for (const CUtensorMap& map : p.tokens) cute::prefetch_tma_descriptor(&map);
  cute::prefetch_tma_descriptor(&p.out);
}

// Keeps memory busy across the gap between two launches. Only a dense problem knows its first tile
// before the previous kernel has finished.
template <class Tile>
__device__ __forceinline__ void prefetch_first_tile(const Params& p) {
  if (p.plan.prefetch_blocks == 0) return;
  const Work work = Scheduler<Tile::kChannels>(p).next();
  if (work.rows == 0 || work.first_row > 0 || !cute::elect_one_sync()) return;
  const auto [begin, end] = own_blocks(p);
  L2Prefetch prefetch;
  for (int block = begin; block < min(end, begin + p.plan.prefetch_blocks); ++block) {
    for (int i = 0; i < Tile::kWeightTiles; ++i) {
      Tile::Format::fetch(p, weight_tile<Tile>(p, work, i, block), prefetch);
    }
  }
}

// Returns the bytes that will arrive.
template <class Tile>
__device__ __forceinline__ int fill_stage(const Params& p, const Work& work, int block,
                                          const Ring& ring) {
  using Hint = cute::TMA::CacheHintSm90;
  StageCopy copy = {ring.stage(), ring.full_barrier(),
                    p.plan.stream_weights ? Hint::EVICT_FIRST : Hint::EVICT_NORMAL};
#pragma unroll
  for (int i = 0; i < Tile::kWeightTiles; ++i) {
    copy.destination = ring.stage() + i * Tile::Format::kTileBytes;
    Tile::Format::fetch(p, weight_tile<Tile>(p, work, i, block), copy);
  }
  // The last chunk may run into the next group. Those tokens' sums are never stored.
  copy.destination = ring.stage() + Tile::kTokensOffset;
  copy.hint = Hint::EVICT_NORMAL;
  const int chunks = ceil_div(work.rows, kChunk);
#pragma unroll
  for (int map = kTokenMaps - 1; map >= 0; --map) {
    if ((kChunk << map) > Tile::kMaxRows || !(chunks >> map & 1)) continue;
    const int row = (chunks & -(2 << map)) * kChunk;
    copy.box(row * kBlock, (kChunk << map) * kBlock, p.tokens[map], 0, work.first_row + row,
             block * kBlock);
  }
  return copy.bytes;
}

template <class Tile>
__device__ __forceinline__ void produce(const Params& p, Ring ring) {
  const auto [begin, end] = own_blocks(p);
  Scheduler<Tile::kChannels> scheduler(p);
  while (true) {
    const Work work = scheduler.next();
    ring.await_empty();
    if (cute::elect_one_sync()) ring.work() = work;
    if (work.rows == 0) break;
    const typename Tile::Format::ScaleLoader scales(p, work);
    for (int block = begin; block < end; ++block, ring.advance()) {
      ring.await_empty();
      if (cute::elect_one_sync()) ring.commit(fill_stage<Tile>(p, work, block, ring));
      scales.load(reinterpret_cast<float*>(ring.stage() + Tile::kScalesOffset), block,
                  ring.full_barrier());
    }
  }
  if (Tile::Format::kBlockScales) ring.commit(0);  // in place of the scales' arrivals
  if (cute::elect_one_sync()) ring.commit(0);
}

// Calls `body` with the narrowest wgmma width that covers `rows`, as a compile-time constant.
template <int kLow, int kHigh, class Body>
__device__ __forceinline__ void with_width(int rows, Body body) {
  constexpr int kMiddle = (kLow + kHigh) / 2 / kChunk * kChunk;
  if constexpr (kLow == kHigh) {
    body(cute::Int<kLow>{});
  } else if (rows <= kMiddle) {
    with_width<kLow, kMiddle>(rows, body);
  } else {
    with_width<kMiddle + kChunk, kHigh>(rows, body);
  }
}

template <class Tile>
__device__ __forceinline__ void consume(const Params& p, Ring ring, uint8_t* shared, int consumer) {
  using Format = typename Tile::Format;
  const int tile = consumer * Tile::kSlabs / 2, first_slab = consumer * Tile::kSlabs % 2;
  const BlockRange blocks = own_blocks(p);
  Epilogue<Format, Tile::kSlabs> epilogue(p, shared, consumer);
  while (true) {
    ring.await_full();
    const Work& posted = ring.work();
    const Work work = {uniform(posted.expert), uniform(posted.first_row), uniform(posted.rows),
                       uniform(posted.first_channel)};
    if (work.rows == 0) break;
    epilogue.prefetch(work);

    float sums[Tile::kSlabs][Tile::kMaxRows / 2] = {};
    with_width<kChunk, Tile::kMaxRows>(work.rows, [&](auto width) {
#pragma unroll 1
      for (int block = blocks.begin; block < blocks.end; ++block, ring.advance()) {
        ring.await_full();
        const uint8_t* stage = ring.stage();
        const Operands operands = {stage + tile * Format::kTileBytes,
                                   stage + Tile::kTokensOffset,
                                   reinterpret_cast<const float*>(stage + Tile::kScalesOffset),
                                   tile,
                                   first_slab,
                                   block};
        Format::template step<decltype(width)::value>(p, operands, sums);
        ring.release();
      }
    });

    const unsigned chunks = p.plan.splits > 1
                                ? reduce_over_cluster(sums, work.rows, p.plan.splits, shared)
                                : (1u << ceil_div(work.rows, kChunk)) - 1;
    epilogue.store(sums, work, chunks);
  }
  epilogue.finish();
}

template <class Tile>
__global__ void __launch_bounds__(Tile::kThreads, Tile::kCtasPerSm)
    gemm_kernel(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) uint8_t shared[];
  Ring ring(p.plan, shared);
  ring.initialize(Tile::Format::kBlockScales ? 1 + 32 : 1);

  const int warp = uniform(threadIdx.x / 32);
  if (warp < kConsumers * 4) {
    if constexpr (Tile::kMovesRegisters) cutlass::arch::warpgroup_reg_alloc<232>();
    await_previous_kernel();
    consume<Tile>(p, ring, shared, warp / 4);
  } else {
    if constexpr (Tile::kMovesRegisters) cutlass::arch::warpgroup_reg_dealloc<40>();
    if (warp > kConsumers * 4) return;
    prefetch_tensor_maps(p);
    prefetch_first_tile<Tile>(p);
    await_previous_kernel();
    produce<Tile>(p, ring);
  }
}

}  // namespace qgemm
