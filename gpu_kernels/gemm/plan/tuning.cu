// The GEMM's share of qgemm_tuning.h.
#include <algorithm>

#include "gemm/plan/checks.h"
#include "gemm/plan/choose.h"
#include "gemm/plan/cost_model.h"
#include "gemm/plan/variants.h"
#include "status.h"

using namespace qgemm;

namespace {

Problem problem_of(const qgemm_matmul_args& args, bool as_layer, const Gpu& gpu) {
  check_sizes(args);
  require(args.rows > 0 && args.n > 0, "an empty GEMM has no plan");
  require(gpu.multiprocessors > 0, "multiprocessors must be positive");
  require(!as_layer || args.grouping == QGEMM_DENSE, "a layer's GEMM is dense");
  Gemm gemm = {args};
  gemm.settled = gemm.quantized_first = as_layer && !traits_of(args.format).weight_only();
  return {gemm, gpu};
}

}  // namespace

const char* qgemm_list_plans(const qgemm_matmul_args* args, int32_t as_layer,
                             int32_t multiprocessors, qgemm_plan* plans, int32_t* count) {
  return report([&] {
    const std::vector<TimedPlan> ranked =
        rank_plans(problem_of(*args, as_layer, {multiprocessors}));
    *count = std::clamp<int>(*count, 0, ranked.size());
    for (int i = 0; i < *count; ++i) {
      const Plan& plan = ranked[i].plan;
      plans[i] = {plan.variant->name.c_str(), plan.row_spacing, plan.splits};
    }
  });
}

const char* qgemm_fitted_costs(const char* variant, qgemm_machine_cost* machine,
                               qgemm_variant_cost* block) {
  return report([&] { *block = variant_named(variant).cost, *machine = kMachineCost; });
}

const char* qgemm_estimate(const qgemm_matmul_args* args, int32_t as_layer, int32_t multiprocessors,
                           const qgemm_plan* wish, const qgemm_machine_cost* machine,
                           const qgemm_variant_cost* block, double* nanoseconds) {
  return report([&] {
    const Problem problem = problem_of(*args, as_layer, {multiprocessors, wish->max_sms});
    check_wish(*wish);
    Plan plan = choose_plan(problem, *wish).plan;
    require(plan.variant, "no kernel fits this problem and plan");
    Variant variant = *plan.variant;
    variant.cost = *block;
    plan.variant = &variant;
    *nanoseconds = estimate(problem, guess_workload(problem), plan, *machine);
  });
}
