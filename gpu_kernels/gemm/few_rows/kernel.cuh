// The dense GEMM for up to 16 rows. It has no set-up: no TMA, barriers, roles or cluster.
//
// A CTA takes a few strips of channels. Its warps take the K blocks in turn, and add up through
// shared memory in a fixed order. A format plugs in as a FewRows<Format> with:
//
//   kOrder                                   in which its weights give K
//   load(p, strip)                           starts reading a strip's K block, as its Weights
//   decode(weights, line, table, fragments)  makes 16-bit operand A of 64 of K
//   read_scales(weights, scales)             if it has groups: those of a lane's two channels
//
// and whatever else it overrides of FewRows.
#pragma once

#include "gemm/epilogue/writer.cuh"
#include "gemm/few_rows/tokens.cuh"

namespace qgemm {

// The mmas are of 16 bits in any case. So with a 16-bit Mma an FP8 format takes a layer's input as
// it is, which saves the quantizer's launch and its rounding.
template <class Format, class Mma_ = typename Format::Mma>
struct FewRows : Format {
  using Mma = Mma_;
  static constexpr Activations kActivations =
      std::is_same_v<Mma, Fp8Mma> ? Format::kActivations : Activations::k16Bit;
  static constexpr int kGroups = 0;  // of a K block, whose sums are scaled apart

  static bool serves(const Problem& problem) {
    if constexpr (kActivations == Activations::k16Bit) return problem.has_rows_of(Mma::kDtype);
    return true;
  }

  using Decoded = Fragments;
  static constexpr int kSteps = kLineSteps;

  __device__ __forceinline__ static void multiply(const Decoded& weights, const TokenLine& tokens,
                                                  int step, Sums& sums) {
    mma<Mma>(weights[step], tokens[step], sums);
  }
};

// A warp has kStages K blocks on their way, and kRegisters for each lane.
template <class Format, int kChannels_, int kRows_, int kStages_, int kRegisters_>
class FewRowsTile {
 public:
  static constexpr int kChannels = kChannels_, kRows = kRows_, kStages = kStages_,
                       kRegisters = kRegisters_;
  using Table = typename Format::Table;

 private:
  static_assert(kChannels <= 32, "a lane stores a channel");
  static constexpr int kStrips = kChannels / kStrip, kEights = kRows / 8;
  static constexpr bool kBlockScales = Format::kActivations == Activations::kFp8ByBlock;
  using Block = TokenBlock<Format>;
  using Tokens = WarpTokens<Format, kRows>;
  using Weights = typename Format::Weights[kStrips];
  using Accumulators = Sums[kStrips][kEights];
  using Partials = float[kRows][kChannels + 4];  // padded against bank conflicts

 public:
  // A warp's shared memory holds its stages' tokens, and in the end its partial sums.
  static constexpr int kWarpBytes = kStages * Tokens::kStageBytes;
  static_assert(sizeof(Partials) <= kWarpBytes);

  __device__ __forceinline__ static void run(const CommonParams& p, uint8_t* memory,
                                             const Table& table) {
    const int warp = uniform(threadIdx.x / 32), warps = p.plan.splits;
    // There are no more warps than K blocks.
    const auto starts = [&](int stage) { return stage == 0 || warp + stage * warps < p.k_blocks; };
    Weights weights[kStages];
#pragma unroll
    for (int stage = 0; stage < kStages; ++stage) {
      if (starts(stage)) load(p, warp + stage * warps, weights[stage]);
    }
    // Settled weights are on their way while the previous kernel runs.
    wait_for_previous_kernel();
    const Affine affine = warp < p.args.rows ? read_affine(p) : Affine{};
    const Tokens tokens(p, memory + warp * kWarpBytes);
#pragma unroll
    for (int stage = 0; stage < kStages; ++stage) {
      if (starts(stage)) tokens.fetch(warp + stage * warps, stage);
      cute::cp_async_fence();
    }

    Accumulators sums = {};
#pragma unroll 1
    for (int block = warp; block < p.k_blocks;) {
#pragma unroll
      for (int stage = 0; stage < kStages; ++stage, block += warps) {
        if (stage > 0 && block >= p.k_blocks) break;
        cute::cp_async_wait<kStages - 1>();
        __syncwarp();
        multiply(weights[stage], tokens.block(stage), table, sums);
        __syncwarp();
        if (const int next = block + kStages * warps; next < p.k_blocks) {
          load(p, next, weights[stage]);
          tokens.fetch(next, stage);
        }
        cute::cp_async_fence();
      }
    }

    post(sums, *reinterpret_cast<Partials*>(memory + warp * kWarpBytes));
    __syncthreads();
#pragma unroll 1
    for (int token = warp; token < p.args.rows; token += warps)
      store(p, memory, token, tokens.row_scale(token), affine);
  }

 private:
  __device__ __forceinline__ static void load(const CommonParams& p, int block, Weights& weights) {
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      // A strip past N repeats the last.
      const unsigned channel =
          min(blockIdx.x * kChannels + strip * kStrip, (p.args.n - 1) & -kStrip);
      weights[strip] = Format::load(p, {channel, block});
    }
  }

  __device__ static int own_channel() { return blockIdx.x * kChannels + lane() % kChannels; }

  __device__ __forceinline__ static Affine read_affine(const CommonParams& p) {
    const int channel = min(own_channel(), p.args.n - 1);
    Affine affine = {Format::kDecodingScale, read_bias(p.args, 0, channel)};
    if constexpr (Format::kChannelScales) affine.scale = *Format::channel_scale(p, 0, channel);
    return affine;
  }

  __device__ __forceinline__ static void multiply(const Weights& weights, const Block& block,
                                                  const Table& table, Accumulators& sums) {
    constexpr int kGroups = Format::kGroups, kSteps = Format::kSteps;
    Accumulators products = {};
#pragma unroll
    for (int line = 0; line < 2; ++line) {
      TokenLine tokens[kEights];
#pragma unroll
      for (int e = 0; e < kEights; ++e) block.read(8 * e, line, tokens[e]);
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) {
        float2 scales[std::max(kGroups, 1)];
        if constexpr (kGroups > 0) Format::read_scales(weights[strip], scales);
        typename Format::Decoded decoded;
        Format::decode(weights[strip], line, table, decoded);
#pragma unroll
        for (int i = 0; i < kSteps * kEights; ++i) {
          const int step = i / kEights, e = i % kEights;
          Format::multiply(decoded, tokens[e], step, kGroups ? products[strip][e] : sums[strip][e]);
          if constexpr (kGroups > 0) {
            constexpr int kGroupSteps = 2 * kSteps / kGroups;
            if (const int done = line * kSteps + step + 1; done % kGroupSteps == 0)
              add_scaled(products[strip][e], scales[done / kGroupSteps - 1], block, 8 * e,
                         sums[strip][e]);
          }
        }
      }
    }
  }

  // Leaves the product cleared.
  __device__ __forceinline__ static void add_scaled(Sums& product, float2 of_channels,
                                                    const Block& block, int first_token,
                                                    Sums& sums) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float of_token =
          kBlockScales ? block.scale(first_token + fragment_column() + i % 2) : 1;
      sums[i] += product[i] * (of_token * (i / 2 ? of_channels.y : of_channels.x));
      product[i] = 0;
    }
  }

  __device__ __forceinline__ static void post(const Accumulators& sums, Partials& partials) {
#pragma unroll
    for (int i = 0; i < kStrips * kEights * 4; ++i) {
      const int strip = i / 4 % kStrips, e = i / 4 / kStrips;
      partials[8 * e + fragment_column() + i % 2][strip * kStrip + lane() / 4 + i / 2 % 2 * 8] =
          sums[strip][e][i % 4];
    }
  }

  __device__ __forceinline__ static void store(const CommonParams& p, const uint8_t* memory,
                                               int token, float token_scale, const Affine& affine) {
    const auto part = [&](int warp) {
      return (*reinterpret_cast<const Partials*>(memory +
                                                 warp * kWarpBytes))[token][lane() % kChannels];
    };
    float sum = 0;
#pragma unroll 1
    for (int first = 0; first < p.plan.splits; first += 4) {
#pragma unroll
      for (int warp = first; warp < first + 4; ++warp) sum += warp < p.plan.splits ? part(warp) : 0;
    }
    const float value = affine(sum * (token_scale * kTokenFactor<Format>));
    if (lane() >= kChannels || own_channel() >= p.args.n) return;
    static_cast<uint16_t*>(p.args.out)[token * p.args.n + own_channel()] =
        p.args.out_dtype == QGEMM_FP16 ? round_pair<true>(value, 0) : round_pair<false>(value, 0);
  }
};

template <class Tile>
__global__ void __maxnreg__(Tile::kRegisters)
    few_rows_kernel(const __grid_constant__ CommonParams p) {
  extern __shared__ __align__(16) uint8_t few_rows_bytes[];
  __shared__ typename Tile::Table table;
  if constexpr (!std::is_empty_v<decltype(table)>) {
    if (threadIdx.x < 32) table.fill_table();
    __syncthreads();
  }
  p.args.settled ? see_settled_data(p.args.w) : wait_for_previous_kernel();
  if (p.plan.starts_next) start_next_kernel();
  // Without the shuffle, ptxas works this address out again at each use.
  auto* const memory = static_cast<uint8_t*>(
      __cvta_shared_to_generic(uniform(cute::cast_smem_ptr_to_uint(few_rows_bytes))));
  Tile::run(p, memory, table);
}

}  // namespace qgemm
