// A consumer's writer warp. It fetches a tile's scales and bias while the tile is multiplied, and
// stores the tile while the next one is, so the consumer's loop never touches global memory.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "gemm/kernel/copy.cuh"
#include "gemm/kernel/tile.cuh"
#include "launch.cuh"

namespace qgemm {

__device__ inline float read_bias(const qgemm_matmul_args& args, int expert, int channel) {
  if (!args.bias) return -0.f;  // adding this changes no bit, so an orientation may leave it out
  const int64_t i = expert * args.bias_expert_stride + channel;
  if (args.bias_dtype == QGEMM_FP32) return static_cast<const float*>(args.bias)[i];
  const uint16_t bits = static_cast<const uint16_t*>(args.bias)[i];
  return args.bias_dtype == QGEMM_FP16 ? __half2float(__ushort_as_half(bits))
                                       : __bfloat162float(__ushort_as_bfloat16(bits));
}

// Each lane's copies arrive at Output::scales_ready, and then the warp does.
constexpr int kScaleArrivals = 32 + kWarpArrivals;

template <class Tile, class Output>
__device__ __forceinline__ void fetch_scales(const Params& p, const Work& work, int column,
                                             Output& output) {
  using Format = typename Tile::Format;
#pragma unroll 1
  for (int i = lane(); i < Tile::kConsumerChannels; i += 32) {
    const int channel = Tile::weight_channel(p, column, i);
    if constexpr (Format::kChannelScales) {
      copy_async(&output.channels[i].scale, Format::channel_scale(p, work.expert, channel));
    } else {
      output.channels[i].scale = Format::kDecodingScale;
    }
    output.channels[i].bias = read_bias(p.args, work.expert, channel);
  }
  const float* token_scales = p.a_scales(work.expert);
#pragma unroll 1
  for (int token = lane(); token < work.rows; token += 32) {
    if (Tile::kBlockScales || !p.args.a_scale.data) {
      output.token_scales[token] = 1;
    } else {
      const int row = p.scale_row(work.expert, work.first_row + token);
      copy_async(&output.token_scales[token], token_scales + p.a_scale_offset(row));
    }
  }
  cutlass::arch::cpasync_barrier_arrive_noinc(&output.scales_ready);
  warp_arrive(&output.scales_ready);
}

// Where a store buffer's columns go.
struct Columns {
  int first, end;  // of the output
  bool cut;        // by N, in a tile of any width
  int map_column, map_plane;

  template <class Tile>
  __device__ static Columns of(const Params& p, int tile_start, int channel) {
    const int first = tile_start + channel;
    if constexpr (!Tile::kAnyWidth) return {first, p.out_columns, false, first, 0};
    // Each whole tile is a plane of the tensor map, so that TMA stops at its edge.
    const int end = tile_start + p.tile_channels;
    if (end > p.out_columns) return {first, p.out_columns, true, first, 0};
    return {first, end, false, channel, p.by_tile_channels.div(tile_start)};
  }
};

// TMA cannot stop at a group's last row, nor write rows that are not aligned.
template <class Value>
__device__ __forceinline__ void store_by_lanes(const Params& p, const uint8_t* buffer, int row,
                                               int rows, const Columns& columns) {
  constexpr unsigned kWidth = sizeof(Value) / 2, kPerRow = kSlab / kWidth;
  uint16_t* const out =
      static_cast<uint16_t*>(p.args.out) + int64_t{row} * p.out_columns + columns.first;
#pragma unroll 1
  for (unsigned i = lane(); i < rows * kPerRow; i += 32) {
    const int token = i / kPerRow, channel = i % kPerRow * kWidth;
    if (columns.first + channel >= columns.end) continue;
    *reinterpret_cast<Value*>(out + (token * p.out_columns + channel)) =
        *reinterpret_cast<const Value*>(buffer + store_offset(token, channel));
  }
}

// The chunks in `chunks` of a store buffer that starts at `row`, with `rows` left in the tile.
__device__ __forceinline__ void store_buffer(const Params& p, const uint8_t* buffer,
                                             unsigned chunks, int row, int rows,
                                             const Columns& columns) {
  const auto store = [&](const CUtensorMap& box, int first) {
    if (!cute::elect_one_sync()) return;
    cute::tma_store_fence();
    cute::SM90_TMA_STORE_3D::copy(&box, buffer + store_offset(first, 0), columns.map_column,
                                  row + first, columns.map_plane);
  };
  if (p.out_aligned && !columns.cut && rows >= kStoreRows && chunks == kWholeBuffer) {
    store(p.out_buffer, 0);
  } else {
#pragma unroll 1
    for (; chunks; chunks &= chunks - 1) {
      const int first = (__ffs(chunks) - 1) * kChunkRows, count = min(rows - first, kChunkRows);
      if (!p.out_aligned) {
        store_by_lanes<uint16_t>(p, buffer + store_offset(first, 0), row + first, count, columns);
      } else if (count < kChunkRows) {
        store_by_lanes<uint4>(p, buffer + store_offset(first, 0), row + first, count, columns);
      } else {
        store(columns.cut ? p.cut_chunk : p.out_chunk, first);
      }
    }
  }
  cute::tma_store_arrive();
  cute::tma_store_wait<0>();
}

template <class Tile>
__device__ __forceinline__ void write_tile(const Params& p, const Work& work, Ring& stores,
                                           Tile& shared, int consumer) {
  const int first_column = Tile::first_column(work, consumer);
  const unsigned chunks = Tile::own_chunks(p, work.rows, consumer);
  if (chunks == 0) return;
  wait_for_previous_kernel();
  // The last tile's scales are free: its store buffers were filled after they were read.
  fetch_scales<Tile>(p, work, first_column, shared.outputs[consumer]);

#pragma unroll 1
  for (int row = 0; row < work.rows; row += kStoreRows) {
    const unsigned own = chunks_of_buffer(chunks, row);
    if (own == 0) continue;
#pragma unroll 1
    for (int channel = 0; channel < Tile::kColumns; channel += kSlab) {
      stores.await_full();
      if constexpr (Tile::kStoresFp8) {
        Tile::store_codes(p, stores.buffer(), work.first_row + row, work.rows - row, first_column);
      } else {
        store_buffer(p, stores.buffer(), own, work.first_row + row, work.rows - row,
                     Columns::of<Tile>(p, first_column, channel));
      }
      stores.release(stores.index());
      stores.advance();
    }
  }
}

}  // namespace qgemm
