#include "errors.h"

#include "paddle/common/enforce.h"

namespace qgemm {

void raise(Error error, const std::string& message) {
  const auto code = error == Error::kValue  ? common::ErrorCode::INVALID_ARGUMENT
                    : error == Error::kType ? common::ErrorCode::INVALID_TYPE
                                            : common::ErrorCode::UNAVAILABLE;
  throw common::enforce::EnforceNotMet(common::ErrorSummary(code, message), __FILE__, __LINE__);
}

}  // namespace qgemm
