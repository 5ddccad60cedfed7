// The arguments of qgemm_matmul and qgemm_matmul_out, and their translation to the C interface.
#pragma once

#include "call_reader.h"
#include "scales.h"

namespace qgemm::ops {

// Members are initialized in order, which is the order of registration in matmul.cc.
struct MatmulCall {
  CallReader& reader;

  const Tensor& x = reader.input("x");
  const OptionalTensor x_scale = reader.optional_input();
  const Tensor& w = reader.input("w");
  const OptionalTensor w_meta = reader.optional_input();
  const Tensor& w_scale = reader.input("w_scale");
  const OptionalTensor groups = reader.optional_input();
  const OptionalTensor span_sizes = reader.optional_input();
  const OptionalTensor bias = reader.optional_input();

  const std::string& format = reader.attribute<std::string>();
  const std::string& grouping = reader.attribute<std::string>();
  const int n = reader.attribute<int>();
  const int k = reader.attribute<int>();
  const ScaleLayout x_scale_layout{reader.attribute<std::string>(),
                                   reader.attribute<std::vector<int>>()};
  const int x_scale_rows = reader.attribute<int>();
  const ScaleLayout w_scale_layout{reader.attribute<std::string>(),
                                   reader.attribute<std::vector<int>>()};
  const std::string& out_dtype = reader.attribute<std::string>();
  const bool promote = reader.attribute<bool>();
  const bool batch_invariant = reader.attribute<bool>();
  const int expected_rows = reader.attribute<int>();
};

// Fills in all but the output and the workspace, once sure that every read stays inside a tensor.
qgemm_matmul_args checked_args(const MatmulCall& call);

}  // namespace qgemm::ops
