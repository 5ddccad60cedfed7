// The main loops of a consumer that takes whole tiles in turn. No other consumer's wgmmas fill its
// gaps, so it starts one K block's before it waits for the last one's.
#pragma once

#include "gemm/kernel/main_loops.cuh"

namespace qgemm {

template <class Loop>
struct Lone;

// This does not suit sparse wgmmas, which go on reading their positions from registers.
template <>
struct Lone<AccumulateInTensorCore> {
  template <class Format, int kSlabs, int kWidth, class Feed, class Accumulators>
  __device__ __forceinline__ static void run(const Params&, Feed& feed, Accumulators& acc) {
    Operands in = feed.operands();
    bool first = true;  // ptxas would serialize the wgmmas of a peeled loop
#pragma unroll 1
    do {
      feed.await();
      Format::template start_block<kWidth>(in, acc);
      cute::warpgroup_wait<1>();
      feed.release_last(!first);
      first = false;
      in = feed.advance();
    } while (!feed.ended());
    feed.pass_turn();
    await_wgmmas<kWidth>(acc);
    feed.release_last();
  }
};

// The blocks go in pairs, and the first is added while the second is multiplied.
template <>
struct Lone<AccumulateInRegisters> {
  template <class Format, int kSlabs, int kWidth, class Feed, class Accumulators>
  __device__ __forceinline__ static void run(const Params& p, Feed& feed, Accumulators& acc) {
    static_assert(kSlabs == 1, "two products leave room for one slab");
    using Scales = typename Format::template Scales<kSlabs, kWidth>;
    Operands in = feed.operands();
    const auto start = [&](auto& product) {
      Format::template start_product<kWidth>(in, 0, Format::read_slab(in, 0), product);
      return Scales(p, in);
    };
    const auto add = [&](auto in_flight, auto& product, const Scales& scales) {
      const auto factor = scales.factors();
      await_wgmmas<kWidth, in_flight.value>(product);
      feed.release_last();
      add_scaled(acc, 0, product, factor);
    };
    float even[kWidth / 2], odd[kWidth / 2];
#pragma unroll 1
    while (feed.blocks_left() >= 2) {
      const Scales of_even = start(even);
      in = feed.advance();
      feed.await();
      const Scales of_odd = start(odd);
      add(cute::_1{}, even, of_even);
      const bool arrived = feed.next_has_arrived();
      in = feed.advance();
      add(cute::_0{}, odd, of_odd);
      if (!arrived) feed.await();
    }
    if (!feed.ended()) {
      const Scales scales = start(even);
      feed.advance();
      add(cute::_0{}, even, scales);
    }
    feed.pass_turn();
  }
};

template <class Format>
struct InTurns : Format {
  template <int kChannels, int kMaxRows>
  using Orientation = typename Format::template Orientation<kChannels, kMaxRows, true>;
  using Loop = Lone<typename Format::Loop>;
};

}  // namespace qgemm
