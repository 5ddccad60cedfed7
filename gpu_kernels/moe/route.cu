// A stable sort of the slots by expert, with a block for each expert and one for the other ids.
//
// Every block reads all the ids, which are few and stay in the L2. In return the blocks share
// nothing: one launch, no atomics, no scratch memory, and the same order in every run.
#include <algorithm>

#include "gemm/kernel/lookahead.cuh"
#include "launch.cuh"
#include "moe/steps.h"

namespace qgemm {
namespace {

constexpr int kMostWarps = 32;
constexpr int kBatch = 8;          // loads in flight a thread
constexpr int kMostMarked = 1024;  // experts, for the lookahead

// Calls visit(slot, expert) for this warp's share of the slots, in order, 32 at a time. Experts
// count from the range's first; `experts` stands for any other id, and more for no slot at all.
template <class Id, class Visit>
__device__ void visit_slots(const RouteArgs& args, Visit visit) {
  const int share = (args.slots + blockDim.x - 1) / blockDim.x * 32;
  const int begin = threadIdx.x / 32 * share, end = min(begin + share, args.slots);
#pragma unroll 1
  for (int first = begin; first < end; first += 32 * kBatch) {
    Id ids[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int slot = first + 32 * i + threadIdx.x % 32;
      ids[i] = slot < end ? static_cast<const Id*>(args.ids)[slot] : 0;
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int slot = first + 32 * i + threadIdx.x % 32;
      const Id expert = min(Id(ids[i] - args.first_expert), Id(args.experts));
      visit(slot, slot < end ? int(expert) : args.experts + 1);
    }
  }
}

// Id is unsigned, so that the ids below the range wrap round to beyond it.
template <class Id, bool kLooksAhead>
__global__ void __launch_bounds__(32 * kMostWarps, 1)
    route_slots(const __grid_constant__ Routing args) {
  __shared__ int lower_by_warp[kMostWarps], own_by_warp[kMostWarps], used[kMostMarked];
  const int own_expert = blockIdx.x, lane = threadIdx.x % 32, warp = threadIdx.x / 32,
            warps = blockDim.x / 32;
  if constexpr (kLooksAhead) {
    for (int i = threadIdx.x; i < args.experts; i += blockDim.x) used[i] = 0;
    __syncthreads();
  }
  wait_for_previous_kernel();
  if (args.followed) start_next_kernel();

  int lower = 0, own = 0;
  visit_slots<Id>(args, [&](int, int expert) {
    lower += expert < own_expert;
    own += expert == own_expert;
    if (kLooksAhead && expert < args.experts) atomicOr(&used[expert], 1);
  });
  lower = __reduce_add_sync(~0u, lower);
  own = __reduce_add_sync(~0u, own);
  if (lane == 0) {
    lower_by_warp[warp] = lower;
    own_by_warp[warp] = own;
  }
  __syncthreads();

  int next_row = __reduce_add_sync(
      ~0u, (lane < warps ? lower_by_warp[lane] : 0) + (lane < warp ? own_by_warp[lane] : 0));
  if (threadIdx.x == 0) args.offsets[own_expert] = next_row;
  if (own > 0) {
    visit_slots<Id>(args, [&](int slot, int expert) {
      const unsigned matches = __ballot_sync(~0u, expert == own_expert);
      const int row = next_row + __popc(matches & ((1u << lane) - 1));
      if (expert == own_expert) {
        args.rows[slot] = expert < args.experts ? row : -1;
        if (args.source_rows) args.source_rows[row] = args.by_top_k.div(slot);
      }
      next_row += __popc(matches);
    });
  }
  if (kLooksAhead && warp == warps - 1) {
    prefetch(args.lookahead, args.experts, [&](int expert) { return used[expert] ? expert : -1; });
  }
}

template <class Id>
auto kernel_for(const Routing& args) {
  if (args.lookahead.experts == 0 || args.experts > kMostMarked) return route_slots<Id, false>;
  leave_shared_memory<route_slots<Id, true>>();  // so few ids need little L1
  return route_slots<Id, true>;
}

}  // namespace

void route(const Routing& args, void* stream) {
  // A warp has a batch of loads to make, or else the next kernels get its registers.
  const int warps = std::clamp((args.slots + 32 * kBatch - 1) / (32 * kBatch), 2, kMostWarps);
  launch(args.id_bytes == 4 ? kernel_for<uint32_t>(args) : kernel_for<uint64_t>(args),
         {dim3(args.experts + 1), dim3(32 * warps)}, stream, args);
}

}  // namespace qgemm
