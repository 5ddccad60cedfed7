// The GEMM's C interface: check the arguments, choose a plan, launch.
#include "gemm/plan/checks.h"
#include "gemm/plan/choose.h"
#include "gemm/plan/current_gpu.h"
#include "gemm/plan/variants.h"
#include "gemm/tokens/row_runs.h"
#include "gemm/tokens/scale_columns.h"
#include "status.h"

using namespace qgemm;

const char* qgemm_matmul_planned(const qgemm_matmul_args* args, const qgemm_plan* wish,
                                 void* stream) {
  return report([&] {
    check_sizes(*args);
    check_wish(*wish);
    if (args->rows == 0 || args->n == 0) return;
    check_operands(*args);
    Gemm gemm = {*args};
    const Plan plan = choose_plan({gemm, current_gpu(wish->max_sms)}, *wish).plan;
    require(plan.variant, "no kernel fits this problem and plan");
    if (args->grouping == QGEMM_ROW_INDEX) {
      find_row_runs(args->groups, args->rows, args->workspace, stream);
    }
    if (wish->scratch && scale_column_bytes(gemm) > 0)
      gemm.a_scale = make_scale_columns(gemm, static_cast<float*>(wish->scratch), stream);
    plan.variant->launch(gemm, plan, stream);
  });
}

const char* qgemm_matmul(const qgemm_matmul_args* args, void* stream) {
  const qgemm_plan any = {};
  return qgemm_matmul_planned(args, &any, stream);
}

int64_t qgemm_scratch_bytes(const qgemm_matmul_args* args) {
  // The GEMM itself will say what is wrong with the sizes.
  return report([&] { check_sizes(*args); }) ? 0 : scale_column_bytes(*args);
}

const char* qgemm_variant_name(int32_t variant) {
  const auto& all = all_variants();
  return variant >= 0 && variant < static_cast<int>(all.size()) ? all[variant]->name.c_str()
                                                                : nullptr;
}
