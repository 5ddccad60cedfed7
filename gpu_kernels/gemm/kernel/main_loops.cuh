// The ways to accumulate a tile over K. A format says what to multiply, and its loop says when:
// the tensor core idles unless barriers, addresses and scales are dealt with while wgmmas run.
//
// A consumer's share of a tile is kSlabs products of 64 by kWidth.
#pragma once

#include "gemm/kernel/feed.cuh"

namespace qgemm {

// The accumulators stay in the tensor core, which has the other consumer's wgmmas while this one
// waits. The format has
//
//   start_block<kWidth>(in, acc)   starts the wgmmas of one block
struct AccumulateInTensorCore {
  template <class Format, int kSlabs, int kWidth, class Feed, class Accumulators>
  __device__ __forceinline__ static void run(const Params&, Feed& feed, Accumulators& acc) {
    Operands in = feed.operands();
#pragma unroll 1
    do {
      Format::template start_block<kWidth>(in, acc);
      const bool arrived = feed.next_has_arrived();
      in = feed.advance();
      await_wgmmas<kWidth>(acc);
      feed.release_last();
      // The wait comes after the release, because the loaders may need the stage just freed.
      if (!arrived) feed.await();
    } while (!feed.ended());
  }
};

// The part of a loop over slabs that runs while a slab's wgmmas do. It takes from shared memory
// whatever the next slab's need in registers, and calls `read_block` if that is in the next stage.
template <class Format, class Feed, class Packed, class ReadBlock>
__device__ __forceinline__ void read_ahead(Feed& feed, Operands& in, int next_slab, bool arrived,
                                           Packed& packed, ReadBlock read_block) {
  if (next_slab > 0) {
    packed = Format::read_slab(in, next_slab);
    return;
  }
  in = feed.advance();
  if (feed.ended()) return;
  if (!arrived) feed.await();
  read_block();
  packed = Format::read_slab(in, 0);
}

// Asking whether the next stage is full takes a while. With one slab the question must be early;
// with two, the second slab's wgmmas hide an ordinary wait.
template <int kSlabs, class Feed>
__device__ __forceinline__ bool ask_early(const Feed& feed) {
  return kSlabs == 1 && feed.next_has_arrived();
}

// The accumulators stay in the tensor core, but the weights pass through registers, which have room
// for one slab's. The format has
//
//   read_slab(in, slab)                                    reads a slab's packed weights
//   start_product<kWidth>(in, slab, packed, sum, adding)   decodes them and starts their wgmmas
struct DecodeIntoTensorCore {
  template <class Format, int kSlabs, int kWidth, class Feed, class Accumulators>
  __device__ __forceinline__ static void run(const Params&, Feed& feed, Accumulators& acc) {
    Operands in = feed.operands();
    auto packed = Format::read_slab(in, 0);
#pragma unroll 1
    do {
      const bool arrived = ask_early<kSlabs>(feed);
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        Format::template start_product<kWidth>(in, slab, packed, acc[slab], true);
        read_ahead<Format>(feed, in, (slab + 1) % kSlabs, arrived, packed, [] {});
        await_wgmmas<kWidth>(acc[slab]);
      }
      feed.release_last();
    } while (!feed.ended());
  }
};

// The same for 16-bit wgmmas, whose weights fill twice the registers. While one line of K is
// multiplied, the next is decoded and the one after that is read. The format has
//
//   read_line(in, slab, line)       reads a slab's packed weights for one line of K
//   decode(packed, fragments)       makes operand A of them
struct DecodeBesideTensorCore {
  template <class Format, int kSlabs, int kWidth, class Feed, class Accumulators>
  __device__ __forceinline__ static void run(const Params&, Feed& feed, Accumulators& acc) {
    Operands in = feed.operands();
    typename Format::Packed packed[] = {Format::read_line(in, 0, 0), Format::read_line(in, 0, 1)};
    Fragments fragments[2];
    Format::decode(packed[0], fragments[0]);
#pragma unroll 1
    do {
      const bool arrived = ask_early<kSlabs>(feed);
      const SharedMatrix tokens = in.token_rows;
#pragma unroll
      for (int i = 0; i < 2 * kSlabs; ++i) {
        const int slab = i / 2, line = i % 2, next_slab = (slab + 1) % kSlabs;
        start_decoded_product<typename Format::Mma, kWidth>(
            fragments[line], tokens + line * in.token_line_step, acc[slab], true);
        if (next_slab == 0 && line == 0) {
          in = feed.advance();
          if (!arrived && !feed.ended()) feed.await();
        }
        if (next_slab > 0 || !feed.ended()) packed[line] = Format::read_line(in, next_slab, line);
        if (i > 0) cute::warpgroup_wait<1>();
        Format::decode(packed[1 - line], fragments[1 - line]);
      }
      // With a wgmma in flight here, ptxas would set its registers aside for the whole kernel.
      await_wgmmas<kWidth>(acc);
      feed.release_last();
    } while (!feed.ended());
  }
};

template <class Accumulators, int kSize, class Factor>
__device__ __forceinline__ void add_scaled(Accumulators& acc, int slab,
                                           const float (&product)[kSize], const Factor& factor) {
#pragma unroll
  for (int i = 0; i < kSize; ++i) acc[slab][i] = fmaf(product[i], factor(slab, i), acc[slab][i]);
  pin<kSize>(acc[slab]);
}

// Each block's product is scaled and added in FP32. Meanwhile the tensor core works for the other
// consumer, so little but the additions may lie between one product and the next. The format has
// read_slab and start_product as above, and
//
//   Scales<kSlabs, kWidth>(p, in)   reads a block's scales
//   scales.factors()                a function of slab and element
struct AccumulateInRegisters {
  template <class Format, int kSlabs, int kWidth, class Feed, class Accumulators>
  __device__ __forceinline__ static void run(const Params& p, Feed& feed, Accumulators& acc) {
    using Scales = typename Format::template Scales<kSlabs, kWidth>;
    Operands in = feed.operands();
    Scales scales(p, in);
    auto packed = Format::read_slab(in, 0);
#pragma unroll 1
    do {
      const bool arrived = ask_early<kSlabs>(feed);
      const auto factor = scales.factors();
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        float product[kWidth / 2];
        Format::template start_product<kWidth>(in, slab, packed, product);
        read_ahead<Format>(feed, in, (slab + 1) % kSlabs, arrived, packed,
                           [&] { scales = Scales(p, in); });
        await_wgmmas<kWidth>(product);
        if (slab == kSlabs - 1) feed.release_last();
        add_scaled(acc, slab, product, factor);
      }
    } while (!feed.ended());
  }
};

}  // namespace qgemm
