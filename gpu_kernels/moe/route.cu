// A stable sort of the slots by expert, with a block for each expert and one for the other ids.
//
// Every block reads all the ids, which are few and stay in the L2. In return the blocks share
// nothing: one launch, no atomics, no scratch memory, and the same order in every run.
#include "launch.cuh"
#include "moe/slots.cuh"

namespace qgemm {
namespace {

constexpr int kWarps = 32;
constexpr int kBatch = 8;  // loads in flight a thread

// Calls visit(slot, expert) for this warp's share of the slots, in order, 32 at a time. Experts
// count from the range's first; `experts` stands for any other id, and more for no slot at all.
template <class Id, class Visit>
__device__ void visit_slots(const qgemm_route_args& args, Visit visit) {
  const int share = (args.slots + 32 * kWarps - 1) / (32 * kWarps) * 32;
  const int begin = threadIdx.y * share, end = min(begin + share, args.slots);
#pragma unroll 1
  for (int first = begin; first < end; first += 32 * kBatch) {
    Id ids[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int slot = first + 32 * i + threadIdx.x;
      ids[i] = slot < end ? static_cast<const Id*>(args.ids)[slot] : 0;
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int slot = first + 32 * i + threadIdx.x;
      const Id expert = min(Id(ids[i] - args.first_expert), Id(args.experts));
      visit(slot, slot < end ? int(expert) : args.experts + 1);
    }
  }
}

// Id is unsigned, so that the ids below the range wrap round to beyond it.
template <class Id>
__global__ void __launch_bounds__(32 * kWarps) route_slots(const qgemm_route_args args) {
  __shared__ int lower_by_warp[kWarps], own_by_warp[kWarps];
  const int own_expert = blockIdx.x, lane = threadIdx.x, warp = threadIdx.y;
  wait_for_previous_kernel();
  start_next_kernel();

  int lower = 0, own = 0;
  visit_slots<Id>(args, [&](int, int expert) {
    lower += expert < own_expert;
    own += expert == own_expert;
  });
  lower = __reduce_add_sync(~0u, lower);
  own = __reduce_add_sync(~0u, own);
  if (lane == 0) {
    lower_by_warp[warp] = lower;
    own_by_warp[warp] = own;
  }
  __syncthreads();

  int next_row =
      __reduce_add_sync(~0u, lower_by_warp[lane] + (lane < warp ? own_by_warp[lane] : 0));
  if (warp == 0 && lane == 0) args.offsets[own_expert] = next_row;
  if (own == 0) return;
  visit_slots<Id>(args, [&](int slot, int expert) {
    const unsigned matches = __ballot_sync(~0u, expert == own_expert);
    const int row = next_row + __popc(matches & ((1u << lane) - 1));
    if (expert == own_expert) args.rows[slot] = expert < args.experts ? row : -1;
    next_row += __popc(matches);
  });
}

void route(const qgemm_route_args& args, void* stream) {
  check_slots(args.slots, 1);
  require(args.first_expert >= 0 && args.experts > 0 && args.experts <= QGEMM_MAX_EXPERTS &&
              args.first_expert <= INT32_MAX - args.experts,
          "experts must be from 1 to QGEMM_MAX_EXPERTS, and their ids from 0 to INT32_MAX - 1");
  require(args.id_bytes == 4 || args.id_bytes == 8, "id_bytes must be 4 or 8");
  require_hopper();
  launch(args.id_bytes == 4 ? route_slots<uint32_t> : route_slots<uint64_t>,
         {dim3(args.experts + 1), dim3(32, kWarps)}, stream, args);
}

}  // namespace
}  // namespace qgemm

const char* qgemm_moe_route(const qgemm_route_args* args, void* stream) {
  return qgemm::report([&] { qgemm::route(*args, stream); });
}
