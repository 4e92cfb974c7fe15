// Small steps that take one thread for each item.
#pragma once

#include <cstdint>

#include "core/parallel.h"
#include "core/queue.h"

namespace turnout {

// A .cu file instantiates it for each kind of work.
template <typename Work>
void for_each_item_gpu(void* stream, int64_t items, const Work& work);

// Calls work(item), in any order.
template <typename Work>
void for_each_item(const Queue& queue, int64_t items, const Work& work) {
  const auto run_on_cpu = [&](int64_t begin, int64_t end) {
    for (int64_t item = begin; item < end; ++item) work(item);
  };
  queue.run([&] { parallel_for(items, 8192, run_on_cpu); },
            [&] { for_each_item_gpu(queue.stream, items, work); });
}

}  // namespace turnout
