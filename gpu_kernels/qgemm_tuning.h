// What the benchmarks and the tests need in order to look into plans. Unlike the other headers,
// this one changes with the kernels. Only the functions that take a stream need a GPU.
#pragma once

#include "qgemm_linear.h"
#include "qgemm_moe.h"

#ifdef __cplusplus
extern "C" {
#endif

// The plans that the cost model weighs for these sizes on `multiprocessors` SMs, fastest first.
// `count` is the room in `plans` before the call, and the number written after it. With
// `as_layer`, the GEMM is that of qgemm_linear for an aligned x of a_dtype.
const char* qgemm_list_plans(const qgemm_matmul_args* args, int32_t as_layer,
                             int32_t multiprocessors, qgemm_plan* plans, int32_t* count);

// The limit on SMs is that of `args`.
const char* qgemm_linear_planned(const qgemm_linear_args* args, const qgemm_plan* plan,
                                 void* stream);

// The cost model's constants. Times are in nanoseconds, and rates in bytes a nanosecond.
typedef struct {
  // Of the GPU.
  double memory_rate, memory_rate_of_sm, l2_rate;
  double reread_share;  // of the weights, read again for each further row tile
  double load_latency;
  double send_row;  // a row of 128 channels, to another CTA
  double cluster_start, cluster_member;
  double empty_wave;  // of clusters that find no tile
  // Saved if the next launch starts early.
  double overlap_on_idle_sms, overlap_on_shared_sms, overlap_in_last_wave;
  double crowding;  // of SMs by CTAs that could each have had their own
  // The kernel for few rows saves the first, and a warp of it waits the second for its loads.
  double set_up, round_trip;
  // What a layer's quantizer adds. It adds the other two before the kernel for few rows, which has
  // nothing to hide the late rows behind.
  double quantizer, late_quantizer, late_row;
} qgemm_machine_cost;

// Of one variant. Each pair is a time, and more for each token.
typedef struct {
  double block, block_row;    // a K block's share of the SM's throughput
  double serial, serial_row;  // the least that a consumer takes for a K block
  double tile, tile_row;      // once a tile: its start and its epilogue
} qgemm_variant_cost;

// The constants that the library uses for a variant.
const char* qgemm_fitted_costs(const char* variant, qgemm_machine_cost* machine,
                               qgemm_variant_cost* block);

// The time of a plan from qgemm_list_plans under other constants, less what every launch costs.
const char* qgemm_estimate(const qgemm_matmul_args* args, int32_t as_layer, int32_t multiprocessors,
                           const qgemm_plan* plan, const qgemm_machine_cost* machine,
                           const qgemm_variant_cost* block, double* nanoseconds);

typedef enum { QGEMM_CHOOSE, QGEMM_ALWAYS, QGEMM_NEVER } qgemm_choice;

// How a block is run. QGEMM_ALWAYS is an error where the sizes or formats do not allow the step.
typedef struct {
  qgemm_choice by_slot;          // each GEMM reads the ids, and quantizes its own rows
  qgemm_choice gather_in_loads;  // the first GEMM reads tokens where they lie, not sorted copies
  qgemm_choice gated_epilogue;   // the first GEMM applies the activation
  qgemm_plan gate_up, down;
} qgemm_moe_plan;

// Fills in what `plan` leaves open, as qgemm_moe would on `multiprocessors` SMs.
const char* qgemm_moe_complete_plan(const qgemm_moe_args* args, int32_t multiprocessors,
                                    qgemm_moe_plan* plan);

const char* qgemm_moe_planned(const qgemm_moe_args* args, const qgemm_moe_plan* plan, void* stream);

#ifdef __cplusplus
}
#endif
