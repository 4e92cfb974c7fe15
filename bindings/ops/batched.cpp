#include "operations.h"

namespace turnout::bindings {
namespace {

const bool kStridedBatchedGemm = [] {
  using Args = turnout_strided_batched_gemm_args;
  const std::vector<std::string_view> formats{"mxfp8", "mxfp8_e5m2"};
  // clang-format off
  return define<Args, turnout_strided_batched_gemm>(
      "strided_batched_gemm",
      {FIELD(batch_count), FIELD(m), FIELD(n), FIELD(k), FIELD(alpha), FIELD(beta),
       FIELD(a), FIELD(lda), FIELD(stride_a), FIELD(transpose_a),
       FIELD(a_scale), FIELD(a_format, formats), FIELD(a_swizzled), FIELD(a_blocks_across),
       FIELD(b), FIELD(ldb), FIELD(stride_b), FIELD(transpose_b),
       FIELD(b_scale), FIELD(b_format, formats), FIELD(b_swizzled), FIELD(b_blocks_across),
       FIELD(c), FIELD(ldc), FIELD(stride_c), FIELD(d), FIELD(ldd), FIELD(stride_d), FIELD(native_mxfp8),
       FIELD(allow_tf32)});
  // clang-format on
}();

}  // namespace
}  // namespace turnout::bindings
