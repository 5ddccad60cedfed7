// Written by benchmarks/fit_costs.py, from timed plans.
#include "gemm/plan/fitted_costs.h"

namespace qgemm {

const qgemm_machine_cost kMachineCost = {
    .memory_rate = 3070,
    .memory_rate_of_sm = 181,
    .l2_rate = 13600,
    .reread_share = 0.0832,
    .load_latency = 490,
    .send_row = 27.7,
    .cluster_start = 162,
    .cluster_member = 87.6,
    .empty_wave = 286,
    .overlap_on_idle_sms = 455,
    .overlap_on_shared_sms = 253,
    .overlap_in_last_wave = 458,
    .crowding = 0.0415,
};

const std::map<std::string, qgemm_variant_cost>& variant_costs() {
  // clang-format off
  static const std::map<std::string, qgemm_variant_cost> costs = {
      {"sparse_fp8 128x96", {.block = 37.4, .block_row = 1.31, .serial = 104, .serial_row = 0.119, .tile = 152, .tile_row = 12.7}},
      {"sparse_fp8 128x256", {.block = 4.9, .block_row = 1.25, .serial = 93.1, .serial_row = 0.662, .tile = 259, .tile_row = 8.05}},
      {"sparse_fp8 256x128", {.block = 7.65, .block_row = 3, .serial = 113, .serial_row = 1.25, .tile = 1050, .tile_row = 5.03}},
      {"sparse_fp8 fast 256x192", {.block = 7.65, .block_row = 2.82, .serial = 113, .serial_row = 1.25, .tile = 1050, .tile_row = 5.03}},
      {"fp8 turns 64x128", {.block = 10.6, .block_row = 2.38, .serial = 98.9, .serial_row = 0.141, .tile = 5.59, .tile_row = 0.344}},
      {"fp8 128x64", {.block = 117, .block_row = 0.126, .serial = 59.6, .serial_row = 2.56, .tile = 836, .tile_row = 0.601}},
      {"fp8 128x192", {.block = 7.9, .block_row = 2.25, .serial = 94.6, .serial_row = 0.968, .tile = 600, .tile_row = 5.63}},
      {"fp8 256x128", {.block = 0.508, .block_row = 5.05, .serial = 28.8, .serial_row = 0.31, .tile = 1230, .tile_row = 2.92}},
      {"fp8 fast turns 64x128", {.block = 2.49, .block_row = 1.15, .serial = 73, .serial_row = 0.335, .tile = 347, .tile_row = 9}},
      {"fp8 fast turns 128x192", {.block = 0.551, .block_row = 2.24, .serial = 99.1, .serial_row = 0.0804, .tile = 904, .tile_row = 8.09}},
      {"fp8 fast 128x256", {.block = 0.105, .block_row = 2.27, .serial = 75.9, .serial_row = 0.0457, .tile = 630, .tile_row = 3.95}},
      {"fp8 fast 256x192", {.block = 0.121, .block_row = 4.88, .serial = 19.2, .serial_row = 0.212, .tile = 1420, .tile_row = 0.378}},
      {"block_fp8 turns 64x32", {.block = 10.6, .block_row = 3.38, .serial = 98.9, .serial_row = 0.141, .tile = 5.59, .tile_row = 0.344}},
      {"block_fp8 turns 64x64", {.block = 9.98, .block_row = 0.8, .serial = 137, .serial_row = 0.149, .tile = 82.6, .tile_row = 0.593}},
      {"block_fp8 64x128", {.block = 9.18, .block_row = 0.352, .serial = 186, .serial_row = 0.239, .tile = 316, .tile_row = 0.683}},
      {"block_fp8 128x32", {.block = 146, .block_row = 0.113, .serial = 121, .serial_row = 0.273, .tile = 551, .tile_row = 0.214}},
      {"block_fp8 128x96", {.block = 6.3, .block_row = 3.71, .serial = 117, .serial_row = 1.91, .tile = 275, .tile_row = 3.75}},
      {"block_fp8 128x128", {.block = 13.2, .block_row = 0.287, .serial = 362, .serial_row = 0.0042, .tile = 545, .tile_row = 0.0226}},
      {"block_fp8 256x128", {.block = 0.531, .block_row = 5.28, .serial = 29.2, .serial_row = 0.308, .tile = 322, .tile_row = 4.29}},
      {"w4a8 128x48", {.block = 145, .block_row = 2.4, .serial = 196, .serial_row = 0.101, .tile = 160, .tile_row = 0.107}},
      {"w4a8 128x192", {.block = 179, .block_row = 1.92, .serial = 75.5, .serial_row = 0.29, .tile = 278, .tile_row = 3.82}},
      {"w4a8 256x112", {.block = 287, .block_row = 5.1, .serial = 298, .serial_row = 0.422, .tile = 608, .tile_row = 0.386}},
      {"w4a8 sglang 128x176", {.block = 157, .block_row = 2.52, .serial = 276, .serial_row = 0.156, .tile = 782, .tile_row = 6.44}},
      {"w4a8 sglang 256x112", {.block = 439, .block_row = 5.25, .serial = 166, .serial_row = 0.663, .tile = 1370, .tile_row = 6.14}},
      {"mxfp4 128x32", {.block = 221, .block_row = 1.2, .serial = 157, .serial_row = 0.0723, .tile = 18.8, .tile_row = 0.241}},
      {"mxfp4 128x160", {.block = 167, .block_row = 1.94, .serial = 198, .serial_row = 0.191, .tile = 375, .tile_row = 4.99}},
      {"mxfp4 256x112", {.block = 307, .block_row = 5.1, .serial = 374, .serial_row = 0.126, .tile = 613, .tile_row = 4.23}},
      {"mxfp4 fast 128x256", {.block = 226, .block_row = 1.33, .serial = 60.3, .serial_row = 0.351, .tile = 74.5, .tile_row = 6.26}},
      {"mxfp4 fast 256x176", {.block = 307, .block_row = 3.82, .serial = 374, .serial_row = 0.126, .tile = 613, .tile_row = 4.23}},
      {"w4a16 narrow", {.block = 150, .block_row = 3, .serial = 200, .serial_row = 0.1, .tile = 160, .tile_row = 0.1}},
      {"w4a16 tall", {.block = 100, .block_row = 4.6, .serial = 250, .serial_row = 0.3, .tile = 300, .tile_row = 4}},
      {"w4a16 wide", {.block = 200, .block_row = 9, .serial = 450, .serial_row = 0.4, .tile = 600, .tile_row = 4}},
      {"w4a16 sums narrow", {.block = 120, .block_row = 3, .serial = 180, .serial_row = 0.1, .tile = 140, .tile_row = 0.1}},
      {"w4a16 sums short", {.block = 230, .block_row = 6, .serial = 360, .serial_row = 0.1, .tile = 200, .tile_row = 0.1}},
      {"w4a16_g64 narrow", {.block = 151, .block_row = 3, .serial = 200, .serial_row = 0.1, .tile = 160, .tile_row = 0.1}},
      {"w4a16_g64 short", {.block = 291, .block_row = 6, .serial = 400, .serial_row = 0.1, .tile = 240, .tile_row = 0.1}},
      {"w4a16_g64 tall", {.block = 101, .block_row = 4.6, .serial = 250, .serial_row = 0.3, .tile = 300, .tile_row = 4}},
      {"w4a16_g64 wide", {.block = 201, .block_row = 9, .serial = 450, .serial_row = 0.4, .tile = 600, .tile_row = 4}},
      {"w4a16_g32 narrow", {.block = 152, .block_row = 3, .serial = 200, .serial_row = 0.1, .tile = 160, .tile_row = 0.1}},
      {"w4a16_g32 short", {.block = 292, .block_row = 6, .serial = 400, .serial_row = 0.1, .tile = 240, .tile_row = 0.1}},
      {"w4a16_g32 tall", {.block = 102, .block_row = 4.6, .serial = 250, .serial_row = 0.3, .tile = 300, .tile_row = 4}},
      {"w4a16_g32 wide", {.block = 202, .block_row = 9, .serial = 450, .serial_row = 0.4, .tile = 600, .tile_row = 4}},
      {"w8a16 narrow", {.block = 153, .block_row = 3, .serial = 200, .serial_row = 0.1, .tile = 160, .tile_row = 0.1}},
      {"w8a16 tall", {.block = 103, .block_row = 4.6, .serial = 250, .serial_row = 0.3, .tile = 300, .tile_row = 4}},
      {"w8a16 wide", {.block = 203, .block_row = 9, .serial = 450, .serial_row = 0.4, .tile = 600, .tile_row = 4}},
      {"nvfp4 narrow", {.block = 154, .block_row = 3, .serial = 200, .serial_row = 0.1, .tile = 160, .tile_row = 0.1}},
      {"nvfp4 short", {.block = 294, .block_row = 6, .serial = 400, .serial_row = 0.1, .tile = 240, .tile_row = 0.1}},
      {"nvfp4 tall", {.block = 104, .block_row = 4.6, .serial = 250, .serial_row = 0.3, .tile = 300, .tile_row = 4}},
      {"nvfp4 wide", {.block = 204, .block_row = 9, .serial = 450, .serial_row = 0.4, .tile = 600, .tile_row = 4}},
  };
  // clang-format on
  return costs;
}

}  // namespace qgemm
