#include "gemm/cublaslt/trial.h"

#include <array>
#include <cmath>
#include <cstring>
#include <string>
#include <vector>

#include "cuda/runtime.h"
#include "gemm/batched/elementwise.h"
#include "gemm/cublaslt/batched.h"
#include "gemm/fallback/steps.h"
#include "gemm/quantizer.h"
#include "gemm/select.h"
#include "quant/jobs.h"

namespace turnout::gemm::cublaslt {
namespace {

// Off every tile. The first group is another shard's, and some rows follow the last.
constexpr std::array<int32_t, 8> kSizes{3, 0, 150, 1, 0, 271, 64, 0};
constexpr int32_t kGroups = kSizes.size() - 1;
constexpr int32_t kRows = 496;
constexpr int kIn = 160;
constexpr int kOut = 192;

uint32_t mix(uint64_t seed, uint64_t index) {
  const uint64_t bits = (seed * 7919 + index + 1) * 0x9E3779B97F4A7C15;
  return static_cast<uint32_t>((bits ^ (bits >> 29)) * 0xBF58476D1CE4E5B9 >> 40);
}

// Sums of products of these are exact in float32, in any order. Their size varies from line to line and from
// block to block in both directions, so that a scale in the wrong place shows.
float sample_value(uint64_t seed, int64_t row, int64_t col) {
  const uint32_t shift =
      mix(seed + 1, row) % 3 + mix(seed + 2, col) % 3 + mix(seed, row / 32 * 64 + col / 32) % 3;
  return std::ldexp(static_cast<float>(mix(seed + 3, row * 1024 + col) % 7) - 3, static_cast<int>(shift) - 6);
}

size_t bytes_of(const MatrixStack& packed) {
  return packed.count * packed.stride * size_of(packed.first.dtype);
}

void upload(const Stage& stage, void* to, const void* from, size_t bytes) {
  if (!stage.runs()) return;
  const Queue& queue = stage.queue();
  queue.run([&] { std::memcpy(to, from, bytes); },
            [&] { cuda::copy_to_device(to, from, bytes, queue.stream); });
}

// Floats, or else E4M3 codes, or else 8-bit scales. Rows are whole multiples of 16 bytes.
MatrixStack sample(Stage& stage, uint64_t seed, DType dtype, int64_t count, int64_t rows, int64_t cols) {
  const MatrixStack stack = stage.take_stack(dtype, count, rows, cols);
  if (!stage.runs()) return stack;
  std::vector<uint8_t> bytes(bytes_of(stack));
  const Matrix host = Matrix::packed(bytes.data(), dtype, count * rows, cols);
  for (int64_t i = 0; i < host.rows * cols; ++i) {
    if (size_of(dtype) > 1) {
      host.store_float(i / cols, i % cols, sample_value(seed, i / cols, i % cols));
    } else {
      bytes[i] = dtype == DType::kFloat8E4M3 ? 0x30 | (mix(seed, i) & 0x8F) : 124 + mix(seed, i) % 4;
    }
  }
  upload(stage, stack.first.data, bytes.data(), bytes.size());
  return stack;
}

// Whole buffers, which started out equal, so a write in the wrong place shows too.
void compare(const Stage& stage, const MatrixStack& theirs, const MatrixStack& ours) {
  if (!stage.runs()) return;
  const Queue& queue = stage.queue();
  const int64_t length = ours.count * ours.stride;
  const auto download = [&](const MatrixStack& stack, std::vector<uint8_t>& bytes) {
    bytes.resize(bytes_of(stack));
    queue.run([&] { std::memcpy(bytes.data(), stack.first.data, bytes.size()); },
              [&] { gpu::copy_to_host(bytes.data(), stack.first.data, bytes.size(), queue.stream); });
    return Matrix::packed(bytes.data(), stack.first.dtype, 1, length);
  };
  std::array<std::vector<uint8_t>, 2> memory;
  const Matrix got = download(theirs, memory[0]);
  const Matrix wanted = download(ours, memory[1]);
  int64_t wrong = 0;
  for (int64_t i = 0; i < length; ++i) {
    const float value = wanted.load_float(0, i);
    wrong += std::abs(got.load_float(0, i) - value) <= (std::abs(value) + 1) / 128 ? 0 : 1;
  }
  if (wrong > 0)
    fail(TURNOUT_DEVICE_ERROR, wrong, " of ", length, " results differ from those of turnout's kernels");
}

struct GroupedCase {
  const char* name;
  Kind kind;
  bool transposed;  // the weights, or their gradients, lie as [out, in]
  bool adds;        // a bias, or to a float32 gradient
};

constexpr std::array kGroupedCases{
    GroupedCase{"an fprop", Kind::kFprop, true, false},
    GroupedCase{"an fprop with a bias", Kind::kFprop, false, true},
    GroupedCase{"a dgrad", Kind::kDgrad, false, false},
    GroupedCase{"a wgrad", Kind::kWgrad, false, false},
    GroupedCase{"a wgrad that accumulates", Kind::kWgrad, true, true},
};

// Without its result.
Problem grouped_product(Stage& stage, const GroupedCase& chosen, DType dtype, bool has_factors) {
  Problem product{.kind = chosen.kind,
                  .groups = {stage.take<GroupSummary>(1), stage.take<GroupSpan>(kGroups), kGroups, kRows},
                  .a = Operand::rows(sample(stage, 10, dtype, 1, kRows, kIn).first)};
  const Matrix sizes = Matrix::packed(stage.take<int32_t>(kSizes.size()), DType::kInt32, kSizes.size(), 1);
  upload(stage, sizes.data, kSizes.data(), sizeof(kSizes));
  if (stage.runs()) fill_group_table(stage.queue(), sizes, {1}, product.groups);
  if (chosen.kind == Kind::kWgrad) {
    product.b = Operand::rows(sample(stage, 20, dtype, 1, kRows, kOut).first);
    product.epilogue.accumulate = chosen.adds;
  } else {
    product.b = {chosen.transposed ? sample(stage, 20, dtype, kGroups, kOut, kIn).transposed()
                                   : sample(stage, 20, dtype, kGroups, kIn, kOut)};
    if (chosen.adds) product.epilogue.bias = sample(stage, 30, dtype, 1, kGroups, kOut).first;
  }
  if (has_factors) {
    const Matrix factors = sample(stage, 40, DType::kFloat32, 1, 1, round_up(kGroups, 4)).first;
    product.b.scales = group_factors(factors.at<float>(0), kGroups);
  }
  return product;
}

void try_grouped(Stage stage, const GroupedCase& chosen, DType dtype, const Recipe& recipe,
                 const Multiply& multiply) {
  const Problem product = grouped_product(stage, chosen, dtype, !recipe && chosen.adds);
  const bool is_wgrad = chosen.kind == Kind::kWgrad;
  const bool transposes = is_wgrad && chosen.transposed;
  const auto compute = [&](const auto& run_product) {
    const MatrixStack out = is_wgrad ? sample(stage, 50, chosen.adds ? DType::kFloat32 : dtype, kGroups,
                                              transposes ? kOut : kIn, transposes ? kIn : kOut)
                                     : sample(stage, 50, dtype, 1, kRows, kOut);
    Problem whole = product;
    whole.out = {transposes ? out.transposed() : out};
    Quantizer quantizer(stage, recipe, whole);
    is_wgrad ? quantizer.activations() : quantizer.weights();
    (chosen.kind == Kind::kFprop ? quantizer.activations() : quantizer.gradients()).multiply(run_product);
    return out;
  };
  const MatrixStack ours = compute([](const Stage& rest, const Problem& whole) { gemm::run(rest, whole); });
  const MatrixStack theirs = compute([&](const Stage& rest, const Problem& whole) {
    if (!takes(whole)) fail(TURNOUT_INTERNAL_ERROR, "the backend does not take its own trial");
    run(rest, whole, multiply);
  });
  compare(stage, theirs, ours);
}

// An MXFP8 operand with swizzled scales, and its values in bfloat16.
std::pair<batched::Operand, MatrixStack> batched_operand(Stage& stage, uint64_t seed, int lines,
                                                         bool transposed) {
  constexpr int kBatches = 3;
  const int rows = transposed ? kIn : lines;
  const int cols = transposed ? lines : kIn;
  const quant::ScaleGrid grid = quant::scale_grid({}, transposed, rows, cols);
  MatrixStack scales = sample(stage, seed, DType::kUInt8, kBatches, 1, grid.size());
  scales.first = Matrix::packed(scales.first.data, DType::kUInt8, grid.padded_outer, grid.padded_inner);
  const batched::Operand operand{sample(stage, seed + 1, DType::kFloat8E4M3, kBatches, rows, cols),
                                 transposed, scales, true, transposed};
  const MatrixStack values = stage.take_stack(DType::kBFloat16, kBatches, rows, cols);
  stage.launch(quant::DequantizeJob{.from = operand.quantized(), .columnwise = transposed, .out = values});
  return {operand, transposed ? values.transposed() : values};
}

// With a bias in the fprop, and adding to a float32 result in the wgrad.
void try_batched(Stage stage, Kind kind) {
  constexpr int kLines = 96;
  const auto [left, left_values] = batched_operand(stage, 10, kLines, kind == Kind::kWgrad);
  const auto [right, right_values] = batched_operand(stage, 20, kOut, kind != Kind::kFprop);
  const int64_t batches = left.stored.count;
  const DType dtype = kind == Kind::kWgrad ? DType::kFloat32 : DType::kBFloat16;
  const MatrixStack theirs = sample(stage, 50, dtype, batches, kLines, kOut);
  const MatrixStack ours = sample(stage, 50, dtype, batches, kLines, kOut);
  MatrixStack bias = sample(stage, 30, dtype, batches, 1, kOut);
  bias.first.rows = kLines;
  bias.first.row_stride = 0;
  const auto addend_of = [&](const MatrixStack& out) {
    if (kind == Kind::kDgrad) return MatrixStack{};
    return kind == Kind::kFprop ? bias : out;
  };
  const float beta = kind == Kind::kDgrad ? 0 : 1;
  constexpr int64_t kWorkspaceBytes = int64_t{4} << 20;
  [[maybe_unused]] void* workspace = stage.take<uint8_t>(kWorkspaceBytes);
  if (!stage.runs()) return;
  batched::run(stage.queue(),
               {.out = ours, .left = left_values, .right = right_values, .c = addend_of(ours), .beta = beta});
  if constexpr (kWithCuda) {
    const batched::Product product{
        .left = left, .right = right, .c = addend_of(theirs), .out = theirs, .beta = beta};
    if (!cuda::blas_multiply(stage.queue().stream, batched::column_major(product), workspace,
                             kWorkspaceBytes))
      fail(TURNOUT_UNSUPPORTED, "cuBLASLt has no kernel for it");
  }
  compare(stage, theirs, ours);
}

// As a call of the C API would, with a workspace of its own.
void perform(DLDevice device, void* stream, const std::string& name,
             const std::function<void(Stage)>& sequence) {
  size_t bytes = 0;
  turnout_context context{sizeof(turnout_context), stream, nullptr, 0, &bytes};
  const auto call_once = [&] {
    int64_t length = 0;
    const DLTensor nothing{nullptr, device, 1, {kDLUInt, 8, 1}, &length};
    Call call(&context);
    call.input(&nothing, "the trial");
    Stage::perform(call, sequence);
  };
  try {
    call_once();
    std::shared_ptr<void> workspace;
    Queue{device.device_type == kDLCUDA}.run(
        [&] { workspace = std::make_shared_for_overwrite<uint8_t[]>(bytes); },
        [&] { workspace = cuda::allocate(bytes, stream); });
    context = {sizeof(turnout_context), stream, workspace.get(), bytes, nullptr};
    call_once();
  } catch (const cuda::OutOfMemory&) {
    throw;
  } catch (const Error& error) {
    fail(error.status(), "in ", name, ", ", error.what());
  }
}

}  // namespace

void hold_trial(turnout_path path, DLDevice device, void* stream, const Multiply& multiply) {
  if (path == TURNOUT_PATH_BATCHED_MXFP8) {
    for (const Kind kind : {Kind::kFprop, Kind::kDgrad, Kind::kWgrad})
      perform(device, stream, "a batched product", [&](const Stage& stage) { try_batched(stage, kind); });
    return;
  }
  // The second round has float16, or else gradients in E5M2.
  for (const bool second : {false, true}) {
    const bool in_mxfp8 = path == TURNOUT_PATH_GROUPED_MXFP8;
    const DType dtype = second && !in_mxfp8 ? DType::kFloat16 : DType::kBFloat16;
    Recipe recipe;
    if (in_mxfp8)
      recipe.rules = quant::kRecipes[TURNOUT_RECIPE_MXFP8].with(second ? TURNOUT_RECIPE_E5M2_GRADIENTS : 0);
    for (const GroupedCase& chosen : kGroupedCases) {
      perform(device, stream, chosen.name,
              [&](const Stage& stage) { try_grouped(stage, chosen, dtype, recipe, multiply); });
    }
  }
}

}  // namespace turnout::gemm::cublaslt
