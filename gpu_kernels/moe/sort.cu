// Copies of the tokens, sorted by expert. A token is read and encoded once, however many experts it
// goes to.
#include "moe/steps.h"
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

}  // namespace

void sort_tokens(const Encoding& encoding, const int32_t* rows, int top_k, void* stream) {
  with_stored_rows(encoding, [&](auto target, auto row) {
    using Row = typename decltype(row)::type;
    launch(encode_rows_kernel<decltype(target), Row, RoutedRows>, rows_shape<Row>(encoding), stream,
           encoding, RoutedRows{rows, top_k}, 0);
  });
}

}  // namespace qgemm
