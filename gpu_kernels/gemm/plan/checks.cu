#include "formats/table.h"
#include "gemm/plan/checks.h"
#include "status.h"

namespace qgemm {
namespace {

constexpr int64_t kMaxOutputs = int64_t{1} << 36;  // keeps the scheduler's tile counts in 32 bits

}  // namespace

void check_weight(const qgemm_projection& weight, int n, int k) {
  const FormatTraits& traits = traits_of(weight.format);
  require(
      traits.strided ? aligned(weight.w, weight.w_pitch) && weight.w_pitch >= k : aligned(weight.w),
      "w and w_pitch must be aligned to 16 bytes, with w_pitch at least k");
  require(traits.sizes(n, k).meta_words == 0 || aligned(weight.w_meta),
          "sparse weights need w_meta, aligned to 16 bytes");
  // TMA brings the scales of groups, along with the values.
  require(traits.scale_of == ScaleOf::kGroupOfChannel ? aligned(weight.w_scale.data)
                                                      : weight.w_scale.data != nullptr,
          "w_scale is needed, and for integer weights must be aligned to 16 bytes");
  require(traits.takes_scales(weight.w_scale_dtype),
          "w_scale must have a dtype that its format takes: see qgemm_format");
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
  require(args.format >= 0 && args.format < kFormatCount, "format is not a qgemm_format");
  const FormatTraits& traits = traits_of(args.format);
  require(!traits.weight_only() || args.a_dtype == QGEMM_BF16 || args.a_dtype == QGEMM_FP16,
          "a_dtype must be bfloat16 or float16 for a weight-only format");
  if (args.n % traits.n_multiple || args.k % traits.k_multiple) {
    throw std::invalid_argument(std::string(traits.name) + " needs n to be a multiple of " +
                                std::to_string(traits.n_multiple) + ", and k of " +
                                std::to_string(traits.k_multiple));
  }
}

void check_operands(const qgemm_matmul_args& args) {
  require(aligned(args.a, args.a_pitch) &&
              args.a_pitch >= args.k * traits_of(args.format).activation_bytes(),
          "a and a_pitch must be aligned to 16 bytes, with a_pitch at least k values");
  check_weight({args.format, args.w, args.w_pitch, args.w_meta, args.w_scale, args.w_scale_dtype},
               args.n, args.k);
  require(!traits_of(args.format).block_scales() || args.a_scale.data, "block FP8 needs a_scale");
  require(has_short_rows(args.a_scale), "a_scale's row stride must fit in 32 bits");
  require(args.grouping == QGEMM_DENSE || args.groups, "this grouping needs groups");
  require(args.grouping != QGEMM_SPANS || args.span_sizes, "spans need span_sizes");
  require(args.grouping != QGEMM_ROW_INDEX || args.workspace, "a row index needs a workspace");
  require(args.out && (args.out_dtype == QGEMM_BF16 || args.out_dtype == QGEMM_FP16),
          "out must be bfloat16 or float16");
}

void check_wish(const qgemm_plan& wish) {
  require(wish.row_spacing >= 0 && wish.splits >= 0 && wish.max_sms >= 0,
          "row_spacing, splits and max_sms must not be negative");
}

}  // namespace qgemm
