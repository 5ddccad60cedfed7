// Compiles the kernel for few rows for one format, and launches it.
#pragma once

#include "gemm/few_rows/kernel.cuh"
#include "gemm/kernel/instantiate.cuh"

namespace qgemm {

template <class Tile>
void launch_few_rows(const Gemm& args, const Plan& plan, void* stream) {
  allow_shared_bytes<few_rows_kernel<Tile>, kMostWarps * Tile::kWarpBytes>();
  launch(few_rows_kernel<Tile>,
         {unsigned(plan.ctas), unsigned(32 * plan.splits), plan.shared_bytes}, stream,
         CommonParams(args, plan));
}

template <class Format, int kChannels, int kRows, int kStages, int kRegisters>
Variant instantiate_few_rows(const std::string& name, const std::string& like) {
  using Tile = FewRowsTile<Format, kChannels, kRows, kStages, kRegisters>;
  // Each quarter of an SM has 512 registers for each lane.
  constexpr int kResidentWarps = 4 * (512 / kRegisters);
  const std::string shape = " few rows " + std::to_string(kChannels) + "x" + std::to_string(kRows);
  return {.name = name + shape,
          .channels = kChannels,
          .max_rows = kRows,
          .row_step = kRows,
          .max_splits = std::min(kResidentWarps, kMostWarps),
          .activations = Format::kActivations,
          .token_lines = Format::Mma::kLines,
          .weight_bytes = Format::kWeightBytes,
          .few_rows = FewRowsShape{kStages, Tile::kWarpBytes, kResidentWarps},
          .cost = variant_costs().at(like + shape),
          .serves = Format::serves,
          .launch = launch_few_rows<Tile>};
}

// Weights of eight bits need more of them in flight, and those of four more warps to decode them.
// Two strips halve the tokens that an SM reads, which with 16 rows outweigh its weights.
template <class Format>
Variants few_rows_variants(const std::string& name, const std::string& like) {
  constexpr bool kEightBits = Format::kWeightBytes >= kBlockN * kBlockK;
  constexpr bool kRowMajor = Format::kOrder == Order::kRows;
  constexpr int kRegisters = !kEightBits ? 64 : kCuda12 ? 96 : 80;
  return {
      instantiate_few_rows<Format, 16, 8, kEightBits ? 2 : 1, kRegisters>(name, like),
      instantiate_few_rows<Format, 16, 16, 2, 128>(name, like),
      instantiate_few_rows<Format, 32, 16, kRowMajor ? 2 : 1, kRowMajor ? 168 : 128>(name, like)};
}

// Those of an FP8 format for a layer's own input.
template <template <class> class Strips>
Variants unquantized_variants(const std::string& format) {
  const std::string like = format + " unquantized";
  return in_both_dtypes(like, [&](auto mma, const std::string& name) {
    return few_rows_variants<Strips<decltype(mma)>>(name, like);
  });
}

template <template <class> class Strips>
Variants fp8_few_rows_variants(const std::string& format) {
  return few_rows_variants<Strips<Fp8Mma>>(format, format) + unquantized_variants<Strips>(format);
}

}  // namespace qgemm
