// Records an op, and hands back pending results. As recorder.py.
#pragma once

#include <ATen/ThreadLocalPythonObjects.h>
#include <ATen/record_function.h>
#include <torch/csrc/PyInterpreter.h>

#include <atomic>

#include "flush.h"

namespace ruda {

using Arguments = c10::ArrayRef<c10::IValue>;

// PyTorch hands the thread-local object of this name on to autograd's threads.
inline const std::string kModeName = "ruda_fusion";
using ThreadObjects = at::impl::ThreadLocalPythonObjects;

struct Mode : c10::SafePyObject {
  using SafePyObject::SafePyObject;
  std::shared_ptr<Scope> scope;
};

inline Mode* thread_mode() {
  const auto& objects = ThreadObjects::get_state().obj_dict_;
  auto found = objects.find(kModeName);
  return found == objects.end() ? nullptr : static_cast<Mode*>(found->second.get());
}

// Returns the mode that this thread had.
inline std::shared_ptr<c10::SafePyObject> turn_recording_off() {
  static const auto* off = [] {
    auto mode = std::make_shared<Mode>(Py_None, getPyInterpreter());
    mode->scope = std::make_shared<Scope>(Scope{.options = -1});
    return new std::shared_ptr<Mode>(mode);
  }();
  auto before = thread_mode() ? ThreadObjects::get(kModeName) : nullptr;
  ThreadObjects::set(kModeName, *off);
  return before;
}

// What a recorded op returns: new tensors, or if it makes none, the operands that it writes.
struct Results {
  c10::SmallVector<at::Tensor, 3> made;
  c10::SmallVector<const at::Tensor*, 2> written;
  // Each with its position among them.
  c10::SmallVector<std::pair<size_t, int64_t>, 0> integers;
};

class Recorder {
 public:
  Host host;
  Flusher flusher{host};
  // Whether any context is open, in any thread, or the last one left a failed result.
  std::atomic<bool> active = false;
  // Memory that another library holds, and memory whose address was handed out in a context.
  WeakTable<bool> shared, addressed;
  // While an op runs, the lock is free, and no other thread may forbid the op's storages.
  std::vector<const Storages*> in_flight;
  // As `TOO_SMALL` in limits.py.
  Text too_small;

  Recorder(py::object object, Text reason) : host(std::move(object)), too_small(reason) {}

  void forget() {
    verdicts_.clear();
    alike_.clear();
    least_bytes_.clear();
  }

  void set_everywhere(std::shared_ptr<Scope> scope) {
    everywhere_ = std::move(scope);
    ++enablings_;
  }

  // Null where nothing is recorded.
  std::shared_ptr<Scope> scope() {
    if (Mode* mode = thread_mode()) return mode->scope->options < 0 ? nullptr : mode->scope;
    // A kernel that began unseen calls ops of its own, and expects their results at once.
    static thread_local size_t joined = 0;
    if (everywhere_ && joined != enablings_) {
      bool waits = false;
      host.slowly([&] { waits = host.call("is_in_older_call").cast<bool>(); });
      if (waits) return nullptr;
      joined = enablings_;
    }
    return everywhere_;
  }

  // In bytes, for an op on a CPU.
  int64_t least_worth_recording(const Scope& scope, const Storages& operands) {
    if (!flusher.pending.items.empty()) {
      for (StorageImpl* storage : operands)
        if (Slot* slot = flusher.pending.find(storage); slot && slot->writers) return 0;
    }
    if (size_t at = scope.options; at < least_bytes_.size() && least_bytes_[at])
      return *least_bytes_[at];
    int64_t least = 0;
    host.slowly([&] { least = host.call("least_bytes", scope.options).cast<int64_t>(); });
    least_bytes_.resize(std::max<size_t>(least_bytes_.size(), scope.options + 1));
    return least_bytes_[scope.options].emplace(least);
  }

  // Null if the op is now pending, and else why it must run now.
  [[gnu::noinline]] Text record(const Traits& traits, const c10::FunctionSchema& schema,
                                Arguments values, const std::shared_ptr<Scope>& own,
                                bool host_scalars, int64_t least_bytes, const Held& line,
                                Results& results) {
    for (const c10::IValue& value : host_scalars ? values : Arguments()) {
      for_each_tensor(value, [&](const at::Tensor& tensor) {
        if (Call::is_host_scalar(tensor)) flusher.before(traits.name, {storage_of(tensor)});
      });
    }
    std::optional<Raised> unseen(std::in_place, inside);
    Call call(traits, schema, values, own->options, host_scalars);
    unseen.reset();
    if (!call.readable) return "a complex or symbolic argument";
    Verdict verdict = verdict_on(traits, schema, call, values, own->options);
    if (!verdict.op) return verdict.reason;
    const Op& op = *verdict.op;
    if (op.unpacked && !flusher.pending.is_unpacked(storage_of(*call.operands[*op.unpacked])))
      return "nothing to gain";
    if (least_bytes && op.is_too_small(least_bytes)) return too_small;
    // Such a profiler asks for every operand's address, before any hook sees the op.
    auto observers = at::getStepCallbacksUnlessEmpty(at::RecordScope::FUNCTION);
    if (observers && observers->needs_inputs_) return "a profiler records shapes";

    Item item{verdict.op, own, line || !op.has_a_huge_result() ? line : host.line()};
    Storages storages;
    for (const at::Tensor* tensor : call.operands) {
      storages.push_back(storage_of(*tensor));
      item.offsets.push_back(tensor->storage_offset());
    }
    flusher.check(storages);
    if (overlaps(op, storages, item.offsets)) return "the result overlaps an operand";
    if (!is_valid(op, call, storages)) return "an invalid index or divisor";
    if (Text cause = must_flush(op, storages, own.get())) flusher.everything(cause);
    if (Text cause = flusher.pending.overflow(op)) flusher.make_room(cause);
    if (!flusher.note_stream(op.device)) return "a CUDA graph is being captured";

    for (const Storages* used : in_flight)
      for (size_t at : op.written)
        if (std::ranges::count(*used, storages[at]))
          return "another thread is using the destination";

    Text hurry = op.urgent ? "a small integer tensor" : nullptr;
    c10::SmallVector<at::Tensor, 2> snapshots;
    for (size_t at = 0; at < op.operands; ++at) {
      const Layout& layout = op.layouts[at];
      StorageImpl* storage = storages[at];
      if (flusher.pending.find(storage) || !layout.span) continue;
      if (static_cast<int64_t>(storage->nbytes()) <
          item.offsets[at] * layout.itemsize() + layout.span)
        return "an operand's storage was freed or shrunk";
      if (!is_foreign(*storage) && !shared.find(storage) && !addressed.find(storage)) continue;
      auto is_it = [&](size_t target) { return storages[target] == storage; };
      if (layout.span <= op.snapshot_bytes &&
          std::none_of(op.written.begin(), op.written.end(), is_it)) {
        snapshots.push_back(snapshot(*call.operands[at], layout));
        storages[at] = storage_of(snapshots.back());
        item.offsets[at] = 0;
      } else if (op.device.is_cuda() &&
                 reinterpret_cast<size_t>(storage->data()) % limits.alignment) {
        return "an operand's storage is not aligned";
      } else {
        hurry = "memory that others can see";
      }
    }

    for (size_t at = op.operands; at < op.layouts.size(); ++at) {
      results.made.push_back(pending_tensor(op, op.layouts[at]));
      storages.push_back(storage_of(results.made.back()));
    }
    for (size_t at = 0; at < storages.size(); ++at) {
      bool real = at < op.operands || !op.layouts[at].span;
      item.slots.push_back(flusher.pending.slot(storages[at], real, own.get()));
    }
    item.scalars = std::move(call.scalars);
    flusher.pending.add(std::move(item), storages);
    if (hurry) {
      Storages outputs;
      for (size_t at : op.outputs) outputs.push_back(storages[at]);
      flusher.before(hurry, outputs);
    }
    if (op.counts_writes || !schema.returns().empty())
      for (size_t at : op.written) results.written.push_back(call.operands[at]);
    for (size_t at : op.undefined) results.made.insert(results.made.begin() + at, at::Tensor());
    for (auto [at, operand, axis] : op.integers)
      results.integers.emplace_back(at, op.layouts[operand].shape[axis]);
    return nullptr;
  }

 private:
  Verdict verdict_on(const Traits& traits, const c10::FunctionSchema& schema, const Call& call,
                     Arguments values, int64_t options) {
    if (auto known = verdicts_.find(call.key); known != verdicts_.end()) return known->second;
    if (verdicts_.size() >= limits.most_answers) verdicts_.clear();
    if (alike_.size() >= limits.most_answers) alike_.clear();
    Key sizeless(call.key.begin(), call.key.end() - call.sizes.size());
    Alike& alike = alike_[sizeless];
    for (const auto& [resizer, model] : alike.resizers) {
      Numbers figures;
      if (!evaluate(resizer, call.sizes, figures)) continue;
      auto op = std::make_shared<Op>(*model);
      op->resize(figures);
      op->stand_in = true;
      return verdicts_[call.key] = {op, nullptr};
    }
    bool often = ++alike.asked % limits.asks_per_tape == 0;
    Verdict verdict;
    Program resizer;
    host.slowly([&] {
      verdict = host.judge(traits, schema, call, values, options, often ? &resizer : nullptr);
    });
    if (!resizer.empty()) {
      auto& resizers = alike_[sizeless].resizers;
      if (resizers.size() == kMostResizers) resizers.pop_back();
      resizers.emplace(resizers.begin(), std::move(resizer), verdict.op);
    }
    return verdicts_[call.key] = verdict;
  }

  bool is_valid(const Op& op, const Call& call, const Storages& storages) {
    bool valid = true;
    for (size_t at = 0; valid && at < op.checked.size(); ++at) {
      host.slowly([&] {
        flusher.before(op.name, {storages[op.checked[at]]});
        valid = host.call("is_valid", object_of(op.object), at, *call.operands[op.checked[at]])
                    .cast<bool>();
      });
    }
    return valid;
  }

  Text must_flush(const Op& op, const Storages& storages, const Scope* own) {
    Pending& pending = flusher.pending;
    if (pending.items.empty()) return nullptr;
    if (flusher.stream_changed()) return "a change of stream";
    for (StorageImpl* storage : storages)
      if (Slot* slot = pending.find(storage); slot && slot->scope != own)
        return "another thread's context";
    return nullptr;
  }

  // Whether a result may depend on the order of the writes. Eager refuses most such calls.
  static bool overlaps(const Op& op, const Storages& storages, c10::ArrayRef<int64_t> offsets) {
    if (op.written.empty()) return false;
    size_t target = op.written[0];
    bool in_step = op.elementwise && op.written.size() == 1;
    c10::SmallVector<std::tuple<StorageImpl*, int64_t, int64_t, bool>, 8> spans;
    for (size_t at = 0; at < op.operands; ++at) {
      const Layout& layout = op.layouts[at];
      bool twin = in_step && at != target && storages[at] == storages[target] &&
                  offsets[at] == offsets[target] && layout == op.layouts[target];
      spans.emplace_back(storages[at], offsets[at] * layout.itemsize(), twin ? 0 : layout.span,
                         false);
    }
    for (size_t at : op.written) std::get<bool>(spans[at]) = true;
    std::sort(spans.begin(), spans.end());
    StorageImpl* last = nullptr;
    int64_t used_to = 0, written_to = 0;
    for (auto [storage, start, span, written] : spans) {
      if (std::exchange(last, storage) != storage) used_to = written_to = 0;
      if (!span) continue;
      if (start < (written ? used_to : written_to)) return true;
      used_to = std::max(used_to, start + span);
      if (written) written_to = start + span;
    }
    return false;
  }

  static at::Tensor snapshot(const at::Tensor& tensor, const Layout& layout) {
    Bare unseen;
    return tensor.as_strided({layout.span / layout.itemsize()}, {1}).clone();
  }

  // A storage with its size and no memory.
  static at::Tensor pending_tensor(const Op& op, const Layout& layout) {
    c10::Storage storage(c10::Storage::use_byte_size_t(), static_cast<size_t>(layout.span),
                         at::DataPtr(nullptr, op.device), op.allocator, true);
    at::Tensor tensor = tensor_on(std::move(storage), layout.dtype);
    tensor.unsafeGetTensorImpl()->set_sizes_and_strides(layout.shape, layout.strides);
    return tensor;
  }

  // For threads that have no scope of their own.
  std::shared_ptr<Scope> everywhere_;
  size_t enablings_ = 0;
  c10::SmallVector<std::optional<int64_t>, 4> least_bytes_;
  std::unordered_map<Key, Verdict, KeyHash> verdicts_;
  // Calls that differ only in their sizes: how many went to Python, and what serves the others.
  struct Alike {
    size_t asked = 0;
    std::vector<std::pair<Program, std::shared_ptr<Op>>> resizers;
  };
  static constexpr size_t kMostResizers = 32;
  std::unordered_map<Key, Alike, KeyHash> alike_;
};

}  // namespace ruda
