// The skeleton of every GEMM but those of few_rows/: persistent and warp-specialized.
//
//   weight loader --+                   +-- consumer 0 --> store ring --> writer 0
//                   +--> operand ring --+
//   token loader ---+                   +-- consumer 1 --> store ring --> writer 1
//
// A format plugs in as a struct with:
//
//   kBlockBytes           a weight block's size in a stage
//   kWeightBytes          its size in global memory, for the cost model
//   describe(params)      on the host: the weights' tensor maps
//   fetch(...)            the copies that bring one weight block
//   Loop                  one of main_loops.cuh, with the wgmmas that it asks for
//
// and whatever it overrides of FormatDefaults. Fast, InTurns, Gated and BySlot override the same
// defaults, to make other kernels of a format.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "gemm/epilogue/weights_as_a.cuh"
#include "gemm/epilogue/writer.cuh"
#include "gemm/kernel/consumer.cuh"
#include "gemm/kernel/lookahead.cuh"
#include "gemm/kernel/weight_loader.cuh"
#include "gemm/kernel/wgmma.cuh"
#include "gemm/tokens/gathered.cuh"
#include "gemm/tokens/staged.cuh"
#include "launch.cuh"

namespace qgemm {

struct FormatDefaults {
  using Mma = Fp8Mma;
  static constexpr Activations kActivations = Activations::kFp8ByToken;
  static constexpr int kBlockChannels = kBlockN;
  static constexpr Fusion kFusion = Fusion::kNone;
  using Tokens = StagedTokens;

  template <int kChannels, int kMaxRows, bool kTurns = false>
  using Orientation = WeightsAsA<kChannels, kMaxRows, kTurns>;

  // Whether a problem allows this struct, for a format that has several.
  static bool serves(const Problem&) { return true; }

  // The epilogue multiplies a channel by a constant, and by any *channel_scale(p, expert, channel).
  static constexpr bool kChannelScales = false;
  static constexpr float kDecodingScale = 1;

  // Constants in shared memory, for decoding. One warp fills them in.
  struct Table {
    __device__ void fill_table() {}
  };

  // For AccumulateInRegisters: what a K block's product is multiplied by.
  template <int kSlabs, int kWidth>
  struct Scales {
    __device__ Scales(const Params&, const Operands&) {}
    __device__ auto factors() const {
      return [](int, int) { return 1.f; };
    }
  };

  // Brings the scales that change with each K block, for formats whose activations have such.
  static constexpr int scale_bytes(int) { return 0; }
  template <class Tile>
  struct ScaleLoader {
    __device__ ScaleLoader(const Params&, const Work&, int) {}
    __device__ void load_next(float*, uint64_t*) {}
  };
};

// An SM's 65,536 registers give each of 384 threads 168 at launch, or 80 with two CTAs, as they
// come in eights. The producers keep the fewest that they compile in, and the consumers take the
// rest.
// https://docs.nvidia.com/cuda/parallel-thread-execution/#miscellaneous-instructions-setmaxnreg
template <int kCtasPerSm>
struct Registers {
  static constexpr int kAtLaunch = 65536 / (kCtasPerSm * kThreads) / 8 * 8;
  static constexpr int kOfConsumer = (kAtLaunch * (kConsumers + 1) - 40) / kConsumers / 8 * 8;
  static constexpr int kOfProducer = kAtLaunch * (kConsumers + 1) - kConsumers * kOfConsumer;
  static_assert(kOfConsumer == (kCtasPerSm == 1 ? 232 : 96), "the tiles are sized for these");
};

// The producers are the warps of the last warpgroup.
enum Role { kWeightLoader, kTokenLoader, kFirstWriter };
static_assert(kFirstWriter + kConsumers == 4, "each role needs a warp of its own");

__device__ __forceinline__ void prefetch_tensor_maps(const Params& p) {
  cute::prefetch_tma_descriptor(&p.weights);
  cute::prefetch_tma_descriptor(&p.tokens[31 - __clz(p.plan.tile_rows / kChunkRows)]);
}

template <class Tile>
__device__ __forceinline__ void set_up(const Params& p, Tile& shared, int warp) {
  if (cute::elect_one_sync()) {
    if (warp < kConsumers) {
      shared.outputs[warp].stores.initialize(4 * kWarpArrivals, kWarpArrivals);
      Barrier::init(&shared.outputs[warp].scales_ready, kScaleArrivals);
      if (Tile::kTakesTurns) Barrier::init(&shared.turn[warp], 4 * kWarpArrivals);
    } else if (warp == kConsumers) {
      shared.stages.initialize(stage_arrivals<Tile>(p),
                               (Tile::kTakesTurns ? 4 : kConsumerWarps) * kWarpArrivals);
      Barrier::init(&shared.peers_idle, p.plan.splits);
      Barrier::init(&shared.partials_full, 1);
    } else if (warp == kConsumerWarps - 1) {
      prefetch_tensor_maps(p);
      if constexpr (Tile::kFusion == Fusion::kBySlot)
        Barrier::init(&shared.share_ready, kWarpArrivals);
    }
  }
  if (warp == kConsumers + 1) shared.fill_table();
  __syncthreads();
  if (p.plan.splits > 1) {
    cutlass::arch::fence_barrier_init();
    cute::cluster_arrive_relaxed();
    cute::cluster_wait();
  }
}

// Each of the four warps walks the same tiles, at its own pace.
template <class Tile>
__device__ __forceinline__ void produce(const Params& p, Tile& shared, int role) {
  const int consumer = role - kFirstWriter;
  Ring ring =
      role < kFirstWriter ? shared.operand_ring(p.plan) : shared.store_ring(p.plan, consumer);
  constexpr bool kBySlot = Tile::kFusion == Fusion::kBySlot;
  if (p.args.settled) {
    if (p.args.grouping != QGEMM_DENSE) see_settled_data(kBySlot ? p.args.ids.data : p.args.groups);
    // So short a GEMM would end before the next kernel could start.
    if (kBySlot && p.plan.starts_next) start_next_kernel();
  } else if (p.args.grouping != QGEMM_DENSE) {
    // A dense problem finds its first tile without reading memory, so its warps wait later.
    wait_for_previous_kernel();
  }
  auto scheduler = Tile::Tokens::schedule(p, shared, role == kWeightLoader);
  for (int tile = 0;; ++tile) {
    const Work work = scheduler.next();
    if (work.rows == 0) break;
    if (role == kWeightLoader) {
      if (tile == 0) prefetch_weights<Tile>(p, work);
      load_weights<Tile>(p, work, ring);
    } else if (role == kTokenLoader) {
      Tile::Tokens::load(p, work, ring, shared);
    } else if (!Tile::kTakesTurns || tile % kConsumers == consumer) {
      write_tile(p, work, ring, shared, consumer);
    }
    // A cluster can reduce only once. It would get a second tile only if groups overlapped.
    if (p.plan.splits > 1) break;
  }
  // With the last weights on their way, the next kernel may start on its own.
  if (role == kWeightLoader) {
    if (p.plan.starts_next) start_next_kernel();
    prefetch(p.args.lookahead, scheduler.groups(p),
             [&](int i) { return scheduler.expert_of(p, i); });
  } else if (role == kTokenLoader) {
    // Even a launch with no work must not end before the one that it follows.
    wait_for_previous_kernel();
    post_end_of_work(p, ring, shared);
  }
}

template <class Tile>
__global__ void __launch_bounds__(kThreads, Tile::kCtasPerSm)
    gemm_kernel(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) uint8_t shared_bytes[];
  void* start = shared_bytes;
  if constexpr (Tile::kChannels == kSlab) {
    // Without the shuffle, ptxas works this address out again in each turn of these short loops.
    start = __cvta_shared_to_generic(uniform(cute::cast_smem_ptr_to_uint(start)));
  }
  Tile& shared = *static_cast<Tile*>(start);
  const int warp = uniform(threadIdx.x / 32);
  set_up(p, shared, warp);
  if (warp < kConsumerWarps) {
    cutlass::arch::warpgroup_reg_alloc<Registers<Tile::kCtasPerSm>::kOfConsumer>();
    consume(p, shared, warp / 4);
  } else {
    cutlass::arch::warpgroup_reg_dealloc<Registers<Tile::kCtasPerSm>::kOfProducer>();
    const int role = warp - kConsumerWarps;
    if constexpr (Tile::kFusion != Fusion::kBySlot) {
      if (role == kTokenLoader && p.args.source_rows) return produce_by_gathering(p, shared);
    }
    produce(p, shared, role);
  }
}

}  // namespace qgemm
