#include "gemm/quantized_beside.h"

#include "cuda/device.h"
#include "gemm/fallback/fallback.h"
#include "gemm/select.h"
#include "gemm/sm90/backend.h"

namespace turnout::gemm {

#if TURNOUT_WITH_CUDA
namespace {

// Fewer weights take a few microseconds, as a second launch does. At 320 rows in a group, an H100 gains
// nothing: the product is bound by memory too.
constexpr int64_t kLeastWeights = int64_t{1} << 24;
constexpr int64_t kLeastRows = 512;
// An SM quantizes a weight in the time in which it multiplies it by this many rows, with a margin.
constexpr int64_t kRowsPerWeight = 384;

// The SMs that are to quantize beside the product, or none. They would exceed a limit on SMs.
int sms_beside(const GroupTable& groups, const quant::QuantizeJob& job, const cuda::DeviceInfo& device) {
  const Matrix& x = job.x.first;
  const int64_t rows = groups.likely_rows() / groups.count;
  const bool can = groups.progress != nullptr && x.rows_aligned() && job.x.stride % 8 == 0 &&
                   x.row_stride >= x.cols && x.row_stride <= INT32_MAX && job.out.tiles() <= INT32_MAX &&
                   cuda::usable_sms() == device.sm_count;
  if (!can || groups.count < 2 || rows < kLeastRows || groups.count * x.rows * x.cols < kLeastWeights)
    return 0;
  return static_cast<int>(ceil_div(device.sm_count * kRowsPerWeight, rows + kRowsPerWeight));
}

}  // namespace
#endif

void run_with_weights(const Stage& stage, const Problem& product, [[maybe_unused]] const MatrixStack& weights,
                      const quant::QuantizeJob& job) {
#if TURNOUT_WITH_CUDA
  if (stage.runs() && stage.queue().on_gpu) {
    const cuda::DeviceInfo& device = cuda::current_device();
    const Backend* backend = select(product, card_of(device.index, device.compute_capability));
    if (backend == nullptr && quantizes_results(product)) {
      return fallback::store_then_quantize(stage, product, [&](const Stage& rest, const Problem& storing) {
        run_with_weights(rest, storing, weights, job);
      });
    }
    const int sms =
        backend != nullptr && backend->takes == sm90::takes ? sms_beside(product.groups, job, device) : 0;
    void* stream = stage.queue().stream;
    if (sms > 0)
      return sm90::run_scaled(stream, product, sm90::quantize_beside(stream, product, weights, sms));
  }
#endif
  stage.launch(job);
  run(stage, product);
}

}  // namespace turnout::gemm
