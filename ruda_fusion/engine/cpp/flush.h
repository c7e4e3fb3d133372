// Runs the pending ops that something needs. Every caller holds `lock`.
#pragma once

#include "batch.h"
#include "failures.h"
#include "plan_cache.h"
#include "streams.h"

namespace ruda {

inline const std::string kDryRunMessage =
    "This tensor was made in a dry run of ruda_fusion.fuse(), which gives it no memory, and C++ "
    "code asked for its address.";

// PyTorch has no getter for `set_flush_denormal`.
inline bool denormals_are_zero() {
  static const volatile double denormal = std::numeric_limits<double>::denorm_min();
  return denormal == 0;
}

// No op on a CPU stays pending while denormals count as zero. But that switch belongs to a thread,
// and another thread may be the one that flushes. So it is off for as long as this lives.
class KeepDenormals {
 public:
  KeepDenormals() {
    if (was_on_) at::globalContext().setFlushDenormal(false);
  }
  ~KeepDenormals() {
    if (was_on_) at::globalContext().setFlushDenormal(true);
  }

 private:
  const bool was_on_ = denormals_are_zero();
};

class Flusher {
 public:
  Lock lock;
  Pending pending;
  PlanCache plans;
  Failures failures;
  Donors donors;
  RecordedStreams streams;

  // Makes it safe to read and write these storages. `cause` is what dumps show.
  void flush_for(Text cause, const Storages& read, const Storages& written = {}) {
    if (!pending.ops.empty()) flush_those_that_touch(cause, read, written);
    failures.check(read);
  }

  // Computes every result that is still alive. With an `eager_reason`, it does so in PyTorch.
  [[gnu::noinline]] void flush_all(Text cause, Text eager_reason = nullptr) {
    while (!is_flushing_ && !pending.ops.empty())
      flush_one_batch({cause, {}, {}, FlushExtent::All, eager_reason});
  }

  void flush_all_but_parked(Text cause) {
    while (!is_flushing_ && flush_one_batch({cause, {}, {}, FlushExtent::AllButParked})) continue;
  }

  bool stream_changed() const { return !pending.ops.empty() && streams.changed(); }

 private:
  struct Demand {
    Text cause;
    const Storages &read, &written;
    FlushExtent extent;
    Text eager_reason = nullptr;
  };

  // The outcome of an attempt to flush. `NeedsPython` means that nothing has run.
  enum Outcome { NothingDue, Ran, NeedsPython };

  [[gnu::noinline]] void flush_those_that_touch(Text cause, const Storages& read,
                                                const Storages& written) {
    if (stream_changed()) flush_all("a change of stream");
    auto is_stale = [&](StorageImpl* storage) { return pending.is_written(storage); };
    auto is_in_use = [&](StorageImpl* storage) { return pending.find(storage) != nullptr; };
    while (!is_flushing_ &&
           (std::ranges::any_of(read, is_stale) || std::ranges::any_of(written, is_in_use)))
      flush_one_batch({cause, read, written, FlushExtent::Nothing});
  }

  // Returns whether there was a batch. The warm path needs no Python. Any other starts again from
  // the top once it may call Python, since other code may have run on the way there.
  [[gnu::noinline]] bool flush_one_batch(const Demand& demand) {
    Outcome outcome = attempt(demand);
    if (outcome == NeedsPython) call_python([&] { outcome = attempt(demand); });
    std::exchange(pending.released, {});
    return outcome == Ran;
  }

  Outcome attempt(const Demand& demand) {
    ScopedFlag busy(is_flushing_);
    KeepDenormals as_recorded;
    pending.mark_due(demand.read, demand.written, demand.extent);
    for (const PendingOp& next : pending.ops)
      if (next.fate == PendingOp::Gone && !next.was_used)
        next.scope->tell({.type = Event::Discarded, .name = next.op->name});
    pending.remove_gone();
    Batch batch(pending, donors);
    if (batch.ops.empty()) return NothingDue;

    Text eager_reason = demand.eager_reason;
    if (!eager_reason && std::ranges::any_of(batch.slots, [](Slot* s) { return !!s->failure; }))
      eager_reason = "an operand was never computed";
    if (!may_call_python && (eager_reason || batch.scope().notes_lines || batch.scope().dry_run))
      return NeedsPython;
    Flush& flush = *batch.flush;
    Plan plan = eager_reason ? plans.eager_plan(flush, eager_reason) : plans.find_or_compile(flush);
    if (!may_call_python &&
        (!plan.source || plan.source->has_before_run || plan.source->executable->calls_python))
      return NeedsPython;
    return run_on_its_stream(batch, plan, demand.cause);
  }

  Outcome run_on_its_stream(Batch& batch, Plan& plan, Text cause) {
    std::optional<c10::Stream> recorded = streams.left_behind(batch.device());
    c10::OptionalStreamGuard on(recorded);
    Outcome outcome = run(batch, plan, cause);
    if (recorded && outcome == Ran) {
      // The stream that is current may rely on an event from before this work. And the op that is
      // about to use these results is on another stream than their memory.
      wait_for(*recorded, *on.original_stream());
      donors.forget_all();
    }
    return outcome;
  }

  Outcome run(Batch& batch, Plan& plan, Text cause) {
    c10::SmallVector<StrongStorage, 32> storages;
    for (Slot* slot : batch.slots) {
      storages.push_back(slot->storage());
      if (storages.back()) allow_access(*storages.back());
    }
    const PyRef& dry_run = batch.scope().dry_run;
    try {
      if (plan.source->has_before_run) {
        // The plan still runs this once, even if it is replaced.
        if (auto replacement = python::before_run(plan, *batch.flush, storages, dry_run))
          plans.replace(*batch.flush, plan.source, replacement);
      }
      if (dry_run) {
        python::skip_trace(dry_run, *batch.flush, storages);
      } else if (!execute(batch, plan, storages)) {
        if (!may_call_python) {
          forbid_access_again(storages);
          return NeedsPython;
        }
        plan = plans.eager_plan(*batch.flush, "too little memory for the fused plan");
        execute(batch, plan, storages);
      }
    } catch (const std::exception& error) {
      // The plan may have begun to overwrite what it reads, so it cannot be run again.
      auto failure = std::make_shared<Failure>(
          Failure{std::make_exception_ptr(std::runtime_error(error.what()))});
      for (PendingOp* failed : batch.ops)
        for (size_t at : failed->op->outputs) failed->slots[at]->failure = failure;
      settle(batch, storages, nullptr);
      throw;
    }
    batch.report(cause, plan.source);
    settle(batch, storages, plan.source.get());
    return Ran;
  }

  // Fills in the storages that the plan makes, and notes each failure in its slot. Returns false,
  // with nothing changed, if memory is too short for the plan.
  static bool execute(Batch& batch, const Plan& plan,
                      c10::SmallVectorImpl<StrongStorage>& storages) {
    Execution execution(*plan.source->executable, plan.numbers, batch.flush->scalars);
    for (Slot* slot : batch.slots) {
      execution.buffers[slot->number] = storages[slot->number];
      if (slot->failure) execution.spoil(slot->number, slot->failure);
    }
    auto blame = [&](const Step& step, std::exception_ptr cause) {
      const PendingOp& blamed = *batch.ops[step.blamed_entry];
      return std::make_shared<Failure>(Failure{std::move(cause), blamed.op->name, blamed.line});
    };
    ProfileRange range(kPlanRange);
    batch.range = range.number;
    if (!execution.allocate() || !execution.run(blame)) return false;
    for (Slot* slot : batch.slots) {
      if (!storages[slot->number])
        storages[slot->number] = std::move(execution.buffers[slot->number]);
      slot->failure = execution.failure_of(slot->number);
    }
    return true;
  }

  // Removes the ops that have run, and makes their results real.
  void settle(Batch& batch, c10::ArrayRef<StrongStorage> storages, const Template* source) {
    for (size_t at = 0; at < batch.ops.size(); ++at) {
      PendingOp& ran = *batch.ops[at];
      ran.fate = source && source->is_rematerialized[at] ? PendingOp::Stays : PendingOp::Gone;
      if (ran.fate == PendingOp::Stays) continue;
      for (size_t output : ran.op->outputs) {
        Slot& slot = *ran.slots[output];
        if (slot.failure || slot.real) continue;
        slot.real = storages[slot.number];
        if (slot.real) donors.note_made(slot.real.get());
      }
    }
    for (Slot* slot : batch.slots)
      if (StorageImpl* storage = storages[slot->number].get())
        note_outcome(*storage, *slot, batch.scope());
    pending.remove_gone();
    if (!pending.ops.empty()) forbid_access_again(storages);
  }

  void note_outcome(StorageImpl& storage, const Slot& slot, const Scope& scope) {
    if (slot.failure)
      failures.add(storage, slot.failure);
    else if (!failures.empty() && failures.contains(&storage) && slot.writers)
      failures.clear(storage);  // a step has overwritten all of it
    else if (scope.dry_run && !memory_of(storage) && storage.nbytes())
      forbid_access(storage, kDryRunMessage);
  }

  // For the storages that still have a write pending.
  void forbid_access_again(c10::ArrayRef<StrongStorage> storages) {
    for (const StrongStorage& storage : storages)
      if (storage && pending.is_written(storage.get()) && !failures.contains(storage.get()))
        forbid_access(*storage, kPendingMessage);
  }

  // The compiler and the kernels pass barriers too, and those must not flush in their turn.
  bool is_flushing_ = false;
};

}  // namespace ruda
