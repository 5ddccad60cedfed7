#include "checks.h"

#include <algorithm>

namespace qgemm::ops {
namespace {

std::string alternatives(std::initializer_list<DataType> items) {
  std::ostringstream text;
  for (const DataType& item : items) text << (&item == items.begin() ? "" : " or ") << item;
  return text.str();
}

}  // namespace

void require_dtype(const Tensor& tensor, const char* name,
                   std::initializer_list<DataType> allowed) {
  if (!tensor.defined()) fail(Error::kType, name, " must be a tensor, got None");
  const DataType dtype = tensor.dtype();
  if (std::find(allowed.begin(), allowed.end(), dtype) == allowed.end()) {
    fail(Error::kType, name, " must be ", alternatives(allowed), ", got ", dtype);
  }
  const size_t bytes = phi::SizeOf(dtype);
  require(reinterpret_cast<uintptr_t>(data_or_null(tensor)) % bytes == 0, name,
          " must start on a multiple of ", bytes, " bytes: pass a copy of this view");
}

void require_size(const Tensor& tensor, const char* name, int64_t count) {
  require(tensor.numel() == count, name, " must hold ", count, " values, got shape [",
          tensor.dims(), "]");
}

void require_contiguous(const Tensor& tensor, const char* name) {
  require(tensor.is_contiguous() || tensor.numel() == 0, name, " must be contiguous, got shape [",
          tensor.dims(), "] with strides [", tensor.strides(), "]");
}

void require_same_place(const Tensor& tensor, const char* name, const Tensor& x) {
  require(tensor.numel() == 0 || tensor.place() == x.place(), name,
          " must be on the same device as x, ", x.place(), ", got ", tensor.place());
}

void require_within(int64_t value, const char* name, int64_t lowest, int64_t highest) {
  require(lowest <= value && value <= highest, name, " must be from ", lowest, " to ", highest,
          ", got ", value);
}

void require_values(const Tensor& tensor, const char* name, std::initializer_list<DataType> allowed,
                    int64_t count, const Tensor& x) {
  require_dtype(tensor, name, allowed);
  require_size(tensor, name, count);
  require_same_place(tensor, name, x);
}

qgemm_dtype float_dtype(const Tensor& tensor, const char* name) {
  require_dtype(tensor, name, {DataType::BFLOAT16, DataType::FLOAT16, DataType::FLOAT32});
  if (tensor.dtype() == DataType::BFLOAT16) return QGEMM_BF16;
  return tensor.dtype() == DataType::FLOAT16 ? QGEMM_FP16 : QGEMM_FP32;
}

int64_t rows_of(const Tensor& tensor) {
  int64_t rows = 1;
  for (int axis = 0; axis + 1 < tensor.dims().size(); ++axis) rows *= tensor.dims()[axis];
  return rows;
}

int64_t columns_of(const Tensor& tensor, const char* name) {
  const auto& dims = tensor.dims();
  require(dims.size() > 0, name, " must have at least one axis, got a scalar");
  return dims[dims.size() - 1];
}

}  // namespace qgemm::ops
