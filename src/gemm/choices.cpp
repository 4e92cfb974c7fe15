#include "gemm/choices.h"

#include "turnout/cards.h"

namespace turnout::gemm {
namespace {

constexpr int kGroups = 8;
constexpr int kWidth = 1024;
constexpr int kManyRows = 4096;

// Selection reads shapes and addresses, but no data.
MatrixStack stack(DType dtype, int64_t count, int64_t rows, int64_t cols) {
  alignas(256) static char never_read = 0;
  return {Matrix::packed(&never_read, dtype, rows, cols), count, rows * cols};
}

Problem fprop(int mean_rows, DType dtype = DType::kBFloat16) {
  const int rows = mean_rows * kGroups;
  return {.groups = {.count = kGroups, .rows = rows},
          .a = {stack(dtype, 1, rows, kWidth)},
          .b = {stack(dtype, kGroups, kWidth, kWidth).transposed()},
          .out = {stack(size_of(dtype) == 1 ? DType::kBFloat16 : dtype, 1, rows, kWidth)}};
}

quant::QuantizedTensor quantized(quant::Family family, int count, int rows) {
  const quant::Format format{family};
  return {.format = format,
          .parts = count,
          .rows = rows,
          .cols = kWidth,
          .row = {.present = true,
                  .codes = stack(DType::kUInt8, count, rows, format.code_bytes(kWidth)),
                  .scales = stack(DType::kUInt8, count, rows, kWidth / quant::block_length(family))}};
}

Problem with_weights(Problem product, const quant::QuantizedTensor& weights) {
  product.b.quantized = &weights;
  product.b.transposed = true;
  return product;
}

Choice choice_of(const char* products, const std::string& backend, const Card& card, bool is_native = false) {
  const char* testing = "tested on the H100 only, never on this kind of card";
  if (card.compute_capability == 90) testing = "tested on the H100";
  if (is_native || backend.ends_with("cublaslt"))
    testing = "never tested on any card, but it passed its trial here";
  return {products, backend, testing};
}

}  // namespace

std::vector<Choice> choices(const Card& card) {
  const auto choose = [&](const char* products, const Problem& product) {
    if (const Backend* backend = select(product, card)) return choice_of(products, backend->name, card);
    return choice_of(products, std::string("dequantized for ") + select(fprop(kManyRows), card)->name, card);
  };
  Problem invariant = fprop(kManyRows);
  invariant.batch_invariant = true;
  const quant::QuantizedTensor mxfp4 = quantized(quant::Family::kMxFp4, kGroups, kWidth);
  const quant::QuantizedTensor mxfp8 = quantized(quant::Family::kMxFp8, kGroups, kWidth);
  quant::QuantizedTensor rows = quantized(quant::Family::kMxFp8, 1, kManyRows * kGroups);
  rows.is_split = rows.is_scratch = true;
  Problem by_recipe = with_weights(fprop(kManyRows), mxfp8);
  by_recipe.a.quantized = &rows;
  by_recipe.by_recipe = true;
  const bool is_native = (card.paths & TURNOUT_PATH_BATCHED_MXFP8) != 0;
  return {choose("large batches in bfloat16 and float16", fprop(kManyRows)),
          choose("decoding", fprop(1)),
          choose("batch_invariant", invariant),
          choose("float32", fprop(kManyRows, DType::kFloat32)),
          choose("decoding with quantized weights", with_weights(fprop(1), mxfp4)),
          choose("large batches with quantized weights", with_weights(fprop(kManyRows), mxfp4)),
          choose("the FP8 recipes", fprop(kManyRows, DType::kFloat8E4M3)),
          choose("the MXFP8 recipe", by_recipe),
          choice_of("batched MXFP8",
                    is_native ? "cuBLASLt's MXFP8 product" : "dequantized for cuBLASLt's dense product", card,
                    is_native)};
}

}  // namespace turnout::gemm
