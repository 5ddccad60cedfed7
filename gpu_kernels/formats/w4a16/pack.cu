// Lays out w4a16 in any group, and w8a16, as docs/layouts.md says.
#include "formats/w4a16/round.cuh"
#include "pack/block.cuh"

namespace qgemm::pack {
namespace {

// Reads a block's values and zero points as the unsigned numbers that are stored.
template <int kBits, int kGroup>
struct IntegerReader {
  const qgemm_pack_args& args;
  const SourceBlock block;
  bool refused = false;

  __device__ uint32_t zero(int row, int column) {
    const int64_t group = block.group<kGroup>(row, column);
    return code(group < 0 ? 0 : args.zeros[group]);
  }

  // Past K, a weight of zero is its group's zero point.
  __device__ uint32_t value(int row, int column) {
    return block.left + column < args.k ? code(block(row, column)) : zero(row, column);
  }

  __device__ uint32_t code(int8_t value) {
    const uint32_t shifted = value + (1 << (kBits - 1));
    refused |= shifted >> kBits != 0;
    return shifted;
  }
};

// A thread writes the 16 bytes that one thread of the GEMM loads at once; in eight bits, twice.
template <class Scale, int kBits, int kGroup>
__global__ void __launch_bounds__(kThreads) order_integer_fragments(const qgemm_pack_args args) {
  wait_for_previous_kernel();
  constexpr int kGroups = kBlock / kGroup, kValueBytes = kBlock * kBlock * kBits / 8;
  constexpr int64_t kBytes = kValueBytes + kValueBytes / kGroup;
  constexpr int kSteps = 16 / kBits;  // in 16 bytes
  IntegerReader<kBits, kGroup> read{args, SourceBlock(args)};
  uint8_t* bytes = static_cast<uint8_t*>(args.w) + blockIdx.x * kBytes;

  for (int vector = threadIdx.x; vector < kValueBytes / 16; vector += kThreads) {
    const Fragments<kSteps> own(vector);
    uint32_t words[4] = {};
    own.for_each([&](int step, int j, int c, int h, int row, int column) {
      const uint32_t value = read.value(row, column);
      if constexpr (kBits == 4) words[step] |= value << (16 * c + 8 * j + 4 * h);
      if constexpr (kBits == 8) words[2 * step + j] |= value << (16 * c + 8 * h);
    });
    reinterpret_cast<uint4*>(bytes)[vector] = as_vector(words);
  }

  if (const int pair = threadIdx.x; pair < kBlock / 2 * kGroups) {  // [slab, quad, group]
    const int row = row_of_quad(pair / kGroups), column = pair % kGroups * kGroup;
    const uint32_t zeros = read.zero(row, column) | read.zero(row + 8, column) << kBits;
    using Pair = std::conditional_t<kBits == 4, uint8_t, uint16_t>;
    reinterpret_cast<Pair*>(bytes + kValueBytes)[pair] = zeros;
    Scale* scales = static_cast<Scale*>(args.w_scale) + int64_t{blockIdx.x} * kBlock * kGroups;
    for (int h = 0; h < 2; ++h) {
      const int64_t group = read.block.template group<kGroup>(row + 8 * h, column);
      scales[2 * pair + h] = Scale(group < 0 ? 0.0f : args.scales[group]);
    }
  }
  if (read.refused) *args.refused = 1;
}

template <int kBits, int kGroup>
void round(const qgemm_quantize_weight_args& args, void* stream) {
  with_dtype(args.weight_dtype, [&](auto element) {
    run_on_groups<kGroup>(round_to_integers<decltype(element), kBits, kGroup>, args, stream);
  });
}

template <int kBits, int kGroup>
void lay_out(const qgemm_pack_args& args, void* stream) {
  with_dtype(args.w_scale_dtype, [&](auto scale) {
    run_on_blocks(order_integer_fragments<decltype(scale), kBits, kGroup>, args, stream);
  });
}

}  // namespace

const Packer kW4a16Packer = {round<4, 128>, lay_out<4, 128>};
const Packer kW4a16G64Packer = {round<4, 64>, lay_out<4, 64>};
const Packer kW4a16G32Packer = {round<4, 32>, lay_out<4, 32>};
const Packer kW8a16Packer = {round<8, 128>, lay_out<8, 128>};

}  // namespace qgemm::pack
