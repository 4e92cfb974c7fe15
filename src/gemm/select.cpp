#include "gemm/select.h"

#include <algorithm>
#include <array>

#include "core/settings.h"
#include "cuda/device.h"
#include "cuda/runtime.h"
#include "gemm/cpu/backend.h"
#include "gemm/cublaslt/backend.h"
#include "gemm/cublaslt/verdict.h"
#include "gemm/fallback/fallback.h"
#include "gemm/sm80/backend.h"
#include "gemm/sm90/backend.h"
#include "gemm/sm90/large_packed/backend.h"
#include "gemm/sm90/packed/backend.h"

namespace turnout::gemm {
namespace {

// The thresholds. Those on rows count the mean of a group. All but the last three were measured on an H100.

// Up to here, Hopper multiplies packed weights faster in tiles of 16 or 32 rows than in its large ones.
constexpr int64_t kMostLowTileRows = 24;
// Beyond this, Hopper's tiles for few rows no longer share an SM, and the portable kernel is faster on lines
// of codes up to that long.
constexpr int64_t kMostSharingRows = 4;
constexpr int kLongestShortLine = 128;
// Up to here, they also beat the FP8 tensor cores under a recipe, by rounding the rows as they load them.
constexpr int64_t kMostRoundedRows = 1;
// Beyond this, one pass through scratch costs less than large tiles' dequantizing for every 128 rows, unless
// it leaves scales along the sum.
constexpr int64_t kMostLargeTileRows = 1536;
// The same for an fprop that does not gather, where large tiles first reorder every row.
constexpr int64_t kMostReorderedRows = 896;
// Up to here, the kernels for few rows beat dequantizing the weights into scratch.
constexpr int64_t kMostPackedRows = 256;
static_assert(kMostPackedBatchRows <= kMostPackedRows);
constexpr int64_t kMostPortableFloat16Rows = 96;
// Up to this many bytes of weights, one token gains more from its missing sort and sum than it loses in the
// portable kernel.
constexpr int64_t kMostTokenBytes = int64_t{128} << 20;
// Up to here products only stream their weights, and two that share a launch save 4 to 10 µs. They must
// gather.
constexpr int64_t kMostStreamingRows = 64;
// A loader gathers a row once for each tile of columns, while a copy is made once and then loaded by TMA. At
// these widths of p the two take the same time. A dgrad shares its copy with a wgrad, which gains most from
// one.
constexpr int64_t kWidestGatheringFprop = 1792;
constexpr int64_t kWidestGatheringDgrad = 512;
constexpr int64_t kWidestGatheringWgrad = 640;
// Up to these widths of p, a product gains by gathering FP8 codes and quantizing its own results. A wider one
// loses more on its idle tensor cores than a pass over the results takes.
constexpr int64_t kWidestQuantizingFprop = 1536;
constexpr int64_t kWidestQuantizingDgrad = 512;
// A shard's batch is cut into parts to keep its scratch below the first, but only down to the second: with
// fewer rows, a part would spend its time on reading the weights again.
constexpr int64_t kSmallScratchBytes = int64_t{512} << 20;
constexpr int64_t kLeastRowsInPart = 256;
// For dequantized weights, where the fallback is all but certain not to run.
constexpr int64_t kUnlikelyScratchBytes = int64_t{16} << 20;

bool has_at_most(int64_t mean_rows, const Problem& product) {
  return product.groups.likely_rows() <= mean_rows * product.groups.count;
}

// How many of this machine's GPUs are Hoppers. A rehearsal knows that much, though not the card.
enum class Hoppers : uint8_t { kNone, kPerhaps, kAll };

Hoppers hoppers() {
#if TURNOUT_WITH_CUDA
  const auto devices = cuda::visible_devices();
  const auto count = std::ranges::count(devices, 90, &cuda::DeviceInfo::compute_capability);
  if (!devices.empty() && count == std::ssize(devices)) return Hoppers::kAll;
  if (devices.empty() || count > 0) return Hoppers::kPerhaps;
#endif
  return Hoppers::kNone;
}

bool large_tiles_beat_scratch(const Problem& product) {
  if (product.b.quantized == nullptr || product.by_recipe) return false;
  const quant::Format& format = product.b.quantized->format;
  const bool rounds_under_scales = product.kind == Kind::kDgrad && format.blocking == quant::Blocking::kRow;
  const bool reorders_all = product.kind == Kind::kFprop && !product.a.gathered;
  return product.batch_invariant ||
         has_at_most(reorders_all ? kMostReorderedRows : kMostLargeTileRows, product) ||
         (format.has_float_scales() && !rounds_under_scales) || !fallback::can_gather(product);
}

// Whether Hopper's large tiles will take packed weights, unless their addresses or a setting forbid it.
bool expects_large_tiles([[maybe_unused]] const Problem& product,
                         [[maybe_unused]] Hoppers least = Hoppers::kAll) {
#if TURNOUT_WITH_CUDA
  return large_tiles_beat_scratch(product) && sm90::large_packed::takes_shapes(product) && hoppers() >= least;
#else
  return false;
#endif
}

bool pays_whole(const Problem& product, const Card& card) {
  if (quantizes_results(product)) {
    return has_at_most(kMostStreamingRows, product) ||
           product.product_width() <=
               (product.kind == Kind::kFprop ? kWidestQuantizingFprop : kWidestQuantizingDgrad);
  }
  if (product.b.quantized == nullptr)
    return product.next == nullptr || has_at_most(kMostStreamingRows, product);
  // A recipe keeps to one order of its terms, whatever the batch.
  if (product.by_recipe) return false;
  if (product.next != nullptr && card.compute_capability > 0) return has_at_most(kMostLowTileRows, product);
  return product.batch_invariant || has_at_most(kMostPackedRows, product) ||
         (card.compute_capability > 0 && product.a.gathered && !fallback::can_gather(product) &&
          expects_large_tiles(product));
}

bool has_short_sums(const Problem& product) {
  const quant::QuantizedTensor* weight = product.b.quantized;
  return weight != nullptr && weight->format.code_bytes(weight->cols) <= kLongestShortLine &&
         !has_at_most(kMostSharingRows, product) && has_at_most(kMostLowTileRows, product);
}

[[maybe_unused]] bool pays_on_hopper(const Problem& product, const Card& card) {
  return pays_whole(product, card) && !has_short_sums(product) &&
         (product.next == nullptr || !has_short_sums(*product.next));
}

bool pays_in_portable(const Problem& product, const Card& card) {
  // Hopper may still take one of the two.
  if (product.next != nullptr && card.compute_capability == 90 && !card.portable) return false;
  return pays_whole(product, card) &&
         (product.b.quantized == nullptr || product.a.dtype() != DType::kFloat16 || product.batch_invariant ||
          has_at_most(kMostPortableFloat16Rows, product));
}

int64_t bytes_for_token(const Problem& product) {
  const Matrix& rows = product.a.matrix();
  const int64_t line_bytes = product.b.quantized != nullptr
                                 ? product.b.quantized->format.code_bytes(product.b.quantized->cols)
                                 : rows.cols * size_of(rows.dtype);
  return product.groups.rows * product.product_width() * line_bytes;
}

[[maybe_unused]] bool pays_in_large_tiles(const Problem& product, const Card& /*card*/) {
  return large_tiles_beat_scratch(product) &&
         (product.kind == Kind::kDgrad || !has_at_most(kMostLowTileRows, product));
}

// Decoding only streams its weights, which our kernels do in fewer launches.
[[maybe_unused]] bool pays_in_cublaslt(const Problem& product, const Card& card) {
  return (card.paths & cublaslt::path_of(product)) != 0 && !product.batch_invariant &&
         (!has_at_most(kMostStreamingRows, product) || settings().cublaslt == CublasLtUse::kAlways);
}

// The last one for the GPU takes a product by its shapes and types alone, so that the size of the workspace
// can be found without knowing the card, the strides or the addresses.
constexpr std::array kBackends{
#if TURNOUT_WITH_CUDA
    Backend{"hopper", 90, 90, pays_in_large_tiles, sm90::large_packed::takes, sm90::large_packed::run,
            [](const Problem& product) {
              const bool might = pays_in_large_tiles(product, {}) && hoppers() != Hoppers::kNone;
              return might ? sm90::large_packed::workspace(product) : 0;
            }},
    Backend{"hopper", 90, 90, pays_on_hopper, sm90::takes, sm90::run},
    Backend{.name = "cublaslt",
            .oldest = cublaslt::kOldestCapability,
            .newest = cublaslt::kNewestCapability,
            .pays = pays_in_cublaslt,
            .takes = cublaslt::takes,
            .attempt =
                [](const Stage& stage, const Problem& product) {
                  return cublaslt::attempt(stage, product, cuda::blas_multiply_groups);
                }},
    Backend{"portable", cuda::kOldestCapability, INT32_MAX, pays_in_portable, sm80::takes, sm80::run},
#else
    // A call on a GPU is rehearsed before it is refused.
    Backend{"portable", cuda::kOldestCapability, INT32_MAX, pays_in_portable, sm80::takes, nullptr},
#endif
    Backend{"cpu", 0, 0, pays_whole, cpu::takes, cpu::run},
};

Card least_card(const Queue& queue) { return {queue.on_gpu ? cuda::kOldestCapability : 0}; }

Card current_card(const Queue& queue) {
  Card card;
  queue.run([] {},
            [&] {
              const cuda::DeviceInfo& device = cuda::current_device();
              card = card_of(device.index, device.compute_capability);
            });
  return card;
}

// A rehearsal does not know the card, so it makes the attempt if any card of this machine might.
bool attempt(const Stage& stage, const Problem& product) {
  if (!stage.queue().on_gpu || cublaslt::possible_paths() == 0) return false;
  const Card hoped_for{.compute_capability = cublaslt::kOldestCapability,
                       .paths = cublaslt::possible_paths()};
  const Backend* backend = select(product, stage.runs() ? current_card(stage.queue()) : hoped_for);
  return backend != nullptr && backend->attempt != nullptr && backend->attempt(stage, product);
}

bool is_empty(const Problem& product) {
  if (product.next != nullptr || product.last_out) return false;
  if (product.kind == Kind::kWgrad && product.out.matrix().rows == 0) return true;
  const bool for_each_group = product.kind == Kind::kWgrad || product.kind == Kind::kBgrad;
  return (for_each_group ? product.groups.count : product.groups.rows) == 0 || product.output_width() == 0;
}

}  // namespace

bool Backend::runs_on(const Card& card) const {
  const int capability =
      card.portable ? min_of(card.compute_capability, cuda::kOldestCapability) : card.compute_capability;
  return capability >= oldest && capability <= newest;
}

std::span<const Backend> backends() { return std::span(kBackends).subspan(kWithCuda ? 0 : 1); }

Card card_of(int device, int compute_capability) {
  return {cublaslt::assumed_capability(compute_capability), settings().force_portable,
          cublaslt::passed_paths(device)};
}

const Backend* select(const Problem& product, const Card& card) {
  for (const Backend& backend : kBackends) {
    if (backend.runs_on(card) && backend.pays(product, card) && backend.takes(product)) return &backend;
  }
  return nullptr;
}

void run(Stage stage, const Problem& product) {
  if (is_empty(product) || attempt(stage, product)) return;
  const Queue& queue = stage.queue();
  int64_t bytes = 0;
  for (const Backend& backend : kBackends) {
    if (backend.workspace != nullptr && (backend.oldest > 0) == queue.on_gpu)
      bytes = max_of(bytes, backend.workspace(product));
  }
  void* workspace = Stage(stage).take<char>(bytes);
  Card card = stage.runs() ? current_card(queue) : least_card(queue);
  card.paths = 0;
  const Backend* backend = select(product, card);
  if (backend == nullptr) return fallback::run(stage, product);
  if (stage.runs()) backend->run(queue.stream, product, workspace);
}

// Each slot has blocks of its own, on any SM, so most slots must be local and the card must be ours.
bool attempt(const Stage& stage, const OneToken& token) {
  const GroupTable& groups = token.product.groups;
  if (!stage.runs() || !stage.queue().on_gpu || groups.count == 0 || groups.rows == 0 ||
      2 * groups.likely_rows() < groups.rows || settings().sm_limit != 0)
    return false;
  [[maybe_unused]] const bool is_small =
      bytes_for_token(token.product) + bytes_for_token(*token.product.next) <= kMostTokenBytes;
#if TURNOUT_WITH_CUDA
  const Card card = current_card(stage.queue());
  const bool is_hopper = card.compute_capability == 90 && !card.portable;
  if (is_hopper && packed::sm90::takes(token)) {
    packed::sm90::run(stage.queue().stream, token);
    return true;
  }
  if (is_small && !(is_hopper && token.product.b.quantized != nullptr) && sm80::takes_one_token(token)) {
    sm80::run_one_token(stage.queue().stream, token);
    return true;
  }
#endif
  return false;
}

bool gathers_in_loader(const Queue& queue, const Problem& product) {
  if (product.by_recipe || product.rounds_rows) return true;  // whatever rounds them does
  // Large tiles reorder an fprop's rows first, and the tokens are fewer than their sorted copies. In a dgrad,
  // gathering would hold up the loads of the scales.
  const bool fprop = product.kind == Kind::kFprop;
  if (queue.on_gpu && expects_large_tiles(product, fprop ? Hoppers::kAll : Hoppers::kPerhaps)) return fprop;
  if (select(product, least_card(queue)) == nullptr && !fallback::can_gather(product)) return false;
  if (!queue.on_gpu || has_at_most(kMostStreamingRows, product)) return true;
  if (product.kind == Kind::kWgrad)
    return (product.b.gathered ? product.a : product.b).matrix().cols <= kWidestGatheringWgrad;
  return product.product_width() <=
         (product.kind == Kind::kFprop ? kWidestGatheringFprop : kWidestGatheringDgrad);
}

bool gathers_freely(const Stage& stage, const Problem& product) {
  if (!stage.runs() || !stage.queue().on_gpu || product.by_recipe || product.has_quantized_operand() ||
      !product.a.matrix().rows_aligned())
    return false;
  const Card card = current_card(stage.queue());
  return std::ranges::all_of(kBackends, [&](const Backend& backend) {
    return !backend.runs_on(card) || backend.takes == sm80::takes;
  });
}

bool gathers_codes(const Stage& stage, const Problem& product) {
  return stage.runs() && select(product, current_card(stage.queue())) != nullptr;
}

bool rounds_rows_in_loader(const Queue& queue, const GroupTable& groups) {
  return queue.on_gpu && groups.likely_rows() <= kMostRoundedRows * groups.count &&
         hoppers() == Hoppers::kAll;
}

int64_t dequantized_bytes(const Queue& queue, const Problem& product) {
  return queue.on_gpu && expects_large_tiles(product)
             ? min_of(settings().dequantized_bytes, kUnlikelyScratchBytes)
             : settings().dequantized_bytes;
}

int64_t parts_of_batch(const GroupTable& groups, int64_t row_bytes) {
  if (groups.count == 0) return 1;
  const int64_t wanted =
      min_of(ceil_div(groups.rows * row_bytes, kSmallScratchBytes), groups.all_groups / groups.count);
  return max_of<int64_t>(min_of(wanted, groups.likely_rows() / groups.count / kLeastRowsInPart), 1);
}

}  // namespace turnout::gemm
