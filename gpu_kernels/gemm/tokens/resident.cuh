// The GEMMs of an MoE block with very few tokens, where every launch costs as much as the weights.
//
// A CTA serves one slot. It reads the slot's expert from the ids, so nothing is routed or gathered,
// and its consumers prepare the slot's one row while the ring fills with weights. The second GEMM
// applies the activation on the way, and loads its weights while the first is still running.
#pragma once

#include "gemm/kernel/kernel.cuh"
#include "gemm/tokens/slot_scheduler.cuh"
#include "quantize/team.cuh"

namespace qgemm {

// The slot's row stays in shared memory, as a swizzled matrix of its lines. A wgmma that starts at
// one of them takes it for its first token. Its other tokens are never stored.
template <class Mma>
struct ResidentRow {
  static constexpr int kBlocks = kMaxSlotK / kBlockK;
  static constexpr int kQuantizers = kConsumers * 128;
  static constexpr int kHeld = kMaxSlotK / (kQuantizers * kVectorWidth);

  alignas(kSwizzleBytes) uint8_t lines[kBlocks * Mma::kLines * kLineBytes];
  float scales[kBlocks];  // of each block, or the first for the whole row
  Magnitude amax_of_warp[kConsumerWarps];
  SlotShare share;
  uint64_t share_ready;

  template <class Tile>
  __device__ static SlotScheduler<Tile> schedule(const Params& p, Tile& shared, bool leads) {
    return {p, shared, leads};
  }

  template <class Tile>
  __device__ __forceinline__ static void prepare(const Params& p, Tile& shared) {
    const Work work = schedule(p, shared, false).next();
    if (work.rows == 0) return;
    const int row = p.args.top_k ? work.first_row / p.args.top_k : 2 * work.first_row;
    Vector<float> values[kHeld];
    wait_for_previous_kernel();
    if (p.args.top_k == 0) {
      const auto* gate = static_cast<const nv_bfloat16*>(p.args.a) + row * p.args.k;
      read_activation(p, gate, values);
    } else if (p.args.a_dtype == QGEMM_FP16) {
      read(p, static_cast<const half*>(p.args.a) + row * p.args.k, values);
    } else {
      read(p, static_cast<const nv_bfloat16*>(p.args.a) + row * p.args.k, values);
    }
    if constexpr (Tile::Format::kActivations == Activations::k16Bit) {
      shared.round(p, values);
    } else {
      shared.template quantize<Tile::kBlockScales>(p, values);
    }
    cute::tma_store_fence();  // wgmma reads through the same proxy as TMA
    meet_consumers();
  }

  template <class Tile, class Accumulators>
  __device__ __forceinline__ static void scale(const Tile& shared, Accumulators& acc) {
    if constexpr (Tile::Format::kActivations == Activations::kFp8ByToken) {
#pragma unroll
      for (auto& slab : acc) slab[0] *= shared.scales[0], slab[2] *= shared.scales[0];
    }
  }

  template <class Tile>
  __device__ static const uint8_t* block(const Tile& shared, const uint8_t*, int block) {
    return shared.lines + block * Mma::kLines * kLineBytes;
  }

  __device__ static int line_step(const Params&) { return kLineBytes; }

  template <class Tile>
  __device__ static const float* block_scales(const Tile& shared, const uint8_t*, int block) {
    return shared.scales + block;
  }

  // The token loader has only the tile's height to tell.
  template <class Tile>
  __device__ __forceinline__ static void load(const Params& p, const Work& work, Ring& ring,
                                              Tile& shared) {
    post_height(work, ring, shared);
    const auto [begin, end] = own_blocks(p);
#pragma unroll 1
    for (int block = begin; block < end; ++block, ring.advance()) {
      ring.await_empty();
      if (cute::elect_one_sync()) Barrier::arrive(ring.full());
    }
  }

 private:
  __device__ static int column(int i) { return (i * kQuantizers + threadIdx.x) * kVectorWidth; }

  // Whether this warp's vectors from the i-th on lie past the last K block.
  __device__ static bool past_row(const Params& p, int i) {
    return column(i) - lane() * kVectorWidth >= p.k_blocks * kBlockK;
  }

  template <class T>
  __device__ __forceinline__ static void read(const Params& p, const T* row,
                                              Vector<float> (&values)[kHeld]) {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      const auto stored = Vector<T>::template load<true>(row, column(i), p.args.k);
#pragma unroll
      for (int j = 0; j < kVectorWidth; ++j) values[i].set(j, stored[j]);
    }
  }

  __device__ __forceinline__ static void read_activation(const Params& p, const nv_bfloat16* row,
                                                         Vector<float> (&values)[kHeld]) {
    Vector<nv_bfloat16> gate[kHeld], up[kHeld];
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      gate[i] = Vector<nv_bfloat16>::load<true>(row, column(i), p.args.k);
      up[i] = Vector<nv_bfloat16>::load<true>(row + p.args.k, column(i), p.args.k);
    }
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      values[i] = past_row(p, i) ? Vector<float>{} : p.args.activation.apply(gate[i], up[i]);
    }
  }

  __device__ static unsigned swizzled(unsigned byte) { return byte ^ byte / kLineBytes % 8 * 16; }

  __device__ __forceinline__ void round(const Params& p, const Vector<float> (&values)[kHeld]) {
    using Value = typename Mma::Value;
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      if (past_row(p, i)) break;
      auto* to = reinterpret_cast<Value*>(lines + swizzled(column(i) * sizeof(Value)));
      values[i].template rounded<Value>().template store<true>(to, 0, kVectorWidth);
    }
  }

  // The same codes and scales as the quantizer's.
  template <bool kPerBlock>
  __device__ __forceinline__ void quantize(const Params& p, const Vector<float> (&values)[kHeld]) {
    Magnitude amax = 0;
    if constexpr (!kPerBlock) {
#pragma unroll
      for (const auto& vector : values) amax = max(amax, amax_of(vector));
      amax = __reduce_max_sync(~0u, amax);
      if (lane() == 0) amax_of_warp[threadIdx.x / 32] = amax;
      meet_consumers();
      amax = __reduce_max_sync(~0u, amax_of_warp[lane() % kConsumerWarps]);
    }
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      if (past_row(p, i)) break;
      const float scale =
          dynamic_scale(kPerBlock ? half_warp_max(amax_of(values[i])) : amax, false);
      Encoder{scale}(values[i]).store<true>(lines, swizzled(column(i)), sizeof(lines));
      if (column(i) % kBlockK == 0) scales[column(i) / kBlockK] = scale;
    }
  }
};

template <class Format>
struct BySlot : Format {
  static constexpr Fusion kFusion = Fusion::kBySlot;
  using Tokens = ResidentRow<typename Format::Mma>;
};

}  // namespace qgemm
