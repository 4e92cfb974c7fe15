#include <span>
#include <vector>

#include "core/call.h"
#include "quant/descriptor.h"
#include "quant/jobs.h"
#include "turnout/quant.h"

namespace turnout::quant {
namespace {

// The arguments that say how many rows each split has.
class SplitSizes {
 public:
  SplitSizes(Call& call, const turnout_quantize_args& args, const QuantizedTensor& out)
      : on_device_(call.optional_input(args.sizes, "sizes")), out_(out) {
    const bool listed = args.host_sizes != nullptr || args.num_host_sizes != 0;
    require(out.is_split || (!on_device_ && !listed), "sizes must be left out unless out has splits");
    require(!on_device_ || !listed, "one of sizes and host_sizes must be left out, got both");
    on_device_.expect_index().expect_shape({out.parts});
    if (!out.is_split || on_device_) return;
    require(args.num_host_sizes == out.parts && (args.host_sizes != nullptr || out.parts == 0),
            "sizes or host_sizes must hold ", out.parts, " sizes, got ",
            args.host_sizes != nullptr ? args.num_host_sizes : 0);
    require(out.parts <= kMaxHostSplits, "a host list must have at most ", kMaxHostSplits,
            " sizes (a tensor may have ", kMaxSplits, "), got ", out.parts);
    on_host_ = {args.host_sizes, static_cast<size_t>(out.parts)};
    check(on_host_);
  }

  void fill_offsets(const Call& call) const {
    if (!out_.is_split) return;
    std::vector<int64_t> read;
    if (on_device_ && call.checks_values()) {
      read = call.read_indices(on_device_.matrix());
      check(read);
    }
    const Queue& queue = call.queue();
    queue.run([&] { fill_offsets_on_cpu(on_device_ ? std::span<const int64_t>(read) : on_host_, out_); },
              [&] {
                if (on_device_) return fill_offsets_on_gpu(queue.stream, on_device_.matrix(), out_);
                fill_offsets_on_gpu(queue.stream, on_host_, out_);
              });
  }

 private:
  void check(std::span<const int64_t> sizes) const {
    int64_t rows_left = out_.rows;
    for (size_t split = 0; split < sizes.size(); ++split) {
      require(sizes[split] >= 0, "sizes must not be negative, got ", sizes[split], " for split ", split);
      require(sizes[split] <= rows_left, "sizes must add up to at most the ", out_.rows, " rows, got ",
              sizes[split], " for split ", split, " with ", rows_left, " rows left");
      rows_left -= sizes[split];
    }
  }

  Tensor on_device_;
  std::span<const int64_t> on_host_;
  QuantizedTensor out_;
};

ScaleRule read_scale_rule(const turnout_quantize_args& args, const Format& format) {
  const auto rule = bit_cast<uint32_t>(args.scale_rule);
  require(rule <= TURNOUT_SCALE_RULE_DEEPGEMM, "scale_rule must be a turnout_scale_rule, got ", rule);
  require(
      rule != TURNOUT_SCALE_RULE_FLOOR || format.family == Family::kMxFp8 || format.family == Family::kMxFp4,
      "scale_rule 'floor' needs one of the MX formats");
  require(rule != TURNOUT_SCALE_RULE_DEEPGEMM ||
              (format.family == Family::kFp8 && !format.e5m2 && format.blocking != Blocking::kPart),
          "scale_rule 'deepgemm' needs fp8 with 1x128 or 128x128 blocks, or a scale for each row");
  return static_cast<ScaleRule>(rule);
}

Rounding read_rounding(Call& call, const turnout_quantize_args& args, const Format& format, DType input) {
  require(args.pow2 == 0 || format.family == Family::kFp8, "pow2 needs fp8 or fp8_e5m2");
  require(args.stochastic == 0 || format.family == Family::kNvFp4 || format.family == Family::kMxFp4,
          "a seed for stochastic rounding needs nvfp4 or mxfp4");
  require(args.stochastic != 0 || (args.seed == 0 && args.seed_tensor == nullptr),
          "seed and seed_tensor must be left out unless stochastic is set");
  return {.rule = read_scale_rule(args, format),
          .pow2 = args.pow2 != 0,
          .stochastic = args.stochastic != 0,
          .on_overflow = multiplier_on_overflow(format, input),
          .seed = read_seed(call, args.seed, args.seed_tensor)};
}

void quantize(Call& call, const turnout_quantize_args& args) {
  const Tensor x = call.input(args.x, "x").expect_float();
  const Descriptor out(call, args.out, "out", Access::kWrite);
  QuantizeJob job{.x = out.arrange_values(x), .out = out.tensor()};
  if (job.out.hadamard) {
    require(job.out.col.present, "the Hadamard transform applies to the column-wise copy, which is left out");
    if (x.dtype() != DType::kBFloat16) {
      fail(TURNOUT_INVALID_TYPE, "x must be bfloat16 for the Hadamard transform, got ", name_of(x.dtype()));
    }
  }
  job.rounding = read_rounding(call, args, job.out.format, x.dtype());
  const SplitSizes sizes(call, args, job.out);
  for (Copy* copy : {&job.out.row, &job.out.col}) {
    if (!copy->present || !job.out.format.scales_whole_parts()) continue;
    copy->global = Matrix::packed(call.scratch<float>(job.out.parts), DType::kFloat32, job.out.parts, 1);
  }
  if (job.out.is_split && call.queue().on_gpu) job.part_of_band = call.scratch<Part>(job.out.bands);
  if (!call.ready()) return;
  sizes.fill_offsets(call);
  run(call.queue(), job);
}

bool read_copy_choice(int32_t columnwise, const QuantizedTensor& tensor) {
  require(tensor.copy(columnwise != 0).present, "quantized must have a ", columnwise != 0 ? "column" : "row",
          "-wise copy, got only the other");
  return columnwise != 0;
}

void dequantize(Call& call, const turnout_dequantize_args& args) {
  const Descriptor from(call, args.quantized, "quantized", Access::kRead);
  const DequantizeJob job{.from = from.tensor(),
                          .columnwise = read_copy_choice(args.columnwise, from.tensor()),
                          .out = from.arrange_values(call.output(args.out, "out").expect_float())};
  if (!call.ready()) return;
  from.check_offsets(call);
  run(call.queue(), job);
}

void convert_scales(Call& call, const turnout_convert_scales_args& args) {
  const Descriptor from(call, args.quantized, "quantized", Access::kRead);
  const Format& format = from.tensor().format;
  require(format.scale_bytes() == 1, "quantized must have 8-bit scales, got ",
          format.has_float_scales() ? "FP8's float32" : "INT4's 16-bit", " ones");
  ConvertJob job{from.tensor(), from.tensor(), read_copy_choice(args.columnwise, from.tensor())};
  job.to.swizzled = args.swizzle != 0;
  const Copy scales_alone{.present = true,
                          .scales = from.arrange_scale_output(call.output(args.out, "out"), job.columnwise)};
  job.to.row = job.columnwise ? Copy() : scales_alone;
  job.to.col = job.columnwise ? scales_alone : Copy();
  if (!call.ready()) return;
  from.check_offsets(call);
  run(call.queue(), job);
}

}  // namespace
}  // namespace turnout::quant

turnout_status turnout_quantize(const turnout_quantize_args* args, const turnout_context* context) {
  return turnout::run_call("turnout_quantize", args, context, turnout::quant::quantize);
}

turnout_status turnout_dequantize(const turnout_dequantize_args* args, const turnout_context* context) {
  return turnout::run_call("turnout_dequantize", args, context, turnout::quant::dequantize);
}

turnout_status turnout_convert_scales(const turnout_convert_scales_args* args,
                                      const turnout_context* context) {
  return turnout::run_call("turnout_convert_scales", args, context, turnout::quant::convert_scales);
}
