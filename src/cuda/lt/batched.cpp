#include "cuda/lt/batched.h"

#include <algorithm>
#include <array>
#include <map>
#include <optional>

#include "cuda/device.h"
#include "cuda/lt/library.h"
#include "cuda/runtime.h"

namespace turnout::cuda {
namespace {

using namespace lt;

constexpr size_t kMaxRemembered = 4096;

Descriptor describe(const BlasMatrix& matrix, int32_t batches) {
  Descriptor layout(library().MatrixLayoutCreate, library().MatrixLayoutDestroy,
                    library().MatrixLayoutSetAttribute, type_of(matrix.dtype), matrix.rows, matrix.cols,
                    matrix.ld);
  layout.set<int32_t>(CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, batches);
  layout.set<int64_t>(CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, matrix.stride);
  return layout;
}

Descriptor describe(const BlasProduct& product, const std::optional<BlasMatrix>& bias) {
  Descriptor operation = new_operation(product.transpose_a, product.transpose_b, product.tf32, sm_target());
  if (product.a.scales != nullptr) {
    set_mxfp8_scales(operation, product.a.scales, product.b.scales);
    // These releases' own cache of heuristics would confuse the product with one that has no block scales.
    if (library().GetVersion() <= 120803)
      operation.set<int64_t>(CUBLASLT_MATMUL_DESC_ALPHA_VECTOR_BATCH_STRIDE, 1);
  }
  if (bias) {
    operation.set<uint32_t>(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
    operation.set<const void*>(CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias->data);
    operation.set<int64_t>(CUBLASLT_MATMUL_DESC_BIAS_BATCH_STRIDE, bias->stride);
    operation.set<int32_t>(CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE, type_of(bias->dtype));
  }
  return operation;
}

Descriptor preference_for(const BlasProduct& product, uint64_t workspace_bytes) {
  Descriptor preference = new_preference(workspace_bytes);
  preference.set<uint32_t>(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, product.a.alignment());
  preference.set<uint32_t>(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, product.b.alignment());
  preference.set<uint32_t>(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, product.c.alignment());
  preference.set<uint32_t>(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, product.d.alignment());
  return preference;
}

// All that the heuristic is told.
using Key = std::array<std::array<int64_t, 8>, 5>;

Key key_of(const BlasProduct& product, int64_t bias_stride, uint64_t workspace_bytes) {
  const auto of = [](const BlasMatrix& matrix) -> Key::value_type {
    return {static_cast<int64_t>(matrix.dtype),
            matrix.rows,
            matrix.cols,
            matrix.ld,
            matrix.stride,
            matrix.alignment()};
  };
  return {of(product.a), of(product.b), of(product.c), of(product.d),
          Key::value_type{current_device().index, sm_target(), product.batches, product.transpose_a ? 1 : 0,
                          product.transpose_b ? 1 : 0, bias_stride, static_cast<int64_t>(workspace_bytes),
                          product.tf32 ? 1 : 0}};
}

bool multiply(void* stream, const BlasProduct& product, const std::optional<BlasMatrix>& bias,
              void* workspace, uint64_t workspace_bytes) {
  const int32_t batches = product.batches;
  const Matmul matmul{describe(product, bias), describe(product.a, batches), describe(product.b, batches),
                      describe(product.c, batches), describe(product.d, batches)};
  thread_local std::map<Key, std::optional<Algorithm>> known;
  const Key key = key_of(product, bias ? bias->stride : -1, workspace_bytes);
  auto found = known.find(key);
  if (found == known.end()) {
    if (known.size() >= kMaxRemembered) known.clear();
    found = known.emplace(key, matmul.choose_algorithm(preference_for(product, workspace_bytes))).first;
  }
  const std::optional<Algorithm>& algorithm = found->second;
  return algorithm && matmul.launch(stream, *algorithm,
                                    {&product.alpha, product.a.data, product.b.data, &product.beta,
                                     product.c.data, product.d.data},
                                    workspace, workspace_bytes);
}

// Whether C is one column for each batch, which the 16-bit tensor-core kernels add in their epilogue for
// free.
bool adds_bias(const BlasProduct& product) {
  const auto is_aligned = [](const BlasMatrix& matrix) { return matrix.alignment() == kBlasAlignment; };
  return product.c.ld == 0 && product.beta == 1 && size_of(product.d.dtype) == 2 && product.d.cols > 1 &&
         std::ranges::all_of(std::array{product.a, product.b, product.c, product.d}, is_aligned);
}

}  // namespace

bool blas_multiply(void* stream, const BlasProduct& product, void* workspace, uint64_t workspace_bytes) {
  // cuBLAS promises no more than 32 bits for a leading dimension.
  if (std::max({product.a.ld, product.b.ld, product.c.ld, product.d.ld}) > INT32_MAX) return false;
  const RelaxedCapture relaxed;
  if (adds_bias(product)) {
    BlasProduct plain = product;
    plain.c = product.d;
    plain.beta = 0;
    if (multiply(stream, plain, product.c, workspace, workspace_bytes)) return true;
  }
  return multiply(stream, product, std::nullopt, workspace, workspace_bytes);
}

}  // namespace turnout::cuda
