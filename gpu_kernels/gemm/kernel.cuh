// The skeleton of every GEMM: persistent and warp-specialized.
//
//   weight loader --+                   +-- consumer 0 --> output ring --> writer 0
//                   +--> operand ring --+
//   token loader ---+                   +-- consumer 1 --> output ring --> writer 1
//
// A format plugs in as a struct with:
//
//   kTileBytes, kCost   a weight tile's size in a stage, and the cost of its products
//   describe(params)    on the host: the weights' tensor maps
//   fetch(...)          the copies that bring one weight tile
//   Loop                one of main_loops.cuh, with the wgmmas that it asks for
//
// and whatever it overrides of FormatDefaults.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "gemm/consumer.cuh"
#include "gemm/loaders.cuh"
#include "gemm/scheduler.cuh"
#include "gemm/weights_as_a.cuh"
#include "gemm/wgmma.cuh"
#include "gemm/writer.cuh"
#include "launch.cuh"

namespace qgemm {

struct FormatDefaults {
  static constexpr int kTileChannels = kBlock;

  template <int kChannels, int kMaxRows>
  using Orientation = WeightsAsA<kChannels, kMaxRows>;

  // The factor of a channel's finished sums.
  __device__ static void fetch_channel_scale(const Params&, int, int, float* scale) { *scale = 1; }

  // Brings the scales that change with each K block, for formats whose activations have such.
  static constexpr int scale_bytes(int) { return 0; }
  template <int kMaxRows>
  struct ScaleLoader {
    __device__ ScaleLoader(const Params&, const Work&, int) {}
    __device__ void load_next(float*, uint64_t*) {}
  };
};

constexpr int kConsumerWarps = kConsumers * 4;
constexpr int kThreads = (kConsumers + 1) * 128;

// The warps of the last warpgroup.
enum Role { kWeightLoader, kTokenLoader, kFirstWriter };

template <class Tile>
__device__ __forceinline__ void set_up(const Params& p, Tile& shared, int warp) {
  if (cute::elect_one_sync()) {
    if (warp < kConsumers) {
      shared.outputs[warp].slots.initialize(4 * kWarpArrivals, kWarpArrivals);
      Barrier::init(&shared.outputs[warp].scales_ready, kScaleArrivals);
    } else if (warp == kConsumers) {
      shared.stages.initialize(kStageArrivals<Tile>, kConsumerWarps * kWarpArrivals);
      Barrier::init(&shared.peers_idle, p.plan.splits);
      Barrier::init(&shared.inbox_full, 1);
    }
  }
  __syncthreads();
  if (p.plan.splits > 1) {
    cutlass::arch::fence_barrier_init();
    cute::cluster_arrive_relaxed();
    cute::cluster_wait();
  }
}

__device__ __forceinline__ void prefetch_tensor_maps(const Params& p) {
  if (!cute::elect_one_sync()) return;
  cute::prefetch_tma_descriptor(&p.tokens[31 - __clz(p.plan.tile_rows / kChunk)]);
  cute::prefetch_tma_descriptor(&p.weights);
}

// Each of the four warps walks the same tiles, at its own pace.
template <class Tile>
__device__ __forceinline__ void serve(const Params& p, Tile& shared, int role) {
  const int consumer = role - kFirstWriter;
  Ring ring =
      role < kFirstWriter ? shared.operand_ring(p.plan) : shared.output_ring(p.plan, consumer);
  // A dense problem finds its first tile without reading memory, so its warps wait later.
  if (p.args.grouping != QGEMM_DENSE) wait_for_previous_kernel();
  Scheduler<Tile> scheduler(p);
  for (bool first = true;; first = false) {
    const Work work = scheduler.next();
    if (work.rows == 0) break;
    if (role == kWeightLoader) {
      if (first) prefetch_weights<Tile>(p, work);
      load_weights<Tile>(p, work, ring);
    } else if (role == kTokenLoader) {
      load_tokens(p, work, ring, shared);
    } else {
      write_tile(p, work, ring, shared, consumer);
    }
    // A cluster can reduce only once. It would get a second tile only if groups overlapped.
    if (p.plan.splits > 1) break;
  }
  // With the last weights on their way, the next kernel may start on its own.
  if (role == kWeightLoader) start_next_kernel();
  if (role == kTokenLoader) post_end_of_work(ring, shared);
}

// Registers move from the serving warps to the consumers, whose sums need nearly all of them.
template <class Tile>
__global__ void __launch_bounds__(kThreads, Tile::kCtasPerSm)
    gemm_kernel(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) uint8_t shared_bytes[];
  Tile& shared = *reinterpret_cast<Tile*>(shared_bytes);
  const int warp = uniform(threadIdx.x / 32);
  set_up(p, shared, warp);
  if (warp < kConsumerWarps) {
    cutlass::arch::warpgroup_reg_alloc<Tile::kCtasPerSm == 1 ? 232 : 96>();
    if (warp == kConsumerWarps - 1) prefetch_tensor_maps(p);
    consume(p, shared, warp / 4);
  } else {
    cutlass::arch::warpgroup_reg_dealloc<Tile::kCtasPerSm == 1 ? 40 : 48>();
    serve(p, shared, warp - kConsumerWarps);
  }
}

}  // namespace qgemm
