// The two ways to sum a tile over K. A format says what to multiply, and its loop says when: the
// tensor core idles unless barriers, addresses and scales are dealt with while wgmmas run.
//
// A consumer's share of a tile is kSlabs products of 64 by kWidth.
#pragma once

#include "gemm/feed.cuh"

namespace qgemm {

// The sums stay in the tensor core, which has the other consumer's wgmmas while this one waits.
// The format has
//
//   start_block<kWidth>(in, sums)   starts the wgmmas of one block
struct SumInTensorCore {
  template <class Format, int kSlabs, int kWidth, class Feed, class Sums>
  __device__ __forceinline__ static void run(const Params&, Feed& feed, Sums& sums) {
    Operands in = feed.operands();
#pragma unroll 1
    do {
      Format::template start_block<kWidth>(in, sums);
      const bool arrived = feed.next_has_arrived();
      in = feed.advance();
      await_wgmmas<kWidth>(sums);
      feed.release_last();
      // Only now, because the loaders may be waiting for the stage just freed.
      if (!arrived) feed.await();
    } while (!feed.ended());
  }
};

// Each block's product is scaled and added in FP32. Meanwhile the tensor core works for the other
// consumer, so little but the additions may lie between one product and the next. The format has
//
//   start_product<kWidth>(in, slab, product)   starts the wgmmas of one slab's block
//   Scales<kSlabs, kWidth>(p, in)              reads a block's scales, a block ahead
//   scales.factors()                           a function of slab and element
struct SumInRegisters {
  template <class Format, int kSlabs, int kWidth, class Feed, class Sums>
  __device__ __forceinline__ static void run(const Params& p, Feed& feed, Sums& sums) {
    using Scales = typename Format::template Scales<kSlabs, kWidth>;
    Operands in = feed.operands();
    Scales scales(p, in);
#pragma unroll 1
    do {
      // The wgmmas of a second slab leave time to ask later.
      const bool arrived = kSlabs == 1 && feed.next_has_arrived();
      const auto factor = scales.factors();
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        const bool last = slab == kSlabs - 1;
        float product[1][kWidth / 2];
        Format::template start_product<kWidth>(in, slab, product);
        if (last) in = feed.advance();
        if (last && !feed.ended()) {
          if (!arrived) feed.await();
          scales = Scales(p, in);
        }
        await_wgmmas<kWidth>(product);
        if (last) feed.release_last();
#pragma unroll
        for (int i = 0; i < kWidth / 2; ++i)
          sums[slab][i] = fmaf(product[0][i], factor(slab, i), sums[slab][i]);
        pin<kWidth / 2>(sums[slab]);
      }
    } while (!feed.ended());
  }
};

}  // namespace qgemm
