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
      {"sparse_fp8 128x96", {.block = 32.2, .block_row = 2.49, .serial = 70.4, .serial_row = 0.119, .tile = 90.2, .tile_row = 1.62}},
      {"sparse_fp8 128x256", {.block = 4.95, .block_row = 1.22, .serial = 85, .serial_row = 1.49, .tile = 261, .tile_row = 5.59}},
      {"sparse_fp8 256x128", {.block = 6.92, .block_row = 3.93, .serial = 131, .serial_row = 0.817, .tile = 948, .tile_row = 5.24}},
      {"sparse_fp8 fast 256x192", {.block = 7.36, .block_row = 3.36, .serial = 77.3, .serial_row = 1.05, .tile = 1130, .tile_row = 2.9}},
      {"fp8 turns 64x128", {.block = 10.8, .block_row = 1.62, .serial = 72.8, .serial_row = 0.142, .tile = 5.7, .tile_row = 0.465}},
      {"fp8 128x64", {.block = 91.2, .block_row = 0.127, .serial = 42.1, .serial_row = 6.64, .tile = 112, .tile_row = 0.526}},
      {"fp8 128x192", {.block = 6.84, .block_row = 2.56, .serial = 90.1, .serial_row = 0.57, .tile = 351, .tile_row = 5.74}},
      {"fp8 256x128", {.block = 0.502, .block_row = 5.5, .serial = 28.7, .serial_row = 0.309, .tile = 972, .tile_row = 4.01}},
      {"fp8 fast turns 64x128", {.block = 2.37, .block_row = 1.51, .serial = 60.2, .serial_row = 0.27, .tile = 230, .tile_row = 2.93}},
      {"fp8 fast turns 128x192", {.block = 0.545, .block_row = 2.67, .serial = 71.3, .serial_row = 0.0792, .tile = 664, .tile_row = 7.1}},
      {"fp8 fast 128x256", {.block = 0.104, .block_row = 2.54, .serial = 57.3, .serial_row = 0.0449, .tile = 170, .tile_row = 6.57}},
      {"fp8 fast 256x192", {.block = 0.121, .block_row = 6.15, .serial = 19.2, .serial_row = 0.212, .tile = 1050, .tile_row = 0.389}},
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
      {"mxfp4 128x32", {.block = 161, .block_row = 1.88, .serial = 96.4, .serial_row = 0.072, .tile = 22.9, .tile_row = 0.244}},
      {"mxfp4 128x160", {.block = 167, .block_row = 1.64, .serial = 143, .serial_row = 0.196, .tile = 179, .tile_row = 6.42}},
      {"mxfp4 256x112", {.block = 202, .block_row = 4.69, .serial = 338, .serial_row = 0.125, .tile = 835, .tile_row = 7.57}},
      {"mxfp4 fast 128x256", {.block = 197, .block_row = 1.25, .serial = 60, .serial_row = 0.352, .tile = 109, .tile_row = 8.92}},
      {"mxfp4 fast 256x176", {.block = 299, .block_row = 3.46, .serial = 300, .serial_row = 0.125, .tile = 688, .tile_row = 2.48}},
      {"w4a16 narrow", {.block = 205, .block_row = 2.41, .serial = 193, .serial_row = 0.0975, .tile = 403, .tile_row = 0.1}},
      {"w4a16 wide", {.block = 267, .block_row = 6.59, .serial = 416, .serial_row = 0.42, .tile = 1330, .tile_row = 4.73}},
      {"w4a16 tall", {.block = 232, .block_row = 2.69, .serial = 160, .serial_row = 0.307, .tile = 370, .tile_row = 5.35}},
      {"w4a16 sums narrow", {.block = 195, .block_row = 2.23, .serial = 262, .serial_row = 0.101, .tile = 202, .tile_row = 0.0991}},
      {"w4a16 sums short", {.block = 329, .block_row = 6.7, .serial = 456, .serial_row = 0.1, .tile = 238, .tile_row = 0.1}},
      {"w4a16_g64 narrow", {.block = 179, .block_row = 4.84, .serial = 149, .serial_row = 0.0996, .tile = 99.5, .tile_row = 0.0994}},
      {"w4a16_g64 short", {.block = 345, .block_row = 6.3, .serial = 500, .serial_row = 0.1, .tile = 515, .tile_row = 0.1}},
      {"w4a16_g64 wide", {.block = 121, .block_row = 9.19, .serial = 491, .serial_row = 0.401, .tile = 1070, .tile_row = 4.5}},
      {"w4a16_g64 tall", {.block = 205, .block_row = 3.95, .serial = 160, .serial_row = 0.303, .tile = 293, .tile_row = 3.38}},
      {"w4a16_g32 narrow", {.block = 150, .block_row = 4.35, .serial = 198, .serial_row = 0.102, .tile = 94.7, .tile_row = 0.101}},
      {"w4a16_g32 short", {.block = 340, .block_row = 6.27, .serial = 333, .serial_row = 0.0999, .tile = 1170, .tile_row = 0.1}},
      {"w4a16_g32 wide", {.block = 330, .block_row = 7.6, .serial = 345, .serial_row = 0.402, .tile = 884, .tile_row = 3.71}},
      {"w4a16_g32 tall", {.block = 183, .block_row = 3.31, .serial = 199, .serial_row = 0.309, .tile = 177, .tile_row = 12.5}},
      {"w8a16 narrow", {.block = 65.6, .block_row = 5.5, .serial = 134, .serial_row = 0.0991, .tile = 266, .tile_row = 0.1}},
      {"w8a16 wide", {.block = 227, .block_row = 8.47, .serial = 315, .serial_row = 0.4, .tile = 913, .tile_row = 4.97}},
      {"w8a16 tall", {.block = 192, .block_row = 3.32, .serial = 144, .serial_row = 0.305, .tile = 296, .tile_row = 4.05}},
      {"nvfp4 narrow", {.block = 160, .block_row = 5.74, .serial = 154, .serial_row = 0.0997, .tile = 160, .tile_row = 0.1}},
      {"nvfp4 short", {.block = 399, .block_row = 6.48, .serial = 334, .serial_row = 0.0999, .tile = 265, .tile_row = 0.1}},
      {"nvfp4 wide", {.block = 368, .block_row = 8.59, .serial = 369, .serial_row = 0.403, .tile = 721, .tile_row = 6.56}},
      {"nvfp4 tall", {.block = 195, .block_row = 4.38, .serial = 144, .serial_row = 0.302, .tile = 139, .tile_row = 3.52}},
  };
  // clang-format on
  return costs;
}

}  // namespace qgemm
