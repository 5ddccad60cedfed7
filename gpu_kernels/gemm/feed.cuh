// A consumer's way through the stages of one tile.
#pragma once

#include "gemm/ring.cuh"
#include "gemm/split_k.cuh"
#include "gemm/wgmma.cuh"

namespace qgemm {

// A consumer warpgroup's view of one stage.
struct Operands {
  const uint8_t* weights;                // its weight block
  const float* scales;                   // what the format's ScaleLoader wrote
  SharedMatrix weight_rows, token_rows;  // its weight block and its tokens, for wgmma
  int weight_block;                      // which of the stage's is its own
  int first_slab;                        // of the block's two
  int first_token;                       // of the tile's
  int k_block;
  int fragment_row;  // fragment_row(), held in a register
};

template <class Tile>
class Feed {
 public:
  // The tile's first stage is full.
  __device__ Feed(const Params& p, Ring& stages, int rows, int consumer)
      : stages_(stages),
        blocks_(own_blocks(p)),
        channel_(Tile::first_channel(consumer)),
        // A consumer whose tokens lie past the tile keeps step on the first ones.
        token_(Tile::first_token(consumer) < rows ? Tile::first_token(consumer) : 0),
        // The shuffle hides the row's origin, or the compiler would work it out again in every
        // step.
        row_(__shfl_sync(~0u, fragment_row(), lane())) {}

  __device__ Operands operands() const {
    const uint8_t* stage = stages_.buffer();
    const uint8_t* weights = stage + channel_ / kBlockN * Tile::Format::kBlockBytes;
    return {weights,
            reinterpret_cast<const float*>(stage + Tile::kScalesOffset),
            SharedMatrix(weights),
            SharedMatrix(stage + Tile::kTokensOffset + token_ * kRowBytes),
            int(channel_ / kBlockN),
            int(channel_ % kBlockN / kSlab),
            token_,
            blocks_.begin,
            row_};
  }

  // Moves to the next stage, which may not be full yet.
  __device__ Operands advance() {
    last_ = stages_.index();
    stages_.advance(), ++blocks_.begin;
    Operands next = operands();
    next.weight_rows.pin(), next.token_rows.pin();
    return next;
  }

  // Frees the stage that advance left.
  __device__ void release_last() const { stages_.release(last_); }

  __device__ bool ended() const { return blocks_.begin == blocks_.end; }

  // Whether the next stage needs no waiting for. The answer takes a while, so ask early.
  __device__ bool next_has_arrived() const {
    Ring next = stages_;
    next.advance();
    return next.is_full() | (blocks_.begin + 1 == blocks_.end);
  }

  __device__ void await() const { stages_.await_full(); }

 private:
  Ring& stages_;
  BlockRange blocks_;  // those that are left
  int last_ = 0;
  const unsigned channel_;
  const int token_, row_;
};

}  // namespace qgemm
