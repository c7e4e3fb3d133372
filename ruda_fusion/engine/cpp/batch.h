// The due ops of one device and one scope. They make one trace, and run as one plan.
#pragma once

#include "callbacks.h"
#include "donors.h"
#include "pending.h"

namespace ruda {

struct Batch {
  c10::SmallVector<PendingOp*, 16> ops;
  // In the order of first use, so that every layer of a model gives the same trace.
  c10::SmallVector<Slot*, 32> slots;
  std::shared_ptr<Flush> flush = make_pooled<Flush>();
  // The number of the `ProfileRange` in which its plan ran, or 0.
  int64_t range = 0;

  // Takes the first op that is due, and the later ones of the same device and scope.
  Batch(Pending& pending, const Donors& donors) {
    for (PendingOp& next : pending.ops) {
      const PendingOp* first = ops.empty() ? &next : ops[0];
      if (next.fate != PendingOp::Due || next.op->device != first->op->device ||
          next.scope != first->scope)
        continue;
      ops.push_back(&next);
      for (Slot* slot : next.slots) slot->number = -1;
    }
    for (PendingOp* next : ops) add_entry(*next, donors);
  }

  const Scope& scope() const { return *ops[0]->scope; }
  c10::Device device() const { return ops[0]->op->device; }

  // Tells the scope what ran, and notes which ops a kernel has now used.
  void report(Text cause, const std::shared_ptr<const Template>& source) {
    source->eager_reason ? report_eager_ops(source->eager_reason) : report_kernels(cause, source);
  }

 private:
  void add_entry(const PendingOp& next, const Donors& donors) {
    flush->ops.push_back(next.op);
    flush->offsets.append(next.offsets);
    flush->scalars.append(next.scalars);
    if (next.line) {
      flush->lines.resize(ops.size());
      flush->lines[flush->ops.size() - 1] = next.line;
    }
    for (size_t at = 0; at < next.slots.size(); ++at) {
      Slot* slot = next.slots[at];
      if (slot->number < 0) {
        slot->number = slots.size();
        slots.push_back(slot);
        flush->states.push_back(state_of(*slot, next.op->layouts[at], donors));
      }
      flush->slots.push_back(slot->number);
    }
  }

  // `first` is how the trace first sees the storage. A plan relies on that to span a donor.
  static int64_t state_of(const Slot& slot, const Layout& first, const Donors& donors) {
    if (slot.real) {
      bool is_donatable = !slot.used_later && torch_private::is_sole_owner(slot.real) &&
                          donors.contains(slot.real.get()) &&
                          slot.real->nbytes() == size_t(first.span) && slot.real->resizable() &&
                          memory_of(*slot.real).get() == memory_of(*slot.real).get_context();
      return is_donatable ? kReal : kReal | kAlive;
    }
    if (slot.demanded) return kDemanded | kAlive;
    return slot.used_later || slot.is_alive() ? kAlive : 0;
  }

  void report_kernels(Text cause, const std::shared_ptr<const Template>& source) {
    flush->source = source;
    for (size_t at = 0; at < ops.size(); ++at) {
      bool& was_used = ops[at]->was_used;
      if (was_used) continue;
      was_used = !source->is_unused[at];
      flush->fused_ops += was_used && !source->is_library_step[at];
      flush->discarded_ops += !was_used && !source->is_rematerialized[at];
    }
    Event event{.type = Event::Flushed, .name = cause, .flush = flush, .range = range};
    if (scope().notes_lines) event.line = python::current_line();
    for (Slot* slot : slots) event.storages.push_back(slot->address());
    scope().tell(event);
  }

  void report_eager_ops(Text reason) const {
    for (const PendingOp* ran : ops) {
      const Op& op = *ran->op;
      Event event{.type = Event::RanInPyTorch,
                  .name = op.name,
                  .reason = op.library ? nullptr : reason,
                  .read_count = op.operand_count,
                  .line = ran->line,
                  .range = range};
      if (range || scope().notes_lines) event.tensors = tensors_of(op);
      for (size_t at = 0; at < op.operand_count; ++at)
        event.storages.push_back(ran->slots[at]->address());
      for (size_t at : op.outputs) event.storages.push_back(ran->slots[at]->address());
      scope().tell(event);
    }
  }

  RARELY static std::shared_ptr<OpTensors> tensors_of(const Op& op) {
    auto tensors = std::make_shared<OpTensors>(OpTensors{.device = op.device});
    auto add = [&](std::vector<OpTensors::Tensor>& list, const Layout& layout) {
      list.push_back({layout.shape.vec(), layout.strides.vec(), layout.dtype});
    };
    for (size_t at = 0; at < op.operand_count; ++at) add(tensors->operands, op.layouts[at]);
    for (size_t at : op.outputs) add(tensors->results, op.layouts[at]);
    return tensors;
  }
};

}  // namespace ruda
