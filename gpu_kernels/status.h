// How a call of the C interface fails: an exception inside, a message outside.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

namespace qgemm {

inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

inline void check(cudaError_t error, const char* action) {
  if (error != cudaSuccess) {
    throw std::runtime_error(std::string(action) + ": " + cudaGetErrorString(error));
  }
}

// Runs `body`; returns null, or the message of what it threw.
template <class Body>
const char* report(Body body) {
  thread_local std::string message;
  try {
    body();
    return nullptr;
  } catch (const std::exception& error) {
    message = error.what();
    return message.c_str();
  }
}

}  // namespace qgemm
