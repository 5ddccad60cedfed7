// The FP8 tensor core cuts every term off about 13 bits below the running sum. Terms of one sign
// then lose 0.6% over 16 wgmmas, and more in proportion. So by default a sum leaves the tensor core
// on the way: after each K block by AccumulateInRegisters, or less often by the loop here.
#pragma once

#include "gemm/kernel/main_loops.cuh"

namespace qgemm {

// Every kSpan K blocks, a sum's upper 16 bits move to a register that two sums share, and only the
// exact remainder goes on. The format has start_block, as for AccumulateInTensorCore.
template <int kSpan>
struct CarryOutOfTensorCore {
  // The remainder is up to 2^-7 of the sum, which by this K weighs half as much as a span.
  static constexpr int kLongestSum = 64 * kSpan * kBlockK;

  template <class Format, int kSlabs, int kWidth, class Feed, class Accumulators>
  __device__ __forceinline__ static void run(const Params& p, Feed& feed, Accumulators& acc) {
    constexpr int kPairs = kSlabs * kWidth / 4;
    const auto pair = [&](int i) { return acc[i % kSlabs] + i / kSlabs * 2; };
    uint32_t uppers[kPairs] = {};
    pin<kPairs>(uppers);
    // The consumers carry a block apart, so that the tensor core has the other's work. That makes
    // a channel's rounding depend on the tile.
    int blocks_to_carry = kSpan - (p.args.batch_invariant ? 0 : feed.consumer());
    Operands in = feed.operands();
#pragma unroll 1
    do {
      Format::template start_block<kWidth>(in, acc);
      const bool arrived = feed.next_has_arrived();
      in = feed.advance();
      await_wgmmas<kWidth>(acc);
      feed.release_last();
      if (--blocks_to_carry == 0 && feed.blocks_left() > 1) {
        blocks_to_carry = kSpan;
#pragma unroll
        for (int i = 0; i < kPairs; ++i) carry(pair(i), uppers[i]);
      }
      if (!arrived) feed.await();
    } while (!feed.ended());
#pragma unroll
    for (int i = 0; i < kPairs; ++i) add<1>(pair(i), uppers[i]);
  }

 private:
  template <int kSign>
  __device__ __forceinline__ static void add(float* sums, uint32_t uppers) {
    sums[0] += kSign * __uint_as_float(uppers << 16);
    sums[1] += kSign * __uint_as_float(uppers & 0xffff0000);
    pin<2>(sums);
  }

  __device__ __forceinline__ static void carry(float* sums, uint32_t& uppers) {
    add<1>(sums, uppers);
    uppers = __byte_perm(__float_as_uint(sums[0]), __float_as_uint(sums[1]), 0x7632);
    add<-1>(sums, uppers);
  }
};

// The form of a format that leaves its whole sum in the tensor core, and so has registers for a
// larger tile. It serves the calls that ask for it, and any K up to kHarmlessK.
template <class Format, class FastLoop, int kHarmlessK = 0>
struct Fast : Format {
  static bool serves(const Problem& problem) { return problem.fast_sum || problem.k <= kHarmlessK; }

  using Loop = FastLoop;
};

}  // namespace qgemm
