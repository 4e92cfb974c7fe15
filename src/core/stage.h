// A sequence of kernels whose steps take their scratch as they go, and give it back.
//
// The sequence is one function that is called twice: a rehearsal launches nothing and finds the most scratch
// in use at once, and the second call runs. What is taken from a copy of a Stage is free again when the copy
// goes, so a step takes its Stage by value, or by reference if its results lie in scratch.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/call.h"
#include "core/each.h"

namespace turnout {

class Stage {
 public:
  // Ends the checks of `call`, in place of Call::ready().
  template <typename Sequence>
  static void perform(Call& call, Sequence&& sequence) {
    Peak peak;
    sequence(Stage(call.queue(), kAlignment, &peak));
    const auto* scratch = call.scratch<uint8_t>(static_cast<int64_t>(peak.needed));
    if (!call.ready(max_of(peak.wished, peak.needed) - peak.needed)) return;
    Stage stage(call.queue(), reinterpret_cast<uintptr_t>(scratch), nullptr);
    stage.room_ = peak.needed + call.spare_bytes();
    sequence(stage);
  }

  // For a faster way that only some machines have, and whose scratch may therefore depend on the machine. A
  // query asks for that scratch, but a call does without. False unless it ran, and so in a rehearsal too.
  template <typename Sequence>
  bool perform_if_room(Sequence&& sequence) const {
    Peak peak{used_};
    Stage rehearsal(queue_, kAlignment, &peak);
    rehearsal.used_ = used_;
    sequence(rehearsal);
    if (!runs()) peak_->wished = max_of(peak_->wished, peak.needed);
    if (!runs() || peak.needed > room_) return false;
    sequence(*this);
    return true;
  }

  // For steps that are known to take none.
  static Stage without_scratch(const Queue& queue) { return {queue, 0, nullptr}; }

  const Queue& queue() const { return queue_; }
  bool runs() const { return peak_ == nullptr; }

  // As Call::scratch, and under its rules.
  template <typename T>
  T* take(int64_t count) {
    return static_cast<T*>(take_bytes(count, sizeof(T)));
  }

  // Every row starts on a multiple of 16 bytes.
  MatrixStack take_stack(DType dtype, int64_t count, int64_t rows, int64_t cols) {
    const int64_t pitch = round_up<int64_t>(cols, 16 / size_of(dtype));
    return {
        {take_bytes(count * rows * pitch, size_of(dtype)), rows, cols, pitch, 1, dtype}, count, rows * pitch};
  }
  Matrix take_matrix(DType dtype, int64_t rows, int64_t cols) {
    return take_stack(dtype, 1, rows, cols).first;
  }

  template <typename Job>
  void launch(const Job& job) const {
    if (runs()) run(queue_, job);
  }

  template <typename Work>
  void for_each(int64_t items, const Work& work) const {
    if (runs()) for_each_item(queue_, items, work);
  }

 private:
  static constexpr size_t kAlignment = 256;
  static constexpr size_t kMaxBytes = size_t{1} << 56;

  struct Peak {
    size_t needed = 0;
    size_t wished = 0;
  };

  Stage(const Queue& queue, uintptr_t base, Peak* peak) : queue_(queue), base_(base), peak_(peak) {}

  void* take_bytes(int64_t count, size_t element_bytes) {
    require(count >= 0 && static_cast<size_t>(count) < (kMaxBytes - used_) / element_bytes,
            "the workspace must stay below 2^56 bytes, got a further ", count, " elements");
    if (base_ == 0 && count > 0) fail(TURNOUT_INTERNAL_ERROR, "a step took scratch where there is none");
    const uintptr_t address = base_ + used_;
    used_ += round_up(count * element_bytes, kAlignment);
    if (peak_ != nullptr) peak_->needed = max_of(peak_->needed, used_);
    return reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr): a rehearsal has no memory
  }

  Queue queue_;
  uintptr_t base_;
  size_t used_ = 0;
  size_t room_ = 0;
  Peak* peak_;  // of a rehearsal
};

}  // namespace turnout
