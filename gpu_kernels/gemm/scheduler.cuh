// Turns any grouping into output tiles, and deals them to the clusters in turn.
#pragma once

#include "gemm/params.h"

namespace qgemm {

struct Group {
  int expert, first_row, rows;
};

__device__ inline int group_count(const qgemm_matmul_args& args) {
  return args.grouping == QGEMM_ROW_INDEX ? args.workspace[0] : args.experts;
}

// Sizes come from device memory that no one has checked, so they are clamped to the buffers.
__device__ inline Group read_group(const Params& p, int i) {
  const qgemm_matmul_args& args = p.args;
  const auto clamp = [](int value, int limit) { return min(max(value, 0), limit); };
  switch (args.grouping) {
    case QGEMM_OFFSETS: {
      const int first = clamp(args.groups[i], args.rows);
      return {i, first, max(clamp(args.groups[i + 1], args.rows) - first, 0)};
    }
    case QGEMM_MASKED:
      return {i, i * p.capacity, clamp(args.groups[i], p.capacity)};
    case QGEMM_SPANS: {
      const int first = clamp(args.groups[i], args.rows);
      return {i, first, clamp(args.span_sizes[3 * i + 1], args.rows - first)};
    }
    case QGEMM_ROW_INDEX: {  // the runs that find_row_runs left in the workspace
      const int first = args.workspace[i + 1], expert = args.groups[first];
      return {expert, first,
              expert >= 0 && expert < args.experts ? args.workspace[i + 2] - first : 0};
    }
    default:
      return {0, 0, args.rows};
  }
}

// Run by one whole warp. Its lanes hold a window of 32 groups, so the number of experts costs
// neither shared memory nor the consumers' registers.
template <int kChannels>
class Scheduler {
 public:
  __device__ explicit Scheduler(const Params& p)
      : p_(p), groups_(group_count(p.args)), index_(blockIdx.x / p.plan.splits) {}

  __device__ Work next() {
    while (index_ >= __shfl_sync(~0u, end_, 31)) {
      if (window_ + 32 >= groups_) return {};
      slide_window();
    }
    const int owner = __popc(__ballot_sync(~0u, end_ <= index_));
    const Group group = {__shfl_sync(~0u, group_.expert, owner),
                         __shfl_sync(~0u, group_.first_row, owner),
                         __shfl_sync(~0u, group_.rows, owner)};
    const unsigned index = index_ - __shfl_sync(~0u, end_ - tiles(group_), owner);
    index_ += gridDim.x / p_.plan.splits;
    return tile_of(group, index);
  }

 private:
  __device__ unsigned channel_tiles() const { return ceil_div(p_.args.n, kChannels); }
  __device__ unsigned row_tiles(const Group& g) const {
    return ceil_div(g.rows, p_.plan.tile_rows);
  }
  __device__ unsigned tiles(const Group& g) const { return row_tiles(g) * channel_tiles(); }

  __device__ void slide_window() {
    index_ -= __shfl_sync(~0u, end_, 31);
    window_ += 32;
    group_ = window_ + lane() < groups_ ? read_group(p_, window_ + lane()) : Group{};
    end_ = tiles(group_);
    for (int distance = 1; distance < 32; distance *= 2) {
      const unsigned before = __shfl_up_sync(~0u, end_, distance);
      if (lane() >= distance) end_ += before;
    }
  }

  // Tiles that run together should share weights and tokens in L2, so a band of row tiles crosses
  // all the channels before the next band starts. Rows are spread evenly over the row tiles.
  __device__ Work tile_of(const Group& group, unsigned index) const {
    const unsigned count = row_tiles(group), band = p_.plan.band;
    const unsigned band_start = index / (band * channel_tiles()) * band;
    const unsigned band_size = min(band, count - band_start);
    index -= band_start * channel_tiles();
    const unsigned row_tile = band_start + index % band_size;

    const unsigned chunks = ceil_div(group.rows, kChunk);
    const unsigned each = chunks / count, longer = chunks % count;
    const int first = (row_tile * each + min(row_tile, longer)) * kChunk;
    const int rows = (each + (row_tile < longer)) * kChunk;
    return {group.expert, group.first_row + first, min(rows, group.rows - first),
            static_cast<int>(index / band_size * kChannels)};
  }

  const Params& p_;
  const int groups_;
  int window_ = -32;  // the group of lane 0
  Group group_ = {};
  unsigned end_ = 0;  // tiles of the window up to and including this lane's group
  unsigned index_;    // the next tile, counted from the window's first
};

}  // namespace qgemm
