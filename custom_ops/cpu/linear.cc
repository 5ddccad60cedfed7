#include "cpu/linear.h"

#include "cpu/matmul.h"
#include "cpu/operand.h"
#include "cpu/parallel.h"

namespace qgemm::cpu {

void linear(const qgemm_linear_args& args) {
  Operand operand(args.weight, args.rows, args.k, args.x_dtype);
  parallel_for(args.rows, 4 * args.k, [&](int64_t row) {
    operand.set_row(row, false,
                    [&](int64_t i) { return load_float(args.x, args.x_dtype, row * args.k + i); });
  });
  const bool widens = args.x_dtype == QGEMM_FP32;
  std::vector<uint16_t> rounded(widens ? int64_t{args.rows} * args.n : 0);
  qgemm_matmul_args gemm = operand.gemm();
  gemm.experts = 1, gemm.n = args.n;
  gemm.out = widens ? rounded.data() : args.out;
  gemm.out_dtype = widens ? QGEMM_BF16 : args.x_dtype;
  matmul(gemm);
  std::transform(rounded.begin(), rounded.end(), static_cast<float*>(args.out), from_bf16);
}

}  // namespace qgemm::cpu
