// One op's way through the recorder: it is recorded, or what it needs is flushed and it runs.
#pragma once

#include "recorder.h"

namespace ruda {

// As `broadcast_bytes` in limits.py.
class Broadcast {
 public:
  void add(const c10::TensorImpl& tensor) {
    c10::IntArrayRef shape = tensor.sizes_and_strides_.sizes_arrayref();
    for (size_t at = 0; at < shape.size(); ++at) {
      int64_t size = shape[shape.size() - 1 - at];
      at < sizes_.size() ? void(sizes_[at] = std::max(sizes_[at], size)) : sizes_.push_back(size);
    }
    itemsize_ = std::max<int64_t>(itemsize_, tensor.data_type_.itemsize());
  }

  double bytes() const {
    double total = itemsize_;
    for (int64_t size : sizes_) total *= size;
    return total;
  }

 private:
  // The last axis first.
  c10::SmallVector<int64_t, 6> sizes_;
  int64_t itemsize_ = 0;
};

// It is shown the arguments, then begun, and if the op then runs it is shown the results.
class Passage {
 public:
  Results results;

  Passage(Recorder& recorder, const Traits& traits) : recorder_(recorder), traits_(traits) {}
  EVERY_OP ~Passage() {
    if (!running_) return;
    std::lock_guard guard(recorder_.flusher.lock);
    land();
    if (cleared_) recorder_.flusher.mark_failed(*written_[0], cleared_);
  }

  EVERY_OP void argument(size_t at, const at::Tensor& tensor) {
    Storing kind = storing(tensor);
    worst_ = std::max(worst_, kind);
    if (kind == Storing::Hidden) return;
    elsewhere_ |= !tensor.is_cpu();
    if (traits_.fusible && !elsewhere_) broadcast_.add(*tensor.unsafeGetTensorImpl());
    read_.push_back(storage_of(tensor));
    if (!traits_.written[at]) return;
    written_.push_back(read_.back());
    destination_ = tensor.unsafeGetTensorImpl();
  }

  void argument(c10::Device device) { leaves_cpu_ |= !device.is_cpu(); }

  // False if the op was recorded, and must not run.
  EVERY_OP bool begin(const c10::OperatorHandle& op, c10::function_ref<Arguments()> boxed) {
    Flusher& flusher = recorder_.flusher;
    std::lock_guard guard(flusher.lock);
    if (recorder_.active) scope_ = recorder_.scope();
    if (scope_ && scope_->lines) event_.line = recorder_.host.line();
    if (!flusher.reusable.empty()) flusher.note_used(read_);
    if (is_opaque()) {
      event_.reason = worst_ == Storing::Hidden ? "not a plain tensor" : "not an ATen op";
      flusher.everything(traits_.name);
      flusher.reusable.clear();
    } else if (worst_ == Storing::Encoded) {
      event_.reason = "a negated, conjugated or quantized tensor";
    } else if (!flusher.failures.empty() && clears_a_failure()) {
      event_.reason = "it clears a failure";
    } else if (scope_ && traits_.fusible) {
      bool on_cpu = !elsewhere_ && !leaves_cpu_;
      int64_t least = on_cpu ? recorder_.least_worth_recording(*scope_, read_) : 0;
      event_.reason = recorder_.too_small;
      if (broadcast_.bytes() >= least) {
        event_.reason = recorder_.record(traits_, op.schema(), boxed(), scope_, elsewhere_, least,
                                         event_.line, results);
        if (!event_.reason) return false;
      }
    }
    flusher.before(traits_.name, read_, written_);
    recorder_.in_flight.push_back(&read_);
    // A collective hands this thread's mode on to a worker, which reads its own results directly.
    if (traits_.kind == Kind::Opaque) outer_mode_ = turn_recording_off();
    return inside = running_ = true;
  }

  EVERY_OP void result(const at::Tensor& tensor) {
    if (storing(tensor) == Storing::Hidden) return;
    computed_ = computed_.value_or(false) || (!tensor.is_meta() && tensor.numel());
    written_.push_back(storage_of(tensor));
  }

  EVERY_OP void end() {
    std::lock_guard guard(recorder_.flusher.lock);
    land();
    if (!scope_) return;
    for (StorageImpl* storage : is_opaque() ? c10::ArrayRef<StorageImpl*>() : written_)
      if (recorder_.flusher.is_large(storage) && !std::ranges::count(read_, storage))
        recorder_.flusher.note_made(storage);
    if (traits_.kind == Kind::Uncounted || !computed_.value_or(true)) return;
    if (traits_.kind == Kind::Library) event_.reason = nullptr;
    event_.read = read_.size();
    event_.storages.append(written_);
    scope_->tell(event_);
  }

 private:
  bool is_opaque() const { return traits_.kind == Kind::Opaque || worst_ == Storing::Hidden; }

  // As `is_cleared_by` and `cleared` in failures.py. If the op then raises, the failure stands.
  [[gnu::cold, gnu::noinline]] bool clears_a_failure() {
    Flusher& flusher = recorder_.flusher;
    if (!traits_.overwrites || !flusher.failures.find(read_[0]) ||
        !destination_->is_non_overlapping_and_dense() ||
        destination_->numel() * destination_->itemsize() != read_[0]->nbytes())
      return false;
    flusher.before(traits_.name, Storages(read_.begin() + 1, read_.end()), written_);
    cleared_ = flusher.clear_failure(*read_[0]);
    return true;
  }

  void land() {
    inside = running_ = false;
    if (traits_.kind == Kind::Opaque) ThreadObjects::set(kModeName, std::move(outer_mode_));
    std::erase(recorder_.in_flight, &read_);
  }

  Recorder& recorder_;
  const Traits& traits_;
  std::shared_ptr<Scope> scope_;
  std::shared_ptr<c10::SafePyObject> outer_mode_;
  Event event_{.type = Event::RanInPyTorch, .name = traits_.name, .reason = "no lowering"};
  Storages &read_ = event_.storages, written_;
  const c10::TensorImpl* destination_ = nullptr;
  Held cleared_;
  Storing worst_ = Storing::Plain;
  Broadcast broadcast_;
  bool elsewhere_ = false, leaves_cpu_ = false, running_ = false;
  // Whether a result has elements, if there is a result.
  std::optional<bool> computed_;
};

}  // namespace ruda
