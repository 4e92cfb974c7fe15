#include <algorithm>
#include <optional>
#include <utility>

#include "core/call.h"
#include "cuda/device.h"
#include "gemm/batched/elementwise.h"
#include "gemm/batched/pieces.h"
#include "gemm/cublaslt/verdict.h"
#include "turnout/batched.h"

namespace turnout::gemm::batched {
namespace {

constexpr int64_t kMaxQuantizedLength = int64_t{1} << 30;

// A buffer with the leading dimension and the stride that the caller gave it.
struct Strided {
  Tensor buffer;
  int64_t ld;
  int64_t stride;

  const char* name() const { return buffer.name(); }

  int64_t capacity() const {
    int64_t last = 0;
    for (int axis = 0; axis < buffer.rank(); ++axis) last += (buffer.size(axis) - 1) * buffer.stride(axis);
    return buffer.numel() == 0 ? 0 : last + 1;
  }

  // `count` matrices of `runs` contiguous runs of `length` elements: the columns of BLAS, and our rows.
  MatrixStack view(int64_t count, int64_t runs, int64_t length, bool may_repeat = false) const {
    require(ld >= length || (may_repeat && ld == 0), "ld", name(), " must be ", may_repeat ? "0 or " : "",
            "at least the ", length, " rows that ", name(), " has as stored, got ", ld);
    require(stride >= 0, "stride_", name(), " must not be negative, got ", stride);
    const __int128 needed = __int128{count - 1} * stride + __int128{runs - 1} * ld + length;
    require(count == 0 || runs == 0 || length == 0 || needed <= capacity(), name(), " must hold ", count,
            " matrices of ", length, " by ", runs, " at ld", name(), " = ", ld, " and stride_", name(), " = ",
            stride, ", got a buffer of ", capacity(), " elements");
    // A step that is never taken may be anything, and must not reach address arithmetic or cuBLASLt.
    const int64_t pitch = runs > 1 || ld == 0 ? ld : scratch_pitch(length);
    return {{buffer.data(), runs, length, pitch, 1, buffer.dtype()}, count, count > 1 ? stride : 0};
  }
};

// The fields of A or B.
struct Factor {
  Strided strided;
  Tensor scale;
  uint32_t format;  // a caller's value need not be one of the enum's
  bool transposed;
  bool swizzled;
  bool blocks_across;
};

bool overlaps_itself(const MatrixStack& stack) {
  std::pair few(stack.count, stack.stride);
  std::pair many(stack.first.rows, stack.first.row_stride);
  if (few.first > many.first) std::swap(few, many);
  const int64_t length = stack.first.cols;
  if (many.first > 1 && many.second < length) return true;
  // Two runs meet if some steps along one axis come within a run's length of some along the other.
  for (int64_t steps = 1; steps < few.first; ++steps) {
    const int64_t offset = steps * few.second;
    const int64_t below = std::min(offset / many.second, many.first - 1);
    const int64_t gap = offset - below * many.second;
    if (gap < length) return true;
    if (below == many.first - 1) return false;
    if (many.second - gap < length) return true;
  }
  return false;
}

MatrixStack read_scales(const Tensor& scale, const Operand& operand) {
  scale.expect_dtype({DType::kUInt8, DType::kFloat8E8M0});
  const int64_t count = operand.stored.count;
  const quant::ScaleGrid grid =
      quant::scale_grid({}, operand.columnwise, static_cast<int>(operand.stored.first.rows),
                        static_cast<int>(operand.stored.first.cols));
  if (operand.swizzled) {
    scale.expect_contiguous();
    require(scale.numel() == __int128{count} * grid.size(), scale.name(), " must have ", grid.size(),
            " swizzled scales for each of the ", count, " batches, got ", scale.numel(), " in all");
    return {Matrix::packed(scale.data(), scale.dtype(), grid.padded_outer, grid.padded_inner), count,
            grid.size()};
  }
  std::pair<int64_t, int64_t> bare(grid.outer, grid.inner);
  std::pair<int64_t, int64_t> shape(grid.padded_outer, grid.padded_inner);
  if (grid.inner_first) {
    std::swap(bare.first, bare.second);
    std::swap(shape.first, shape.second);
  }
  if (scale.rank() == 3 && std::pair(scale.size(1), scale.size(2)) == bare) shape = bare;
  const MatrixStack stack = scale.expect_shape({count, shape.first, shape.second}).stack();
  return grid.inner_first ? stack.transposed() : stack;
}

Operand read_operand(const Factor& factor, int64_t count, int64_t lines, int64_t depth) {
  const Tensor& buffer = factor.strided.buffer;
  const char* name = buffer.name();
  Operand operand{.stored = factor.transposed ? factor.strided.view(count, depth, lines)
                                              : factor.strided.view(count, lines, depth),
                  .transposed = factor.transposed};
  const uint32_t format = factor.format;
  if (!factor.scale) {
    require(size_of(buffer.dtype()) > 1, name, "_scale is required for 8-bit codes, got none");
    buffer.expect_float();
    require(format == 0 && !factor.swizzled && !factor.blocks_across, name, "_format, ", name,
            "_swizzled and ", name, "_blocks_across must be 0 without ", name, "_scale");
    return operand;
  }
  require(format <= TURNOUT_FORMAT_MXFP8_E5M2, name, "_format must be MXFP8 or MXFP8_E5M2, got ", format);
  require(std::max(lines, depth) <= kMaxQuantizedLength, name,
          " must have at most 2^30 rows and columns in MXFP8, got ", std::max(lines, depth));
  const DType codes = format == TURNOUT_FORMAT_MXFP8 ? DType::kFloat8E4M3 : DType::kFloat8E5M2;
  buffer.expect_dtype({DType::kUInt8, codes});
  operand.stored.first.dtype = codes;
  operand.swizzled = factor.swizzled;
  operand.columnwise = factor.transposed != factor.blocks_across;
  operand.scales = read_scales(factor.scale, operand);
  return operand;
}

void read_operands(Call& call, const turnout_strided_batched_gemm_args& args, Product& product) {
  const Factor a{{call.input(args.a, "a"), args.lda, args.stride_a},
                 call.optional_input(args.a_scale, "a_scale"),
                 bit_cast<uint32_t>(args.a_format),
                 args.transpose_a == 0,
                 args.a_swizzled != 0,
                 args.a_blocks_across != 0};
  const Factor b{{call.input(args.b, "b"), args.ldb, args.stride_b},
                 call.optional_input(args.b_scale, "b_scale"),
                 bit_cast<uint32_t>(args.b_format),
                 args.transpose_b != 0,
                 args.b_swizzled != 0,
                 args.b_blocks_across != 0};
  product.right = read_operand(a, args.batch_count, args.m, args.k);
  product.left = read_operand(b, args.batch_count, args.n, args.k);
  if (!a.scale && !b.scale) b.strided.buffer.expect_dtype_of(a.strided.buffer);
  if (product.left.value_type() != product.right.value_type()) {
    const Tensor& plain = (a.scale ? b : a).strided.buffer;
    fail(TURNOUT_INVALID_TYPE, plain.name(), " must be bfloat16 or MXFP8 beside an MXFP8 operand, got ",
         name_of(plain.dtype()));
  }
}

bool is_empty(const MatrixStack& stack) {
  return stack.count == 0 || stack.first.rows == 0 || stack.first.cols == 0;
}

void read_results(Call& call, const turnout_strided_batched_gemm_args& args, Product& product) {
  const Strided d{call.output(args.d, "d").expect_float(), args.ldd, args.stride_d};
  const Strided c{call.optional_input(args.c, "c").expect_float(), args.ldc, args.stride_c};
  require(c.buffer || args.beta == 0, "c is required unless beta is 0, got beta = ", args.beta);
  product.out = d.view(args.batch_count, args.n, args.m);
  const MatrixStack addend = c.buffer ? c.view(args.batch_count, args.n, args.m, true) : MatrixStack{};
  if (is_empty(product.out)) return;
  require(!overlaps_itself(product.out), "d is an output and must not overlap itself, got ", args.batch_count,
          " matrices of ", args.m, " by ", args.n, " at ldd = ", d.ld, " and stride_d = ", d.stride);
  // A query may have no addresses.
  const auto is_output = [&](const MatrixStack& input) {
    return args.d->data != nullptr && !is_empty(input) && input.first.data == product.out.first.data;
  };
  require(!is_output(product.right.stored) && !is_output(product.left.stored),
          "d must not overlap a or b, got the address of one");
  if (args.beta == 0) return;
  product.c = addend;
  require(!is_output(addend) || (c.buffer.dtype() == d.buffer.dtype() &&
                                 addend.stride == product.out.stride && (args.n == 1 || c.ld == d.ld)),
          "c must have the type, ldd = ", d.ld, " and stride_d = ", d.stride,
          " of d to share its address, got ", name_of(c.buffer.dtype()), ", ", c.ld, " and ", c.stride);
}

void require_native_mxfp8(const Queue& queue) {
  int capability = 0;
  queue.run([] {},
            [&] { capability = cublaslt::assumed_capability(cuda::current_device().compute_capability); });
  if (capability / 10 == 10) return;
  const char* rule = "native_mxfp8 needs a Blackwell GPU of compute capability 10.x, got ";
  if (!queue.on_gpu) fail(TURNOUT_UNSUPPORTED, rule, "the CPU");
  fail(TURNOUT_UNSUPPORTED, rule, capability / 10, ".", capability % 10);
}

void strided_batched_gemm(Call& call, const turnout_strided_batched_gemm_args& args) {
  for (const auto& [name, size] : {std::pair("batch_count", args.batch_count), std::pair("m", args.m),
                                   std::pair("n", args.n), std::pair("k", args.k)}) {
    require(size >= 0 && size <= INT32_MAX, name, " must be between 0 and 2^31 - 1, got ", size);
  }
  Product product{.alpha = args.alpha, .beta = args.beta, .allow_tf32 = args.allow_tf32 != 0};
  read_operands(call, args, product);
  read_results(call, args, product);
  product.native_mxfp8 =
      args.native_mxfp8 != 0 && product.left.is_quantized() && product.right.is_quantized();

  const bool on_gpu = call.queue().on_gpu;
  std::optional<Pieces> pieces;
  if (!is_empty(product.out) && args.k > 0 && args.alpha != 0)
    pieces.emplace(call, product, choose_plan(product, on_gpu, on_gpu ? kGpuScratchBytes : kCpuScratchBytes));
  if (!call.ready()) return;
  if (product.native_mxfp8) require_native_mxfp8(call.queue());
  if (pieces) return pieces->run();
  if (!is_empty(product.out))
    run(call.queue(), Blend{.out = product.out, .c = product.c, .beta = product.beta});
}

}  // namespace
}  // namespace turnout::gemm::batched

turnout_status turnout_strided_batched_gemm(const turnout_strided_batched_gemm_args* args,
                                            const turnout_context* context) {
  return turnout::run_call("turnout_strided_batched_gemm", args, context,
                           turnout::gemm::batched::strided_batched_gemm);
}
