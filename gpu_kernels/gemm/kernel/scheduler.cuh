// Turns any grouping into output tiles, and deals them to the clusters in turn.
#pragma once

#include <cute/arch/cluster_sm90.hpp>

#include "gemm/kernel/copy.cuh"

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

// In a fifth of the usual time. A quotient of up to 2^16 is off by at most 2^-6, and with a divisor
// of up to 16 the added half keeps it 2^-5 from a whole number.
__device__ inline unsigned small_quotient(unsigned dividend, unsigned divisor) {
  static_assert(QGEMM_MAX_CHANNELS / kChannelStep <= 1 << 16, "a quotient is a channel tile");
  return uniform(int(__fdividef(dividend + 0.5f, divisor)));
}

// Run by one whole warp. Its lanes hold a window of 32 groups, so the number of experts costs
// neither shared memory nor the consumers' registers.
template <class Tile>
class GroupScheduler {
 public:
  __device__ explicit GroupScheduler(const Params& p)
      : p_(p), groups_(group_count(p.args)), index_(cute::cluster_id_in_grid().x) {
    // Otherwise each window of groups would wait for a load of its own.
    if (groups_ > 32) prefetch_to_l1(p.args.groups, groups_);
  }

  __device__ static int groups(const Params& p) { return group_count(p.args); }

  // -1 for a group with no rows.
  __device__ static int expert_of(const Params& p, int i) {
    const Group group = read_group(p, i);
    return group.rows > 0 ? group.expert : -1;
  }

  __device__ Work next() {
    const Work work = p_.args.grouping == QGEMM_DENSE ? next_dense() : next_grouped();
    index_ += cute::cluster_grid_dims().x, ++waves_;
    if constexpr (Tile::kRowStep == kChunkRows) return work;
    // Without the shuffles, ptxas leaves the main loop too few uniform registers.
    return {work.expert, uniform(work.first_row), uniform(work.rows), work.first_channel};
  }

 private:
  // The host has done the divisions, which would hold a launch's first load back by a third of a
  // microsecond.
  __device__ Work next_dense() const {
    if (index_ >= p_.dense_cuts.count * p_.channel_tiles) return {};
    return tile_of({0, 0, p_.args.rows}, p_.dense_cuts, index_);
  }

  __device__ Work next_grouped() {
    while (index_ >= window_tiles_) {
      if (next_group_ >= groups_) return {};
      slide_window();
    }
    const int owner = 31 - __clz(__ballot_sync(~0u, tiles_before_ <= index_));
    const Group group = {__shfl_sync(~0u, group_.expert, owner),
                         __shfl_sync(~0u, group_.first_row, owner),
                         __shfl_sync(~0u, group_.rows, owner)};
    const unsigned index = index_ - __shfl_sync(~0u, tiles_before_, owner);
    if (group.rows <= p_.plan.row_spacing)
      return {group.expert, group.first_row, group.rows, int(index) * Tile::channels(p_)};
    return tile_of(group, RowCuts(row_tiles(group), ceil_div(group.rows, Tile::kRowStep)), index);
  }

  __device__ unsigned row_tiles(const Group& group) const {
    return p_.by_row_spacing.div(group.rows + p_.plan.row_spacing - 1);
  }

  __device__ void slide_window() {
    index_ -= window_tiles_;
    group_ = next_group_ + lane() < groups_ ? read_group(p_, next_group_ + lane()) : Group{};
    next_group_ += 32;
    const unsigned tiles = row_tiles(group_) * p_.channel_tiles;
    unsigned sum = tiles;
    for (int distance = 1; distance < 32; distance *= 2) {
      const unsigned before = __shfl_up_sync(~0u, sum, distance);
      if (lane() >= distance) sum += before;
    }
    tiles_before_ = sum - tiles;
    window_tiles_ = __reduce_add_sync(~0u, tiles);
  }

  // Tiles that run together should share weights and tokens in L2, so a band of row tiles crosses
  // all the channels before the next band starts. Rows are spread evenly over the row tiles.
  __device__ Work tile_of(const Group& group, const RowCuts& cuts, unsigned index) const {
    constexpr int kStep = Tile::kRowStep;
    constexpr unsigned kBand = band_of(Tile::kChannels);
    const unsigned band_start = p_.by_band_tiles.div(index) * kBand;
    const unsigned band_size = min(kBand, cuts.count - band_start);
    index -= band_start * p_.channel_tiles;
    const unsigned channel_tile = small_quotient(index, band_size);
    unsigned place = index - channel_tile * band_size;
    if constexpr (kStep > kChunkRows) {
      // These tiles may differ in height by half, and a CTA could get the short or the tall one of
      // every band. So each channel tile turns its band by the wave in which that band starts.
      static_assert(!Tile::kSplitsK, "a cluster must be one CTA");
      if (waves_ > 0)
        place = (place + (waves_ - (place - blockIdx.x + gridDim.x - 1) / gridDim.x)) % band_size;
    }
    const unsigned row_tile = band_start + place;
    const int first = (row_tile * cuts.each + min(row_tile, cuts.longer)) * kStep;
    const int rows = (cuts.each + (row_tile < cuts.longer)) * kStep;
    return {group.expert, group.first_row + first, min(rows, group.rows - first),
            int(channel_tile) * Tile::channels(p_)};
  }

  const Params& p_;
  const int groups_;
  int next_group_ = 0;  // the first one after the window
  Group group_ = {};    // this lane's
  unsigned tiles_before_ = 0, window_tiles_ = 0;
  unsigned waves_ = 0;  // the tiles that this cluster has had
  unsigned index_;      // the next tile, counted from the window's first
};

}  // namespace qgemm
