// The linear layer's C interface: encode x if the format needs that, multiply, and widen the result
// if x is FP32.
#include "gemm/plan/checks.h"
#include "gemm/plan/choose.h"
#include "gemm/plan/current_gpu.h"
#include "launch.cuh"
#include "qgemm_tuning.h"
#include "quantize/encoding.h"
#include "quantize/vector.cuh"
#include "workspace.h"

namespace qgemm {
namespace {

constexpr int kThreads = 256;

__global__ void __launch_bounds__(kThreads)
    widen(const nv_bfloat16* from, float* to, int64_t count) {
  wait_for_previous_kernel();
  const int64_t i = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (i < count) to[i] = from[i];
}

void read_in_place(Gemm& gemm, const void* x) {
  gemm.a = x, gemm.a_pitch = 2 * gemm.k, gemm.a_scale = {};
  gemm.settled = false;
}

// The layer's GEMM, with its operand and its result in `memory` where they cannot be x and out.
Gemm gemm_of(const qgemm_linear_args& layer, Allocator& memory) {
  require(is_dtype(layer.x_dtype), "x_dtype must be QGEMM_BF16, QGEMM_FP16 or QGEMM_FP32");
  require(layer.max_sms >= 0, "max_sms must not be negative");
  Gemm gemm = {};
  set_weight(gemm, layer.weight);
  gemm.experts = 1, gemm.rows = layer.rows, gemm.n = layer.n, gemm.k = layer.k;
  gemm.a_dtype = gemm.out_dtype = layer.x_dtype == QGEMM_FP16 ? QGEMM_FP16 : QGEMM_BF16;
  gemm.fast_sum = layer.fast_sum, gemm.batch_invariant = layer.batch_invariant;
  check_sizes(gemm);

  const FormatTraits& format = traits_of(gemm.format);
  const bool readable = is_16_bit_operand(layer.x, layer.x_dtype, layer.k);
  if (format.weight_only() && readable) {
    read_in_place(gemm, layer.x);
  } else {
    const OperandRows rows = memory.take_rows(layer.rows, layer.k, format);
    gemm.a = rows.data, gemm.a_pitch = rows.pitch;
    gemm.a_scale = {rows.scales, 0, 1, layer.rows};  // a loader reads column-major ones fastest
    gemm.settled = true;  // the encoding waits for the caller's kernels before it lets it start
    gemm.quantized_first = readable;
  }
  gemm.a_scale_rows = 1;
  gemm.followed = layer.x_dtype == QGEMM_FP32;
  gemm.out = gemm.followed ? memory.take<nv_bfloat16>(int64_t{layer.rows} * layer.n) : layer.out;
  return gemm;
}

void run(const qgemm_linear_args& layer, const qgemm_plan& wish, void* stream) {
  check_wish(wish);
  Allocator memory(layer.workspace);
  Gemm gemm = gemm_of(layer, memory);
  if (layer.rows == 0 || layer.n == 0) return;
  require(layer.x && layer.out, "x and out are needed");
  require(
      memory.bytes() == 0 || (aligned(layer.workspace) && layer.workspace_bytes >= memory.bytes()),
      "workspace must be aligned to 16 bytes, and hold what qgemm_linear_workspace_bytes says");
  check_operands(gemm);
  const Plan plan = choose_plan({gemm, current_gpu(layer.max_sms)}, wish).plan;
  require(plan.variant, "no kernel fits this layer");

  if (gemm.quantized_first && plan.variant->activations == Activations::k16Bit)
    read_in_place(gemm, layer.x);
  if (gemm.a != layer.x) encode_rows(encoding_for(gemm, layer.x, layer.x_dtype), stream);
  plan.variant->launch(gemm, plan, stream);
  if (gemm.out == layer.out) return;
  const int64_t count = int64_t{layer.rows} * layer.n;
  launch(widen, {unsigned((count + kThreads - 1) / kThreads), kThreads}, stream,
         static_cast<const nv_bfloat16*>(gemm.out), static_cast<float*>(layer.out), count);
}

}  // namespace
}  // namespace qgemm

using namespace qgemm;

const char* qgemm_linear_workspace_bytes(const qgemm_linear_args* args, int64_t* bytes) {
  return report([&] {
    Allocator memory(nullptr);
    gemm_of(*args, memory);
    *bytes = memory.bytes();
  });
}

const char* qgemm_linear(const qgemm_linear_args* args, void* stream) {
  return report([&] { run(*args, {}, stream); });
}

const char* qgemm_linear_planned(const qgemm_linear_args* args, const qgemm_plan* wish,
                                 void* stream) {
  return report([&] { run(*args, *wish, stream); });
}
