// Numbered ranges in `torch.profiler`'s profile, by which a dump finds the time of each event.
#pragma once

#include <ATen/record_function.h>

#include <atomic>

#include "support.h"

namespace ruda {

// trace/events.py has these names too, and says what each range covers.
inline constexpr Text kOpRange = "ruda_fusion::op", kPlanRange = "ruda_fusion::plan";

inline bool is_profiled() {
  return at::getStepCallbacksUnlessEmpty(at::RecordScope::FUNCTION).has_value();
}

// A range that lasts for as long as this lives. Without a profiler there is none.
class ProfileRange {
 public:
  // The profile has it as the range's sequence number. It is 0 if there is no range.
  int64_t number = 0;

  explicit ProfileRange(Text name) {
    if (is_profiled()) open(name);
  }

 private:
  RARELY void open(Text name) {
    number = next_number_++;
    range_ = std::make_unique<at::RecordFunction>(at::RecordScope::FUNCTION);
    range_->before(name, c10::ArrayRef<const c10::IValue>(), number);
  }

  std::unique_ptr<at::RecordFunction> range_;
  // Autograd's sequence numbers stay far below this.
  inline static std::atomic<int64_t> next_number_ = int64_t(1) << 40;
};

}  // namespace ruda
