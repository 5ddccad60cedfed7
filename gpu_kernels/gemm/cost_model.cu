#include <algorithm>
#include <cmath>
#include "gemm/plan.h"
namespace qgemm {
Plan choose_plan(const qgemm_matmul_args& args, const Variants& variants, int sms) {
  const int rows = typical_rows(args);
  const Variant& v = rows <= 32 ? variants.front() : variants.back();
  const int tile_rows = rows <= 32 ? 32 : v.max_rows;
  const int tiles =
      std::min(args.experts, args.rows) * ceil_div(rows, tile_rows) * ceil_div(args.n, v.channels);
  for (int s = args.batch_invariant ? 1
                                    : std::min({kMaxSplits, sms / tiles, ceil_div(args.k, 256)});
       s > 1; --s) {
    Plan p = make_plan(args, v, tile_rows, s, 1, sms);
    if (p.stages) return p;
  }
  return make_plan(args, v, tile_rows, 1, v.ctas_per_sm, sms);
}
}  // namespace qgemm
