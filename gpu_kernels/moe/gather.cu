// Gathering with quantization: a token is read and encoded once, however many experts it goes to.
#include "moe/slots.cuh"
#include "quantize/rows.cuh"

namespace qgemm {
namespace {

struct RoutedRows {
  const int32_t* rows;
  int top_k;

  template <class Write>
  __device__ void operator()(const qgemm_quantize_args& args, int token, Write write) const {
#pragma unroll 1
    for (int slot = token * top_k; slot < (token + 1) * top_k; ++slot) {
      const int row = rows[slot];
      if (is_row(row, args.capacity * top_k)) {
        write(args.q_pitch * row, args.scale_row_stride * row);
      }
    }
  }
};

void gather(const qgemm_quantize_args& args, const RoutedRows& routed, void* stream) {
  check_sizes(args);
  check_slots(args.capacity, routed.top_k);
  require(args.experts == 1, "gathering takes one list of tokens: experts must be 1");
  require_hopper();
  with_dtype(args.x_dtype, [&](auto element) {
    quantize_each_row<StoredRow, decltype(element)>(args, routed, stream);
  });
}

}  // namespace
}  // namespace qgemm

const char* qgemm_moe_gather(const qgemm_gather_args* args, void* stream) {
  return qgemm::report([&] { qgemm::gather(args->quantize, {args->rows, args->top_k}, stream); });
}
