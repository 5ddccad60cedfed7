// The GEMM's C interface: pointers, sizes and a stream. docs/layouts.md has the byte layouts.
//
// A call enqueues work on `stream` (a cudaStream_t of the current device) and returns. It never
// synchronizes or allocates on the GPU, and no call depends on an earlier one, so it is safe in a
// CUDA graph and from any thread. It returns NULL, or a message that lasts until the thread's next
// call. Its first kernel may start early, and waits; the kernel after it never starts early.
#pragma once

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

enum {
  QGEMM_MAX_EXPERTS = 1 << 16,
  QGEMM_MAX_CHANNELS = 1 << 20,  // N and K
  QGEMM_MAX_ROWS = 1 << 26,
  QGEMM_ALIGNMENT = 16,  // bytes; of activations, weights, metadata, groups' scales and row pitches
};

typedef enum { QGEMM_BF16, QGEMM_FP16, QGEMM_FP32 } qgemm_dtype;

// T(x) is ceil(x / 128).
typedef enum {
  // w [E, T(N), T(K), 128, 64], w_meta [E, T(N), T(K), 512], w_scale [E, 128 T(N)] interleaved.
  QGEMM_SPARSE_FP8,
  // w [E, N, w_pitch]; w_scale by expert and channel.
  QGEMM_FP8,
  // w [E, N, w_pitch]; w_scale by expert, block of 128 channels and block of 128 along K.
  QGEMM_BLOCK_FP8,
  // w [E, T(N), T(K), 8192] in fragment order, w_scale [E, T(N), T(K), 128] in bf16 or fp32.
  QGEMM_W4A8,
  // w [E, N, K / 2], w_scale bf16 [E, K / 128 / p, N p], p = K % 512 ? 1 : 4. 8 | N and 128 | K.
  QGEMM_W4A8_SGLANG,
  // w [E, T(N), T(K), 8448] in fragment order with its exponents, w_scale [E, 128 T(N)].
  QGEMM_MXFP4,

  // The weight-only formats take 16-bit activations. The integer ones have G groups in a block:
  // w [E, T(N), T(K), bytes] with its zero points, w_scale [E, T(N), T(K), 128 G] of any dtype.
  QGEMM_W4A16,      // G = 1; 8256 bytes
  QGEMM_W4A16_G64,  // G = 2; 8320 bytes
  QGEMM_W4A16_G32,  // G = 4; 8448 bytes
  QGEMM_W8A16,      // G = 1; 16512 bytes
  // w [E, T(N), T(K), 9216] with its e4m3 scales, w_scale [E, 128 T(N)].
  QGEMM_NVFP4,
} qgemm_format;

// Which rows expert e multiplies. `groups` is read on the device and clamped to the buffers.
typedef enum {
  QGEMM_DENSE,      // all of them; one expert
  QGEMM_OFFSETS,    // groups[e] to groups[e + 1]
  QGEMM_MASKED,     // groups[e] rows from e * capacity, where capacity is rows / experts
  QGEMM_SPANS,      // span_sizes[3 e + 1] rows from groups[e]
  QGEMM_ROW_INDEX,  // each row r with groups[r] == e; any other value marks padding
} qgemm_grouping;

// Element (expert, row, K block) of an array of scales. A stride counts elements; 0 broadcasts.
typedef struct {
  const void* data;
  int64_t expert_stride, row_stride, block_stride;
} qgemm_scales;

typedef struct {
  qgemm_format format;
  qgemm_grouping grouping;
  int32_t experts, rows, n, k;
  int32_t expected_rows;  // a hint: the rows that one expert really has, or 0

  const void* a;    // rows of FP8, or for a weight-only format of a_dtype; none is read past K
  int64_t a_pitch;  // in bytes
  // Float32, or NULL for ones. QGEMM_MASKED counts rows from the expert's first one; the other
  // groupings count from row 0 and ignore expert_stride. Only QGEMM_BLOCK_FP8 has K blocks.
  qgemm_scales a_scale;
  int32_t a_scale_rows;  // rows that share a scale: 1, or 128 with QGEMM_BLOCK_FP8

  const void* w;
  int64_t w_pitch;
  const void* w_meta;
  qgemm_scales w_scale;  // the strides matter to QGEMM_FP8 and QGEMM_BLOCK_FP8
  qgemm_dtype w_scale_dtype;

  const int32_t* groups;
  const int32_t* span_sizes;
  int32_t* workspace;  // QGEMM_ROW_INDEX: rows + 2 values of scratch

  const void* bias;  // NULL, or element (e, n) at e * bias_expert_stride + n
  int64_t bias_expert_stride;
  qgemm_dtype bias_dtype;

  void* out;  // [rows, n], bf16 or fp16; rows of no expert are left as they are
  qgemm_dtype out_dtype;

  // The whole sum may stay in the FP8 tensor core, which truncates: terms of one sign lose 1% for
  // each 700 or so. It has no effect with batch_invariant.
  int32_t fast_sum;
  int32_t batch_invariant;  // a row's result must not depend on the other rows
  qgemm_dtype a_dtype;      // bf16 or fp16; only the weight-only formats read it
} qgemm_matmul_args;

// A weight with its bias, for the calls that hold GEMMs. The members are those above.
typedef struct {
  qgemm_format format;
  const void* w;
  int64_t w_pitch;
  const void* w_meta;
  qgemm_scales w_scale;
  qgemm_dtype w_scale_dtype;

  const void* bias;
  int64_t bias_expert_stride;
  qgemm_dtype bias_dtype;
} qgemm_projection;

const char* qgemm_matmul(const qgemm_matmul_args* args, void* stream);

// How a GEMM is run. A member that is zero is left to the cost model.
typedef struct {
  const char* variant;  // a name from qgemm_variant_name
  int32_t row_spacing;  // a group is cut into a row tile for every so many of its rows
  int32_t splits;       // the CTAs that share a tile's K
  int32_t max_sms;      // the SMs that the GEMM may occupy; the rest stay free for other streams
  void* scratch;  // NULL, or as much device memory as qgemm_scratch_bytes says, aligned to 4 bytes
} qgemm_plan;

// The scratch that would make this GEMM faster, with the same result. It is 0 unless a large GEMM
// has row-major block scales, which are then transposed first. Follows no pointer and needs no GPU.
int64_t qgemm_scratch_bytes(const qgemm_matmul_args* args);

// qgemm_matmul, by the fastest plan that agrees with `plan`. It is an error if there is none.
const char* qgemm_matmul_planned(const qgemm_matmul_args* args, const qgemm_plan* plan,
                                 void* stream);

// The compiled kernels, by index: a name, or NULL past the last.
const char* qgemm_variant_name(int32_t variant);

#ifdef __cplusplus
}
#endif
