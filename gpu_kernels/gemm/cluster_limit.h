// The largest cluster that the current GPU runs. A small MIG slice may allow fewer than kMaxSplits.
#pragma once

namespace qgemm {

// In CTAs that each fill an SM. The driver is asked once for each GPU.
int cluster_limit();

}  // namespace qgemm
