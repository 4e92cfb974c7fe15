#include "gemm/batched/elementwise.h"

#include "core/parallel.h"

namespace turnout::gemm::batched {

void run(const Queue& queue, const Blend& blend) {
  constexpr int64_t kStripsPerRun = 64;
  const auto run_on_cpu = [&](int64_t begin, int64_t end) {
    for (int64_t strip = begin; strip < end; ++strip) {
      for (int lane = 0; lane < min_of<int64_t>(Blend::kLanes, blend.out.first.cols); ++lane)
        blend.accumulators ? blend.run_lane<false>(strip, lane) : blend.run_lane<true>(strip, lane);
    }
  };
  queue.run([&] { parallel_for(blend.strips(), kStripsPerRun, run_on_cpu); },
            [&] { run_on_gpu(queue.stream, blend); });
}

}  // namespace turnout::gemm::batched
