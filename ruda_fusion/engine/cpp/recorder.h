// Records an op, and hands back results whose contents are pending.
#pragma once

#include <ATen/Context.h>
#include <ATen/record_function.h>

#include "exposure.h"
#include "flush.h"
#include "inference_cache.h"

namespace ruda {

inline constexpr Text kTooSmall = "too small to gain";

// What an op returns when its kernel has not run.
struct OpResults {
  // The values that it returns. A recorded op that returns a list has the list's items here.
  c10::SmallVector<c10::IValue, 3> values;
  // For a recorded op that makes no tensor: the operands that it writes, and so returns.
  c10::SmallVector<const at::Tensor*, 2> written;
  // In a dry run, `written` may point into this copy of the arguments.
  Stack arguments;
};

// The call that is to be recorded.
struct RecordRequest {
  const OpTraits& traits;
  const c10::FunctionSchema& schema;
  Arguments values;
  const ScopeRef& scope;
  // Whether an operand is not on the CPU, so that 0-dim CPU tensors count as numbers.
  bool has_host_scalars;
  // An op that moves fewer bytes is not recorded.
  int64_t min_bytes;
  const PyRef& line;
};

class Recorder {
 public:
  Flusher flusher;
  Exposure exposure;
  // The storages of the ops that are running. The lock is free meanwhile, and no other thread may
  // make one of these pending.
  std::vector<const Storages*> in_flight;

  void forget_answers() {
    inferences_.clear();
    min_op_bytes_.clear();
    flusher.plans.clear();
  }

  // The bytes from which an op on the CPU is recorded. An op on a pending value always is, so that
  // it does not cut a chain.
  int64_t min_bytes_to_record(const Scope& scope, const Storages& operands) {
    if (!flusher.pending.ops.empty()) {
      for (StorageImpl* storage : operands)
        if (flusher.pending.is_written(storage)) return 0;
    }
    return min_op_bytes(scope);
  }

  // This is zero if the scope names a backend.
  int64_t min_op_bytes(const Scope& scope) {
    size_t options = scope.options;
    if (options < min_op_bytes_.size() && min_op_bytes_[options]) return *min_op_bytes_[options];
    int64_t bytes = 0;
    call_python([&] { bytes = python::min_op_bytes(scope.options); });
    min_op_bytes_.resize(std::max(min_op_bytes_.size(), options + 1));
    return min_op_bytes_[options].emplace(bytes);
  }

  // Returns null if the op is now pending, and else why it must run at once.
  [[gnu::noinline]] Text record(const RecordRequest& request, OpResults& results) {
    const Scope& scope = *request.scope;
    Arguments values = request.values;
    if (request.has_host_scalars) values = compute_host_scalars(request, results.arguments);
    std::optional<ScopedFlag> unseen(std::in_place, passing_through);
    ParsedCall call(request.traits, request.schema, values, scope.options, request.has_host_scalars,
                    switches());
    unseen.reset();
    if (!call.is_readable) return "a symbolic argument";
    OpInference inferred =
        inferences_.find_or_infer(request.traits, request.schema, call, values, scope.options);
    if (!inferred.op) return inferred.eager_reason;
    const Op& op = *inferred.op;

    PendingOp pending{inferred.op, request.scope, request.line};
    Storages storages;
    for (const at::Tensor* tensor : call.operands) {
      storages.push_back(storage_of(*tensor));
      pending.offsets.push_back(tensor->storage_offset());
    }
    if (Text reason = why_not_worthwhile(op, storages, request.min_bytes)) return reason;
    if (!pending.line && op.has_a_huge_result())
      call_python([&] { pending.line = python::current_line(); });
    flusher.failures.check(storages);
    bool overlaps = ranges_overlap(op, storages, pending.offsets);
    if (overlaps)
      call_python([&] { overlaps = python::may_overlap(*inferred.op, storages, pending.offsets); });
    if (overlaps) return "the result overlaps an operand";
    if (!passes_checks(op, call, scope)) return "an invalid index or divisor";
    if (Text reason = make_room(op, storages, scope)) return reason;

    Text flush_cause = op.flushes_immediately ? "a small integer tensor" : nullptr;
    c10::SmallVector<at::Tensor, 2> snapshots;
    for (size_t at = 0; at < op.operand_count; ++at) {
      const Layout& layout = op.layouts[at];
      StorageImpl* storage = storages[at];
      if (flusher.pending.find(storage) || !layout.span) continue;
      if (int64_t(storage->nbytes()) < pending.offsets[at] * layout.itemsize() + layout.span)
        return "an operand's storage was freed or shrunk";
      if (!exposure.contains(*storage)) continue;
      // Others can see this memory, so the op reads a copy of it, or else runs now.
      auto is_this = [&](size_t target) { return storages[target] == storage; };
      if (layout.span <= op.max_snapshot_bytes && std::ranges::none_of(op.written, is_this)) {
        snapshots.push_back(snapshot(value_of(*call.operands[at], scope), layout));
        storages[at] = storage_of(snapshots.back());
        pending.offsets[at] = 0;
      } else if (!op.device.is_cpu() &&
                 reinterpret_cast<size_t>(memory_of(*storage).get()) % limits.kernel_alignment) {
        return "an operand's storage is not aligned";
      } else {
        flush_cause = "memory that others can see";
      }
    }

    pending.scalars = std::move(call.scalars);
    add(std::move(pending), storages, results);
    if (flush_cause) flush_outputs(flush_cause, op, storages);
    if (op.counts_writes || !request.schema.returns().empty())
      for (size_t at : op.written) results.written.push_back(call.operands[at]);
    return nullptr;
  }

 private:
  // PyTorch's settings that an inference may depend on, as one word. They are `Switches` in Python.
  static int64_t switches() {
    const at::Context& torch = at::globalContext();
    return torch.userEnabledCuDNN() | torch.deterministicAlgorithms() << 1 |
           denormals_are_zero() << 2 | torch.allowTF32CuDNN(at::Float32Op::CONV) << 3 |
           (torch.deterministicCuDNN() || torch.benchmarkCuDNN()) << 4;
  }

  // In a dry run, a tensor's own memory may not hold its value.
  static at::Tensor value_of(at::Tensor tensor, const Scope& scope) {
    if (scope.dry_run) call_python([&] { tensor = python::value_of(scope.dry_run, tensor); });
    return tensor;
  }

  // Returns the arguments, with the value of each 0-dim CPU tensor in memory. A dry run needs other
  // tensors for that, and so makes a `copy` of the arguments.
  Arguments compute_host_scalars(const RecordRequest& request, Stack& copy) {
    for (size_t at = 0; at < request.values.size(); ++at) {
      const c10::IValue& value = request.values[at];
      for_each_tensor(value, [&](const at::Tensor& tensor) {
        if (!may_be_host_scalar(tensor)) return;
        flusher.flush_for(request.traits.name, {storage_of(tensor)});
        bool is_number = tensor.unsafeGetTensorImpl()->is_wrapped_number();
        if (!request.scope->dry_run || is_number || !value.isTensor()) return;
        if (copy.empty()) copy = request.values.vec();
        copy[at] = value_of(tensor, *request.scope);
      });
    }
    return copy.empty() ? request.values : Arguments(copy);
  }

  Text why_not_worthwhile(const Op& op, const Storages& storages, int64_t min_bytes) {
    if (op.unpacked && !flusher.pending.is_unpacked(storages[*op.unpacked]))
      return "nothing to gain";
    if (min_bytes && op.is_too_small(min_bytes)) return kTooSmall;
    // Such a profiler asks for every operand's address, before any hook sees the op.
    auto observers = at::getStepCallbacksUnlessEmpty(at::RecordScope::FUNCTION);
    return observers && observers->needs_inputs_ ? "a profiler records shapes" : nullptr;
  }

  // Where eager raises at once for a bad index or divisor, the operand is computed and looked at.
  bool passes_checks(const Op& op, const ParsedCall& call, const Scope& scope) {
    bool passes = true;
    for (size_t check = 0; passes && check < op.checks.size(); ++check) {
      const at::Tensor& operand = *call.operands[op.checks[check].position];
      flusher.flush_for(op.name, {storage_of(operand)});
      if (!scope.dry_run && op.checks[check].is_plainly_passed_by(operand)) continue;
      call_python([&] { passes = python::passes_check(op, check, value_of(operand, scope)); });
    }
    return passes;
  }

  // Flushes what cannot stay pending beside this op. Returns why the op itself cannot, or null.
  Text make_room(const Op& op, const Storages& storages, const Scope& scope) {
    Pending& pending = flusher.pending;
    if (flusher.stream_changed()) flusher.flush_all("a change of stream");
    for (StorageImpl* storage : storages)
      if (Slot* slot = pending.find(storage); slot && slot->scope != &scope)
        flusher.flush_all("another thread's context");
    if (Text cause = pending.overflow(op)) flusher.flush_all_but_parked(cause);
    if (!flusher.streams.note(op.device)) return "a CUDA graph is being captured";
    for (const Storages* used : in_flight)
      for (size_t at : op.written)
        if (std::ranges::count(*used, storages[at]))
          return "another thread is using the destination";
    return nullptr;
  }

  // Makes the op's results, appends their storages to `storages`, and adds the op.
  void add(PendingOp&& pending, Storages& storages, OpResults& results) {
    const Op& op = *pending.op;
    for (const Layout& layout : c10::ArrayRef<Layout>(op.layouts).slice(op.operand_count)) {
      StrongStorage storage = storage_without_memory(layout.span, op.device, op.allocator);
      storages.push_back(storage.get());
      results.values.emplace_back(
          tensor_on(std::move(storage), layout.dtype, layout.shape, layout.strides));
    }
    for (size_t at : op.undefined) results.values.insert(results.values.begin() + at, at::Tensor());
    for (auto [position, operand, axis] : op.integers)
      results.values[position] = op.layouts[operand].shape[axis];
    for (size_t at = 0; at < storages.size(); ++at) {
      bool is_real = at < op.operand_count || !op.layouts[at].span;
      pending.slots.push_back(flusher.pending.slot_for(storages[at], is_real, pending.scope.get()));
    }
    flusher.pending.add(std::move(pending), storages);
  }

  [[gnu::noinline]] void flush_outputs(Text cause, const Op& op, const Storages& storages) {
    Storages outputs;
    for (size_t at : op.outputs) outputs.push_back(storages[at]);
    flusher.flush_for(cause, outputs);
  }

  // Whether the span of a destination cuts that of another operand. Only then is Python asked.
  static bool ranges_overlap(const Op& op, const Storages& storages,
                             c10::ArrayRef<int64_t> offsets) {
    if (op.written.empty()) return false;
    struct Range {
      StorageImpl* storage;
      int64_t start, span;
      bool is_written;
      auto operator<=>(const Range&) const = default;
    };
    size_t target = op.written[0];
    bool in_step = op.elementwise && op.written.size() == 1;
    c10::SmallVector<Range, 8> ranges;
    for (size_t at = 0; at < op.operand_count; ++at) {
      const Layout& layout = op.layouts[at];
      // An elementwise op may read each element just where it writes it.
      bool is_twin = in_step && at != target && storages[at] == storages[target] &&
                     offsets[at] == offsets[target] && layout == op.layouts[target];
      ranges.push_back({storages[at], offsets[at] * layout.itemsize(), is_twin ? 0 : layout.span});
    }
    for (size_t at : op.written) ranges[at].is_written = true;
    std::sort(ranges.begin(), ranges.end());
    StorageImpl* last = nullptr;
    int64_t used_to = 0, written_to = 0;
    for (auto [storage, start, span, is_written] : ranges) {
      if (std::exchange(last, storage) != storage) used_to = written_to = 0;
      if (!span) continue;
      if (start < (is_written ? used_to : written_to)) return true;
      used_to = std::max(used_to, start + span);
      if (is_written) written_to = start + span;
    }
    return false;
  }

  // A private copy of the memory that the tensor spans.
  static at::Tensor snapshot(const at::Tensor& tensor, const Layout& layout) {
    BelowDispatch unseen;
    return tensor.as_strided({layout.span / layout.itemsize()}, {1}).clone();
  }

  InferenceCache inferences_;
  // By the number of the options.
  c10::SmallVector<std::optional<int64_t>, 4> min_op_bytes_;
};

}  // namespace ruda
