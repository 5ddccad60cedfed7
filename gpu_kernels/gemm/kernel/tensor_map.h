// Describes arrays to TMA. Loads outside an array give zeros; stores are dropped.
#pragma once

#include <cuda.h>

#include <string>

#include "status.h"

namespace qgemm {

// [planes, rows, columns]
struct Array {
  const void* data;
  CUtensorMapDataType type;
  int64_t planes, rows, columns, row_bytes;
  bool narrow_fetch = false;  // a miss in the L2 fetches 128 bytes, and not the next 128 as well
  int64_t plane_bytes = rows * row_bytes;
};

inline CUtensorMap tensor_map(const Array& array, int box_rows, int box_columns,
                              CUtensorMapSwizzle swizzle = CU_TENSOR_MAP_SWIZZLE_128B) {
  // Looked up at run time, so that the library loads on machines with no driver.
  static const auto encode = [] {
    void* function = nullptr;
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000,
                                           cudaEnableDefault, nullptr),
          "finding cuTensorMapEncodeTiled");
    require(function, "the NVIDIA driver is too old: install one for CUDA 12 or later");
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();
  const cuuint64_t sizes[] = {cuuint64_t(array.columns), cuuint64_t(array.rows),
                              cuuint64_t(array.planes)};
  const cuuint64_t strides[] = {cuuint64_t(array.row_bytes), cuuint64_t(array.plane_bytes)};
  const cuuint32_t box[] = {cuuint32_t(box_columns), cuuint32_t(box_rows), 1}, steps[] = {1, 1, 1};
  CUtensorMap map;
  const CUresult result = encode(
      &map, array.type, 3, const_cast<void*>(array.data), sizes, strides, box, steps,
      CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
      array.narrow_fetch ? CU_TENSOR_MAP_L2_PROMOTION_L2_128B : CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
      CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (result != CUDA_SUCCESS) {
    throw std::runtime_error("describing an operand to TMA: CUDA driver error " +
                             std::to_string(result));
  }
  return map;
}

}  // namespace qgemm
