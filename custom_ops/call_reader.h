// Reads an operator's inputs and attributes in the order in which they were registered, so that an
// operator and its in-place twin share one list of arguments.
#pragma once

#include "checks.h"

namespace qgemm::ops {

class CallReader {
 public:
  explicit CallReader(const paddle::CustomOpKernelContext& context) : context_(context) {}

  const Tensor& input(const char* name) {
    const Tensor& tensor = next_input();
    if (!tensor.defined()) fail(Error::kType, name, " must be a tensor, got None");
    return tensor;
  }

  OptionalTensor optional_input() {
    const Tensor& tensor = next_input();
    return tensor.defined() ? OptionalTensor(tensor) : paddle::none;
  }

  template <class T>
  const T& attribute() {
    return paddle::any_cast<const T&>(context_.Attrs().at(attributes_read_++));
  }

 private:
  const Tensor& next_input() {
    return context_.InputAt(context_.InputRangeAt(inputs_read_++).first);
  }

  const paddle::CustomOpKernelContext& context_;
  size_t inputs_read_ = 0, attributes_read_ = 0;
};

}  // namespace qgemm::ops
