// The GEMM's C interface: check the arguments, choose a plan, launch.
#include <algorithm>

#include "gemm/plan.h"
#include "gemm/row_runs.h"
#include "launch.cuh"

namespace qgemm {
namespace {

constexpr int64_t kMaxOutputs = int64_t{1} << 36;  // keeps the scheduler's tile counts in 32 bits

const Variants& variants_of(const qgemm_matmul_args& args) {
  switch (args.format) {
    case QGEMM_SPARSE_FP8:
      return sparse_fp8_variants();
    case QGEMM_FP8:
      return args.promote ? promoted_fp8_variants() : fp8_variants();
    case QGEMM_BLOCK_FP8:
      return block_fp8_variants();
    case QGEMM_W4A8:
      return w4a8_variants();
    case QGEMM_W4A8_SGLANG:
      return w4a8_sglang_variants();
  }
  throw std::invalid_argument("format is not a qgemm_format");
}

std::vector<const Variant*> all_variants() {
  std::vector<const Variant*> all;
  for (auto list : {sparse_fp8_variants, fp8_variants, promoted_fp8_variants, block_fp8_variants,
                    w4a8_variants, w4a8_sglang_variants}) {
    for (const Variant& variant : list()) all.push_back(&variant);
  }
  return all;
}

void check_sizes(const qgemm_matmul_args& args) {
  require(args.experts > 0 && args.experts <= QGEMM_MAX_EXPERTS, "experts must be 1 to 2^16");
  require(args.rows >= 0 && args.rows <= QGEMM_MAX_ROWS, "rows must be 0 to 2^26");
  require(args.n >= 0 && args.n <= QGEMM_MAX_CHANNELS, "n must be 0 to 2^20");
  require(args.k > 0 && args.k <= QGEMM_MAX_CHANNELS, "k must be 1 to 2^20");
  require(int64_t{args.rows} * args.n <= kMaxOutputs, "rows times n must be at most 2^36");
  require(args.grouping >= QGEMM_DENSE && args.grouping <= QGEMM_ROW_INDEX,
          "grouping is not a qgemm_grouping");
  require(args.grouping != QGEMM_DENSE || args.experts == 1, "a dense GEMM has one expert");
  require(args.grouping != QGEMM_MASKED || args.rows % args.experts == 0,
          "masked rows must be experts times a capacity");
  require(args.format != QGEMM_W4A8_SGLANG || (args.n % 8 == 0 && args.k % kBlock == 0),
          "SGLang's int4 layout needs n to be a multiple of 8, and k of 128");
}

bool aligned(const void* data, int64_t pitch = 0) {
  return data && (reinterpret_cast<uintptr_t>(data) | pitch) % QGEMM_ALIGNMENT == 0;
}

void check_operands(const qgemm_matmul_args& args) {
  const bool row_major = args.format == QGEMM_FP8 || args.format == QGEMM_BLOCK_FP8;
  const bool int4 = args.format == QGEMM_W4A8 || args.format == QGEMM_W4A8_SGLANG;
  require(aligned(args.a, args.a_pitch) && args.a_pitch >= args.k,
          "a and a_pitch must be aligned to 16 bytes, with a_pitch at least k");
  require(row_major ? aligned(args.w, args.w_pitch) && args.w_pitch >= args.k : aligned(args.w),
          "w and w_pitch must be aligned to 16 bytes, with w_pitch at least k");
  require(args.format != QGEMM_SPARSE_FP8 || aligned(args.w_meta),
          "sparse weights need w_meta, aligned to 16 bytes");
  require(int4 ? aligned(args.w_scale.data) : args.w_scale.data != nullptr,
          "w_scale is needed, and for int4 weights must be aligned to 16 bytes");
  require(
      args.w_scale_dtype == QGEMM_FP32 ? args.format != QGEMM_W4A8_SGLANG
                                       : args.w_scale_dtype == QGEMM_BF16 && int4,
      "w_scale must be float32 for FP8 weights, bfloat16 in SGLang's layout, or either for int4");
  require(args.format != QGEMM_BLOCK_FP8 || args.a_scale.data, "block FP8 needs a_scale");
  require(args.a_scale.row_stride == static_cast<int32_t>(args.a_scale.row_stride),
          "a_scale's row stride must fit in 32 bits");
  require(args.grouping == QGEMM_DENSE || args.groups, "this grouping needs groups");
  require(args.grouping != QGEMM_SPANS || args.span_sizes, "spans need span_sizes");
  require(args.grouping != QGEMM_ROW_INDEX || args.workspace, "a row index needs a workspace");
  require(args.out && (args.out_dtype == QGEMM_BF16 || args.out_dtype == QGEMM_FP16),
          "out must be bfloat16 or float16");
}

}  // namespace
}  // namespace qgemm

using namespace qgemm;

const char* qgemm_matmul(const qgemm_matmul_args* args, void* stream) {
  return report([&] {
    check_sizes(*args);
    if (args->rows == 0 || args->n == 0) return;
    check_operands(*args);
    require_hopper();  // before anything that would fail less clearly
    const Plan plan = choose_plan(*args, variants_of(*args), multiprocessor_count());
    if (args->grouping == QGEMM_ROW_INDEX) {
      find_row_runs(args->groups, args->rows, args->workspace, stream);
    }
    plan.variant->launch(*args, plan, stream);
  });
}

const char* qgemm_variant_name(int32_t variant) {
  const std::vector<const Variant*> all = all_variants();
  return variant >= 0 && variant < static_cast<int>(all.size()) ? all[variant]->name : nullptr;
}

int32_t qgemm_choose_variant(const qgemm_matmul_args* args, int32_t multiprocessors,
                             int32_t* splits) {
  int32_t index = -1;
  report([&] {
    check_sizes(*args);
    if (args->rows == 0 || args->n == 0) return;
    const Plan plan = choose_plan(*args, variants_of(*args), multiprocessors);
    const std::vector<const Variant*> all = all_variants();
    index = std::find(all.begin(), all.end(), plan.variant) - all.begin();
    *splits = plan.splits;
  });
  return index;
}
