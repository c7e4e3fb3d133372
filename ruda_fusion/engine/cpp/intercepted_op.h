// One op's way through the engine: it is recorded, or else what it needs is flushed and it runs.
#pragma once

#include "block_copies.h"
#include "decompositions.h"
#include "draws.h"
#include "engine.h"
#include "recorder.h"
#include "scopes.h"

namespace ruda {

// These are never destroyed, since another thread may still be inside a hook at exit.
inline Recorder& recorder = *new Recorder();
inline Scopes& scopes = *new Scopes();

// The size of an elementwise call, as far as it shows before the call has been inferred.
class BroadcastSize {
 public:
  void add(const c10::TensorImpl& tensor) {
    c10::IntArrayRef shape = tensor.sizes();
    for (size_t at = 0; at < shape.size(); ++at) {
      int64_t size = shape[shape.size() - 1 - at];
      at < sizes_.size() ? void(sizes_[at] = std::max(sizes_[at], size)) : sizes_.push_back(size);
    }
    itemsize_ = std::max<int64_t>(itemsize_, tensor.dtype().itemsize());
  }

  double bytes() const {
    double total = itemsize_;
    for (int64_t size : sizes_) total *= size;
    return total;
  }

 private:
  // The last axis is first.
  c10::SmallVector<int64_t, 6> sizes_;
  int64_t itemsize_ = 0;
};

// A hook shows it the arguments, and calls `begin`. If the op must then run, the hook runs it,
// shows the results, and calls `finish`.
class InterceptedOp {
 public:
  enum Next { RunKernel, ReturnRecorded, ReturnSkipped };
  using BoxedArguments = c10::function_ref<Arguments()>;

  OpResults results;
  // Whether it is to run at once for the reasons in block_copies.h.
  bool only_copies_blocks = false;

  explicit InterceptedOp(const OpTraits& traits) : traits_(traits) {}

  // If the kernel has thrown, a failure that it was to clear stands.
  EVERY_OP ~InterceptedOp() {
    if (!is_running_) return;
    std::lock_guard guard(recorder.flusher.lock);
    stop_running();
    if (cleared_) recorder.flusher.failures.add(*written_[0], cleared_);
  }

  EVERY_OP void argument(size_t at, const at::Tensor& tensor) {
    TensorKind kind = kind_of(tensor);
    worst_kind_ = std::max(worst_kind_, kind);
    if (kind == TensorKind::Hidden) return;
    has_device_operand_ |= !tensor.is_cpu();
    if (traits_.has_lowering && !has_device_operand_) size_.add(*tensor.unsafeGetTensorImpl());
    if (traits_.decomposition == Decomposition::Cat) pieces_.push_back(tensor.nbytes());
    if (traits_.decomposition == Decomposition::Clone) repeats_ = Blocks(tensor, 0).are_repeated();
    read_.push_back(storage_of(tensor));
    if (!traits_.is_written[at]) return;
    written_.push_back(read_.back());
    destination_ = tensor.unsafeGetTensorImpl();
  }

  void argument(c10::Device device) { has_device_result_ |= !device.is_cpu(); }

  EVERY_OP Next begin(const c10::OperatorHandle& op, BoxedArguments boxed) {
    std::unique_lock guard(recorder.flusher.lock);
    scope_ = scopes.current();
    if (traits_.decomposition != Decomposition::None && decompose(op, boxed, guard))
      return ReturnRecorded;
    if (is_counted() && scope_->notes_lines)
      call_python([&] { event_.line = python::current_line(); });
    recorder.flusher.donors.note_used(read_);
    event_.reason = record(op, boxed);
    count_work();
    if (!event_.reason) return ReturnRecorded;
    recorder.flusher.flush_for(traits_.name, read_, written_);
    if (scope_ && scope_->dry_run) {
      guard.unlock();
      return skip(op, boxed);
    }
    if (is_counted() && (scope_->notes_lines || is_profiled())) note_details(boxed);
    recorder.in_flight.push_back(&read_);
    if (traits_.kind == OpKind::Opaque) stop_recording_on_workers();
    if (is_on_a_device()) is_op_claimed = false;
    passing_through = is_running_ = true;
    return RunKernel;
  }

  EVERY_OP void result(const at::Tensor& tensor) {
    if (kind_of(tensor) == TensorKind::Hidden) return;
    has_elements_ = has_elements_.value_or(false) || (!tensor.is_meta() && tensor.numel());
    written_.push_back(storage_of(tensor));
    if (event_.tensors) event_.tensors->add(event_.tensors->results, tensor);
  }

  EVERY_OP void finish() {
    std::lock_guard guard(recorder.flusher.lock);
    if (is_running_) stop_running();
    if (!is_counted() || (is_on_a_device() && is_op_claimed)) return;
    for (StorageImpl* storage : is_opaque() ? c10::ArrayRef<StorageImpl*>() : written_)
      if (!std::ranges::count(read_, storage)) recorder.flusher.donors.note_made(storage);
    event_.is_counted = traits_.kind != OpKind::Uncounted;
    if ((!event_.is_counted && !event_.tensors) || !has_elements_.value_or(true)) return;
    if (traits_.kind == OpKind::Library) event_.reason = nullptr;
    event_.read_count = read_.size();
    event_.storages.append(written_);
    scope_->tell(event_);
  }

 private:
  bool is_counted() const { return scope_ && scope_->records(); }
  bool is_on_a_device() const { return has_device_operand_ || has_device_result_; }
  // Whether the op may touch any tensor at all.
  bool is_opaque() const {
    return traits_.kind == OpKind::Opaque || worst_kind_ == TensorKind::Hidden;
  }

  void count_work() const {
    engine::Work& work = engine::work;
    ++work.ops, work.library_ops += traits_.kind == OpKind::Library;
    for (const c10::IValue& value : results.values) {
      if (!value.isTensor() || !value.toTensor().defined()) continue;
      int64_t bytes = value.toTensor().nbytes();
      work.largest_deferred_bytes = std::max(work.largest_deferred_bytes, bytes);
    }
  }

  // Whether the call has been recorded as simpler ones. They take the lock for themselves.
  [[gnu::noinline]] bool decompose(const c10::OperatorHandle& op, BoxedArguments boxed,
                                   std::unique_lock<Lock>& guard) {
    if (traits_.decomposition == Decomposition::Draw) return split_draw(op, boxed, guard);
    bool clones = traits_.decomposition == Decomposition::Clone;
    bool may_apply = clones ? worst_kind_ == TensorKind::Encoded
                            : worst_kind_ == TensorKind::Plain &&
                                  read_.size() > limits.cat_group_pieces;
    if (!may_apply || !is_counted()) return false;
    at::AutoDispatchBelowADInplaceOrView unseen;
    if (clones) {
      bool is_small =
          !has_device_operand_ && size_.bytes() < recorder.min_bytes_to_record(*scope_, read_);
      if (is_small || boxed()[0].toTensor().is_quantized()) return false;
      guard.unlock();
      results.values.emplace_back(clone_of_lazy_view(boxed()));
      return true;
    }
    if (recorder.min_op_bytes(*scope_)) return false;
    GroupedCat cat(boxed(), traits_.decomposition == Decomposition::Stack);
    if (!cat.is_regular()) return false;
    guard.unlock();
    results.values.emplace_back(cat.write([](const at::Tensor& result) {
      std::lock_guard locked(recorder.flusher.lock);
      recorder.flusher.flush_for("a cat of many pieces", {storage_of(result)});
    }));
    return true;
  }

  bool split_draw(const c10::OperatorHandle& op, BoxedArguments boxed,
                  std::unique_lock<Lock>& guard) {
    if (!is_counted() || !is_on_a_device() || worst_kind_ != TensorKind::Plain) return false;
    bool is_named = !recorder.min_op_bytes(*scope_);
    if (!is_worth_splitting(boxed(), is_named ? 1 : limits.min_drawn_elements)) return false;
    at::AutoDispatchBelowADInplaceOrView unseen;
    guard.unlock();
    Stack returned = python::split_draw(traits_, op.schema(), boxed(), scope_->options);
    results.values.assign(returned.begin(), returned.end());
    if (returned.empty()) guard.lock();
    return !returned.empty();
  }

  // Returns null if the op is now pending, and else why it must run.
  Text record(const c10::OperatorHandle& op, BoxedArguments boxed) {
    Flusher& flusher = recorder.flusher;
    if (is_opaque()) {
      flusher.flush_all(traits_.name);
      flusher.donors.forget_all();
      return worst_kind_ == TensorKind::Hidden ? "not a plain tensor" : "not an ATen op";
    }
    if (worst_kind_ == TensorKind::Encoded) return "a negated, conjugated or quantized tensor";
    if (!flusher.failures.empty() && clears_a_failure()) return "it clears a failure";
    if (!is_counted() || !traits_.has_lowering) return "no lowering";
    int64_t min_bytes = is_on_a_device() ? 0 : recorder.min_bytes_to_record(*scope_, read_);
    bool appends = pieces_.size() == 2 && is_an_append(pieces_[0], pieces_[1]);
    only_copies_blocks = min_bytes && (appends || repeats_);
    if (only_copies_blocks || size_.bytes() < min_bytes) return kTooSmall;
    return recorder.record(
        {traits_, op.schema(), boxed(), scope_, has_device_operand_, min_bytes, event_.line},
        results);
  }

  // If the op overwrites all of a failed storage, that storage is given memory and cleared.
  RARELY bool clears_a_failure() {
    Flusher& flusher = recorder.flusher;
    if (!traits_.overwrites || (scope_ && scope_->dry_run) ||
        !flusher.failures.contains(read_[0]) || !destination_->is_non_overlapping_and_dense() ||
        destination_->numel() * destination_->itemsize() != read_[0]->nbytes())
      return false;
    flusher.flush_for(traits_.name, Storages(read_.begin() + 1, read_.end()), written_);
    if (flusher.failures.contains(read_[0])) cleared_ = flusher.failures.clear(*read_[0]);
    return true;
  }

  // Notes what a dump shows only with lines or a profile. The op's kernel is about to run.
  RARELY void note_details(BoxedArguments boxed) {
    OpTensors& tensors = *(event_.tensors = std::make_shared<OpTensors>());
    for (const c10::IValue& value : boxed()) {
      for_each_tensor(value, [&](const at::Tensor& tensor) {
        if (kind_of(tensor) != TensorKind::Hidden) tensors.add(tensors.operands, tensor);
      });
    }
    event_.range = ProfileRange(kOpRange).number;
  }

  // A dry run tells what the op would return, and keeps the op for a later read.
  RARELY Next skip(const c10::OperatorHandle& op, BoxedArguments boxed) {
    Stack returned;
    call_python([&] { returned = python::skip_op(*scope_, traits_, op.schema(), boxed()); });
    results.values.assign(returned.begin(), returned.end());
    for (const c10::IValue& value : returned)
      for_each_tensor(value, [&](const at::Tensor& tensor) { result(tensor); });
    finish();
    return ReturnSkipped;
  }

  // A collective hands this thread's scope on to a worker, which reads its own results directly.
  [[gnu::noinline]] void stop_recording_on_workers() {
    static const ScopeRef& off = *new ScopeRef(std::make_shared<Scope>());
    own_scope_ = thread_scope();
    set_thread_scope(off);
  }

  void stop_running() {
    passing_through = is_running_ = false;
    if (traits_.kind == OpKind::Opaque) set_thread_scope(std::move(own_scope_));
    std::erase(recorder.in_flight, &read_);
  }

  InsideGate inside_;
  const OpTraits& traits_;
  ScopeRef scope_, own_scope_;
  Event event_{.type = Event::RanInPyTorch, .name = traits_.name};
  Storages &read_ = event_.storages, written_;
  const c10::TensorImpl* destination_ = nullptr;
  FailureRef cleared_;
  TensorKind worst_kind_ = TensorKind::Plain;
  BroadcastSize size_;
  // For a `cat`: the bytes of each piece.
  c10::SmallVector<size_t, 4> pieces_;
  // For a `clone`: whether it repeats long blocks.
  bool repeats_ = false;
  bool has_device_operand_ = false, has_device_result_ = false, is_running_ = false;
  // Whether a result has elements, if there is a result.
  std::optional<bool> has_elements_;
};

}  // namespace ruda
