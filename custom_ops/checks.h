// Checks on an operator's tensors and attributes. Each error names the argument.
#pragma once

#include <initializer_list>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "errors.h"
#include "paddle/common/ddim.h"
#include "paddle/phi/api/ext/op_meta_info.h"
#include "qgemm.h"
#include "sizes.h"

namespace qgemm::ops {

using paddle::DataType;
using paddle::Tensor;
using Shape = std::vector<int64_t>;

// Also refuses a view that does not start on a multiple of its element's size.
void require_dtype(const Tensor& tensor, const char* name, std::initializer_list<DataType> allowed);
void require_size(const Tensor& tensor, const char* name, int64_t count);
void require_contiguous(const Tensor& tensor, const char* name);
void require_same_place(const Tensor& tensor, const char* name, const Tensor& x);
void require_within(int64_t value, const char* name, int64_t lowest, int64_t highest);

// `tensor` holds `count` values of an allowed type, on x's device.
void require_values(const Tensor& tensor, const char* name, std::initializer_list<DataType> allowed,
                    int64_t count, const Tensor& x);

// Refuses all but bfloat16, float16 and float32.
qgemm_dtype float_dtype(const Tensor& tensor, const char* name);

// The choice that `value` names.
template <class T>
T choose(std::string_view value, const char* name,
         std::initializer_list<std::pair<std::string_view, T>> choices) {
  for (const auto& [word, choice] : choices) {
    if (word == value) return choice;
  }
  std::string words;
  for (const auto& choice : choices) (words += words.empty() ? "" : " or ") += choice.first;
  fail(Error::kValue, name, " must be ", words, ", got '", value, "'");
}

// A tensor seen as a matrix: the product of its leading axes, and its last axis.
int64_t rows_of(const Tensor& tensor);
int64_t columns_of(const Tensor& tensor, const char* name);

// An empty tensor may have no storage to ask for. An optional input that was not given is an
// undefined Tensor: as a paddle::optional, an empty one would vanish too, and go unchecked.
template <class T = void>
T* data_or_null(const Tensor& tensor) {
  const bool stored = tensor.defined() && tensor.numel() > 0;
  return stored ? static_cast<T*>(const_cast<void*>(tensor.data())) : nullptr;
}

}  // namespace qgemm::ops
