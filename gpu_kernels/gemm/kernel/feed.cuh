// A consumer's way through the stages of one tile.
#pragma once

#include "gemm/kernel/ring.cuh"
#include "gemm/kernel/split_k.cuh"
#include "gemm/kernel/turns.cuh"
#include "gemm/kernel/wgmma.cuh"

namespace qgemm {

// A consumer warpgroup's view of one stage.
struct Operands {
  const uint8_t* weights;                // its first weight block
  const uint8_t* table;                  // the format's Table
  const float* scales;                   // what the format's ScaleLoader wrote
  const float* token_scales;             // of this K block, for formats that have such
  SharedMatrix weight_rows, token_rows;  // its first weight block and its tokens, for wgmma
  int token_line_step;                   // bytes from a token's first line to its second
  qgemm_dtype scale_dtype;               // of w_scale
  int weight_block;                      // which of the stage's that is
  int first_slab;                        // of the block's two
  int block_step;                        // bytes from one slab's weight block to the next one's
  int first_token;                       // of the tile's
  int k_block;
  int fragment_row;  // fragment_row(), held in a register

  // A consumer's slab is one half of the weight block that lies so many bytes after its first.
  __device__ int offset(int slab) const { return slab * block_step; }
  __device__ int half(int slab) const { return block_step ? first_slab : first_slab + slab; }

  // Element `index` of an array that starts at `first_byte` of the slab's weight block.
  template <class T>
  __device__ T read(int slab, int first_byte, int index) const {
    return reinterpret_cast<const T*>(weights + offset(slab) + first_byte)[index];
  }

  __device__ static int thread() { return warpgroup_thread(); }
};

template <class Tile>
class Feed {
 public:
  // The tile's first stage is full.
  __device__ Feed(const Params& p, Tile& shared, Ring& stages, int rows, int consumer)
      : p_(p),
        shared_(shared),
        stages_(stages),
        blocks_(own_blocks(p)),
        channel_(Tile::first_channel(consumer)),
        // A consumer whose tokens lie past the tile keeps step on the first ones.
        token_(Tile::first_token(consumer) < rows ? Tile::first_token(consumer) : 0),
        // Without the shuffle, the compiler would work the row out again in every step.
        row_(__shfl_sync(~0u, fragment_row(), lane())),
        consumer_(consumer) {}

  __device__ Operands operands() const {
    using Format = typename Tile::Format;
    const uint8_t* stage = stages_.buffer();
    const uint8_t* weights = stage + channel_ / Format::kBlockChannels * Format::kBlockBytes;
    return {weights,
            reinterpret_cast<const uint8_t*>(static_cast<const typename Format::Table*>(&shared_)),
            reinterpret_cast<const float*>(stage + Tile::kScalesOffset),
            Tile::Tokens::block_scales(shared_, stage, blocks_.begin),
            SharedMatrix(weights),
            SharedMatrix(Tile::Tokens::block(shared_, stage, blocks_.begin) + token_ * kLineBytes),
            Tile::Tokens::line_step(p_),
            p_.args.w_scale_dtype,
            int(channel_ / kBlockN),
            int(channel_ % kBlockN / kSlab),
            Tile::kSlabsAcrossBlocks ? Format::kBlockBytes : 0,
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

  // Frees the stage that advance left, if there is one.
  __device__ void release_last(bool any = true) const { stages_.release(last_, any); }

  // For a loop to call as soon as it can spare the tensor core.
  __device__ void pass_turn() const { qgemm::pass_turn(shared_, stages_.position(), consumer_); }

  __device__ int consumer() const { return consumer_; }
  __device__ int blocks_left() const { return blocks_.end - blocks_.begin; }
  __device__ bool ended() const { return blocks_.begin == blocks_.end; }

  // Whether the next stage needs no waiting for. The answer takes a while, so ask early.
  __device__ bool next_has_arrived() const {
    Ring next = stages_;
    next.advance();
    return next.is_full() | (blocks_.begin + 1 == blocks_.end);
  }

  __device__ void await() const { stages_.await_full(); }

 private:
  const Params& p_;
  Tile& shared_;
  Ring& stages_;
  BlockRange blocks_;  // those that are left
  int last_ = 0;
  const unsigned channel_;
  const int token_, row_, consumer_;
};

}  // namespace qgemm
