// The real cuBLASLt makes descriptors with no GPU, and checks each attribute's number and size.
#include <gtest/gtest.h>

#include <array>
#include <cstdlib>

#include "core/error.h"
#include "cuda/lt/grouped.h"

namespace turnout {
namespace {

#if TURNOUT_WITH_CUDA
// CMake names the library of PyTorch's environment.
TEST(RealCublasLt, TakesOurDescriptors) {
  if (std::getenv("TURNOUT_CUBLASLT_LIBRARY") == nullptr) GTEST_SKIP() << "no cuBLASLt is named";
  if (cuda::lt::library().GetVersion() < cuda::kLeastGroupedBlasRelease)
    GTEST_SKIP() << "cuBLASLt is too old";
  alignas(16) std::array<int32_t, 8> sizes{};
  alignas(16) std::array<const void*, 8> scales{};
  for (const DType dtype : {DType::kBFloat16, DType::kFloat16, DType::kFloat8E4M3, DType::kFloat8E5M2}) {
    const cuda::BlasMatrices operand{dtype,        nullptr,
                                     sizes.data(), sizes.data(),
                                     sizes.data(), size_of(dtype) == 1 ? scales.data() : nullptr};
    const cuda::BlasMatrices result{DType::kFloat32, nullptr, sizes.data(), sizes.data(), sizes.data()};
    const cuda::BlasGroups groups{operand, operand, result, nullptr, nullptr, 8,
                                  true,    false,   4096,   512,     2048};
    EXPECT_NO_THROW(cuda::describe(groups, 100));
    cuda::lt::Descriptor preference = cuda::preference_for(groups);
    // It does look at what it is given.
    EXPECT_THROW(preference.set<int16_t>(cuda::lt::CUBLASLT_MATMUL_PREF_GROUPED_DESC_D_AVERAGE_ROWS, 1),
                 Error);
  }
}
#endif

}  // namespace
}  // namespace turnout
