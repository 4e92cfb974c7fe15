// Parts of matrices, and their way to float32 and back.
#pragma once

#include <cstdint>
#include <vector>

#include "gemm/operands.h"
#include "gemm/range.h"

namespace turnout::gemm::cpu {

// The fewest parts of at most `limit`, about equal and each but the last a multiple of `multiple`.
std::vector<Range> split(Range whole, int64_t limit, int64_t multiple = 1);

// Float32 memory that a thread keeps from one tile to the next.
class Buffer {
 public:
  // Row-major with 64-byte aligned rows. It holds anything, and is valid until the next call.
  Matrix matrix(int64_t rows, int64_t cols);

 private:
  std::vector<float> storage_;
};

// Between `cols` of one row of a matrix of any float type, and cols.size floats.
void load_row(const Matrix& from, int64_t row, Range cols, float* to);
void add_row(const Matrix& from, int64_t row, Range cols, float weight, float* accumulators);
void store_row(const float* from, const Matrix& to, int64_t row, Range cols);

// values[i] *= factors[i].
void scale_row(const float* factors, int64_t count, float* values);

void fill_zero(const Matrix& matrix);

// Asks the kernel to back a large dense output with huge pages. A framework's large tensors are fresh
// mappings, and faulting them in by small pages takes longer than a product of few rows.
void prefer_huge_pages(const MatrixStack& output);

// A block with contiguous float32 rows: the source itself if it is one, or else a copy in `buffer`.
Matrix float_rows(const SortedRows& source, Range rows, Range cols, Buffer& buffer);

}  // namespace turnout::gemm::cpu
