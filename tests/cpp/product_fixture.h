// What the tests of the products share: a backend, groups, and matrices that the backend can reach.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <functional>
#include <memory>
#include <numeric>
#include <random>
#include <string>
#include <vector>

#include "core/settings.h"
#include "gemm/select.h"

#if TURNOUT_WITH_CUDA
#include <cuda_runtime_api.h>
#endif

namespace turnout::gemm {

enum class Target : uint8_t { kCpu, kHopper, kPortable };

// Hopper takes kNarrow and kWide in tiles of those names. kOdd has no width or stride that it takes.
enum class Shape : uint8_t { kNarrow, kOdd, kWide };

inline std::string suffix_of(Shape shape) {
  if (shape == Shape::kNarrow) return "";
  return shape == Shape::kOdd ? "_odd" : "_wide";
}

using Reference = std::function<double(int64_t row, int64_t col)>;

inline constexpr int kGroups = 5;

// Group 1 is empty, and the last rows belong to no group.
class ProductTest : public testing::Test {
 protected:
  ProductTest(Target backend, Shape shape)
      : backend(backend),
        shape(shape),
        sizes(shape == Shape::kWide ? std::vector{140, 0, 270, 1, 70} : std::vector{5, 0, 150, 1, 70}) {}

  void SetUp() override {
    queue.on_gpu = backend != Target::kCpu;
    if (queue.on_gpu && !has_gpu()) GTEST_SKIP() << "no GPU";
    settings().force_portable = backend == Target::kPortable;
    // A small product fills so few SMs, and each of them gets several tiles.
    settings().sm_limit = shape == Shape::kWide ? 4 : 0;
    groups = table_of(sizes);
  }

  void TearDown() override {
    settings().force_portable = false;
    settings().sm_limit = 0;
  }

  int group_of(int64_t row) const {
    int group = 0;
    while (row >= sizes[group]) row -= sizes[group++];
    return group;
  }

  // The table has the last kGroups sizes. Any before them belong to other shards.
  GroupTable table_of(const std::vector<int32_t>& all_sizes) {
    const auto count = std::ssize(all_sizes);
    auto* copy = allocate<int32_t>(count);
    std::ranges::copy(all_sizes, copy);
    const GroupTable table{allocate<GroupSummary>(1), allocate<GroupSpan>(kGroups), kGroups, all_rows};
    fill_group_table(queue, Matrix::packed(copy, DType::kInt32, count, 1), {count - kGroups}, table);
    return table;
  }

  // Host memory that the backend can reach, with all bits set.
  template <typename T>
  T* allocate(int64_t count) {
    const size_t bytes = std::max<size_t>(count * sizeof(T), 1);
    std::shared_ptr<void> memory(std::malloc(bytes), std::free);
#if TURNOUT_WITH_CUDA
    if (void* pinned = nullptr; queue.on_gpu && cudaMallocHost(&pinned, bytes) == cudaSuccess) {
      memory.reset(pinned, cudaFreeHost);
    }
#endif
    return static_cast<T*>(std::memset(memory_.emplace_back(memory).get(), 0xFF, bytes));
  }

  // Full of NaN.
  Matrix blank(int64_t rows, int64_t cols, DType type) {
    return Matrix::packed(allocate<char>(rows * cols * size_of(type)), type, rows, cols);
  }

  Matrix random(int64_t rows, int64_t cols, DType type, float scale = 1) {
    const Matrix matrix = blank(rows, cols, type);
    std::normal_distribution<float> normal(0, scale);
    for (int64_t i = 0; i < rows * cols; ++i) matrix.store_float(i / cols, i % cols, normal(generator));
    return matrix;
  }

  // Float32, between 1/2 and 2.
  Matrix random_scales(int64_t rows, int64_t cols) {
    const Matrix matrix = blank(rows, cols, DType::kFloat32);
    std::uniform_real_distribution<float> exponent(-1, 1);
    std::generate_n(matrix.at<float>(0), rows * cols, [&] { return std::exp2(exponent(generator)); });
    return matrix;
  }

  // The memory of a packed matrix as `count` matrices, one after another.
  static MatrixStack stack_of(const Matrix& memory, bool column_major, int64_t count = kGroups) {
    const int64_t rows = memory.rows / count;
    const int64_t cols = memory.cols;
    return {{memory.data, rows, cols, column_major ? 1 : cols, column_major ? rows : 1, memory.dtype},
            count,
            rows * cols};
  }

  void synchronize() const {
#if TURNOUT_WITH_CUDA
    if (queue.on_gpu) {
      ASSERT_EQ(cudaDeviceSynchronize(), cudaSuccess);
    }
#endif
  }

  void compute(const Problem& product) const {
    run(Stage::without_scratch(queue), product);
    synchronize();
  }

  static bool same_bits(const Matrix& a, const Matrix& b, int64_t rows) {
    return std::memcmp(a.data, b.data, rows * a.cols * size_of(a.dtype)) == 0;
  }

  const Target backend;
  const Shape shape;
  const std::vector<int32_t> sizes;
  const int32_t covered_rows = std::reduce(sizes.begin(), sizes.end());
  const int32_t all_rows = covered_rows + 8;
  Queue queue;
  GroupTable groups;
  std::mt19937 generator;

 private:
  static bool has_gpu() {
    int count = 0;
#if TURNOUT_WITH_CUDA
    if (cudaGetDeviceCount(&count) != cudaSuccess) return false;
#endif
    return count > 0;
  }

  std::vector<std::shared_ptr<void>> memory_;
};

}  // namespace turnout::gemm
