#include "cuda/lt/grouped.h"

#include "core/error.h"
#include "cuda/runtime.h"

namespace turnout::cuda {

using namespace lt;

Matmul describe(const BlasGroups& groups, int32_t sms) {
  const Library& lt = library();
  if (lt.GroupedMatrixLayoutCreate == nullptr)
    fail(TURNOUT_UNSUPPORTED, "this cuBLASLt has no cublasLtGroupedMatrixLayoutCreate");
  const auto layout_of = [&](const BlasMatrices& matrices) {
    return Descriptor(lt.GroupedMatrixLayoutCreate, lt.MatrixLayoutDestroy, lt.MatrixLayoutSetAttribute,
                      type_of(matrices.dtype), groups.count, matrices.rows, matrices.cols, matrices.ld);
  };
  Descriptor operation = new_operation(groups.transpose_a, groups.transpose_b, false, sms);
  operation.set<int32_t>(CUBLASLT_MATMUL_DESC_POINTER_MODE, CUBLASLT_POINTER_MODE_DEVICE);
  operation.set<int64_t>(CUBLASLT_MATMUL_DESC_ALPHA_BATCH_STRIDE, 1);
  operation.set<int64_t>(CUBLASLT_MATMUL_DESC_BETA_BATCH_STRIDE, 1);
  if (groups.a.scales != nullptr) {
    set_mxfp8_scales(operation, static_cast<const void*>(groups.a.scales),
                     static_cast<const void*>(groups.b.scales));
  }
  return {std::move(operation), layout_of(groups.a), layout_of(groups.b), layout_of(groups.d),
          layout_of(groups.d)};
}

Descriptor preference_for(const BlasGroups& groups) {
  Descriptor preference = new_preference(kGroupedBlasWorkspaceBytes);
  // The header says uint32_t, but the library refuses 4 bytes.
  preference.set<int64_t>(CUBLASLT_MATMUL_PREF_GROUPED_DESC_D_AVERAGE_ROWS, groups.mean_rows);
  preference.set<int64_t>(CUBLASLT_MATMUL_PREF_GROUPED_DESC_D_AVERAGE_COLS, groups.mean_cols);
  preference.set<int64_t>(CUBLASLT_MATMUL_PREF_GROUPED_AVERAGE_REDUCTION_DIM, groups.mean_depth);
  return preference;
}

void blas_multiply_groups(void* stream, const BlasGroups& groups, void* workspace) {
  const RelaxedCapture relaxed;
  const Matmul matmul = describe(groups, sm_target());
  const std::optional<Algorithm> algorithm = matmul.choose_algorithm(preference_for(groups));
  const auto untyped = [](auto** pointers) { return static_cast<void*>(pointers); };
  const Matmul::Arguments arrays{untyped(groups.alphas), untyped(groups.a.data), untyped(groups.b.data),
                                 untyped(groups.betas),  untyped(groups.d.data), untyped(groups.d.data)};
  if (!algorithm || !matmul.launch(stream, *algorithm, arrays, workspace, kGroupedBlasWorkspaceBytes))
    fail(TURNOUT_UNSUPPORTED, "cuBLASLt has no kernel for it");
}

}  // namespace turnout::cuda
