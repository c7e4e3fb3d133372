// Run the pending ops that something needs. As flush.py. Callers hold `lock`.
#pragma once

#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>

#include "host.h"

namespace ruda {

class Flusher {
 public:
  Lock lock;
  Pending pending;
  WeakTable<Held> failures;
  // As `Reusable` in reusable.py.
  WeakTable<c10::Stream> reusable;

  explicit Flusher(const Host& host) : host_(host) {}

  // Makes it safe to read and write these storages.
  void before(Text cause, const Storages& read, const Storages& written = {}) {
    if (!pending.items.empty()) flush_for(cause, read, written);
    check(read);
  }

  // With a `replay` reason, the ops run in PyTorch.
  [[gnu::noinline]] void everything(Text cause, Text replay = nullptr) {
    while (!flushing_ && !pending.items.empty()) flush(cause, {}, {}, Reach::All, replay);
  }

  void make_room(Text cause) {
    while (!flushing_ && flush(cause, {}, {}, Reach::AllButKept, nullptr)) continue;
  }

  void check(const Storages& storages) {
    if (!failures.empty()) raise_failure(storages);
  }

  [[gnu::cold, gnu::noinline]] void mark_failed(StorageImpl& storage, const Held& error) {
    failures.set(&storage, error);
    py::gil_scoped_acquire gil;
    forbid(storage, "this tensor was never computed: " + std::string(py::str(object_of(error))));
  }

  // Gives it memory to be overwritten, and returns its error.
  [[gnu::cold, gnu::noinline]] Held clear_failure(StorageImpl& storage) {
    c10::DeviceGuard on(storage.device());
    if (!storage.data_ptr_) storage.data_ptr_ = storage.allocator()->allocate(storage.nbytes());
    allow(storage);
    Held error = *failures.find(&storage);
    failures.erase(&storage);
    return error;
  }

  bool is_large(StorageImpl* storage) const {
    return storage->nbytes() >= limits.least_reused_bytes;
  }
  [[gnu::noinline]] void note_made(StorageImpl* storage) {
    reusable.set(storage, current(storage->device()));
  }

  [[gnu::noinline]] void note_used(const Storages& storages) {
    for (StorageImpl* storage : storages)
      if (auto* home = reusable.find(storage); home && *home != current(home->device()))
        reusable.erase(storage);
  }

  bool stream_changed() const {
    auto changed = [](const auto& item) { return current(item.first) != item.second.stream; };
    return !pending.items.empty() && std::any_of(recorded_.begin(), recorded_.end(), changed);
  }

  // False if work must not stay pending on the device's stream: a graph is being captured.
  bool note_stream(c10::Device device) {
    if (!device.is_cuda()) return true;
    c10::Stream stream = current(device);
    if (!raw_streams_.count(stream))
      host_.slowly([&] { raw_streams_[stream] = host_.raw_stream(device); });
    const RawStream& raw = raw_streams_[stream];
    if (raw.is_capturing()) return false;
    recorded_.insert_or_assign(device, Recorded{stream, raw.handle});
    return true;
  }

 private:
  struct Recorded {
    c10::Stream stream;
    void* raw;
  };

  // One trace: the due items of one device and scope, and their slots in the order of first use.
  struct Batch {
    c10::SmallVector<Item*, 16> items;
    c10::SmallVector<Slot*, 32> slots;
    std::shared_ptr<Flush> flush = std::make_shared<Flush>();
  };

  static c10::Stream current(c10::Device device) {
    return c10::impl::getDeviceGuardImpl(device.type())->getStream(device);
  }

  [[gnu::noinline]] void raise_failure(const Storages& storages) {
    for (StorageImpl* storage : storages) {
      if (const Held* error = failures.find(storage)) {
        py::gil_scoped_acquire gil;
        host_.call("raise_again", object_of(*error));
      }
    }
  }

  [[gnu::noinline]] void flush_for(Text cause, const Storages& read, const Storages& written) {
    if (stream_changed()) everything("a change of stream");
    auto stale = [&](StorageImpl* storage) {
      Slot* slot = pending.find(storage);
      return slot && slot->writers;
    };
    auto in_use = [&](StorageImpl* storage) { return pending.find(storage) != nullptr; };
    while (!flushing_ && (std::ranges::any_of(read, stale) || std::ranges::any_of(written, in_use)))
      flush(cause, read, written, Reach::Nothing, nullptr);
  }

  // Drops what is dead, and runs one batch. Returns whether there was one.
  [[gnu::noinline]] bool flush(Text cause, const Storages& read, const Storages& written,
                               Reach reach, Text replay) {
    bool ran = false;
    auto attempt = [&] {
      Raised busy(flushing_);
      pending.split(read, written, reach);
      for (Item& item : pending.items) {
        if (item.fate != Item::Gone || item.counted) continue;
        item.scope->tell({.type = Event::Discarded, .name = item.op->name});
      }
      pending.remove_gone();
      Batch batch = first_batch();
      ran = !batch.items.empty();
      return !ran || run(batch, cause, replay);
    };
    if (!attempt()) host_.slowly(attempt);
    std::exchange(pending.released, {});
    return ran;
  }

  // As `State`: real 1, alive 2, demanded 4. `first` is how the trace first sees the storage.
  int64_t state(const Slot& slot, const Layout& first) const {
    if (!slot.real) return slot.demanded ? 6 : slot.used_later || slot.alive() ? 2 : 0;
    bool dying = !slot.used_later && is_orphan(slot.real) && reusable.find(slot.real.get()) &&
                 slot.real->nbytes() == size_t(first.span) && !is_foreign(*slot.real);
    return dying ? 1 : 3;
  }

  Batch first_batch() {
    Batch batch;
    for (Item& item : pending.items) {
      const Item* first = batch.items.empty() ? &item : batch.items[0];
      if (item.fate != Item::Due || item.op->device != first->op->device ||
          item.scope != first->scope)
        continue;
      batch.items.push_back(&item);
      for (Slot* slot : item.slots) slot->number = -1;
    }
    Flush& flush = *batch.flush;
    for (Item* item : batch.items) {
      flush.ops.push_back(item->op);
      flush.offsets.append(item->offsets);
      flush.scalars.append(item->scalars);
      if (item->line) {
        flush.lines.resize(batch.items.size());
        flush.lines[flush.ops.size() - 1] = item->line;
      }
      for (size_t at = 0; at < item->slots.size(); ++at) {
        Slot* slot = item->slots[at];
        if (slot->number < 0) {
          slot->number = batch.slots.size();
          batch.slots.push_back(slot);
          flush.states.push_back(state(*slot, item->op->layouts[at]));
        }
        flush.slots.push_back(slot->number);
      }
    }
    return batch;
  }

  // As `PlanCache`: the oldest template of the trace's family whose guards pass. It has no steps
  // if that is for Python to say, and Python may not be called.
  Plan find_plan(Flush& flush) {
    Key key{static_cast<int64_t>(flush.ops.size())};
    c10::SmallVector<int64_t, 512> inputs;
    const int64_t* offsets = flush.offsets.begin();
    for (const auto& op : flush.ops) {
      key.push_back(op->family);
      inputs.append(op->numbers.begin(), op->numbers.end());
      inputs.append(offsets, offsets + op->operands);
      offsets += op->operands;
    }
    key.append(flush.slots);
    key.append(flush.states);
    Plan plan;
    if (auto known = families_.find(key); known != families_.end()) {
      for (const auto& steps : known->second)
        if (evaluate(steps->program, inputs, plan.numbers)) return plan.steps = steps, plan;
    }
    if (!uninterrupted) return plan;
    plan = host_.plan(flush);
    if (plan.steps->provisional) return plan;
    if (families_.size() >= limits.most_answers) families_.clear();
    auto& family = families_[key];
    if (family.size() == kMostTemplates) family.erase(family.begin());
    family.push_back(plan.steps);
    return plan;
  }

  // False, with nothing done, if it needs Python and may not call it.
  bool run(Batch& batch, Text cause, Text replay) {
    const Op& op = *batch.items[0]->op;
    bool sound = !replay && std::none_of(batch.slots.begin(), batch.slots.end(),
                                         [](Slot* s) { return s->error; });
    Plan plan = sound ? find_plan(*batch.flush) : Plan();
    bool bound = plan.steps && plan.steps->direct;
    if (!uninterrupted && (!bound || batch.items[0]->scope->lines)) return false;

    c10::SmallVector<Strong, 32> buffers;
    for (Slot* slot : batch.slots) buffers.push_back(slot->storage());
    auto recorded = recorded_.find(op.device);
    c10::OptionalStreamGuard on;
    if (recorded != recorded_.end() && current(op.device) != recorded->second.stream)
      on.reset_stream(recorded->second.stream);
    bool direct = bound && allocate(plan, op.device, op.allocator, buffers);
    if (!direct && !uninterrupted) return false;

    for (Strong& storage : buffers)
      if (storage) allow(*storage);
    try {
      void* stream = recorded == recorded_.end() ? nullptr : recorded->second.raw;
      std::optional<Failed> failed;
      if (direct) failed = run_steps(plan, buffers, batch.flush->scalars, stream);
      if (failed) {
        host_.slowly([&] { replay = run_in_python(batch, plan, nullptr, buffers, failed); });
      } else if (!direct) {
        buffers.resize(batch.slots.size());
        if (bound) replay = "too little memory for the fused plan";
        replay = run_in_python(batch, replay ? Plan() : plan, replay, buffers);
      }
    } catch (const std::exception& error) {
      // It may have begun to overwrite what it reads, so it cannot be run again.
      fail(batch, error.what());
      settle(batch, buffers, nullptr);
      throw;
    }
    // The stream that is current may rely on an event from before this work, so it waits.
    if (auto waiting = on.original_stream()) {
      c10::Event done(op.device.type());
      done.record(recorded->second.stream);
      done.block(*waiting);
    }
    if (!replay) hand_over(plan, buffers);
    replay ? tell_of_replay(batch, replay) : tell_of_kernels(batch, cause, plan.steps);
    settle(batch, buffers, replay ? nullptr : plan.steps.get());
    // The op that is about to use these results is on another stream than their memory.
    if (on.original_stream()) reusable.clear();
    return true;
  }

  // Returns why the ops ran in PyTorch, if they did.
  Text run_in_python(Batch& batch, const Plan& plan, Text replay,
                     c10::SmallVectorImpl<Strong>& buffers,
                     const std::optional<Failed>& failed = {}) {
    py::list storages = Host::list(buffers);
    py::dict errors;
    for (Slot* slot : batch.slots)
      if (slot->error) errors[py::int_(slot->number)] = object_of(slot->error);
    py::object reason =
        host_.call("run", object_of(plan.steps ? plan.steps->object : nullptr),
                   Host::list(plan.numbers), host_.trace(*batch.flush), storages, errors, failed);
    for (Slot* slot : batch.slots) {
      py::object storage = storages[slot->number];
      if (!storage.is_none())
        buffers[slot->number] = share(storage.cast<c10::Storage>().unsafeGetStorageImpl());
      if (errors.contains(slot->number)) slot->error = hold(errors[py::int_(slot->number)]);
    }
    return replay ? replay : reason.is_none() ? nullptr : intern(reason.cast<std::string>());
  }

  void fail(Batch& batch, const std::string& why) {
    py::gil_scoped_acquire gil;
    Held error = hold(py::handle(PyExc_RuntimeError)(why));
    for (Item* item : batch.items)
      for (size_t at : item->op->outputs) item->slots[at]->error = error;
  }

  // Whatever has failed, or still has a write pending, is forbidden again.
  void settle(Batch& batch, c10::ArrayRef<Strong> buffers, const Template* steps) {
    c10::SmallVector<size_t, 32> writers;
    for (Slot* slot : batch.slots) writers.push_back(slot->writers);
    for (size_t at = 0; at < batch.items.size(); ++at) {
      Item& item = *batch.items[at];
      item.fate = steps && steps->carried[at] ? Item::Stays : Item::Gone;
      for (size_t output : item.fate == Item::Gone ? item.op->outputs : kNone) {
        Slot& slot = *item.slots[output];
        --writers[slot.number];
        if (slot.error || slot.real) continue;
        slot.real = buffers[slot.number];
        if (slot.real && is_large(slot.real.get())) note_made(slot.real.get());
      }
    }
    for (Slot* slot : batch.slots) {
      const Strong& storage = buffers[slot->number];
      if (storage && slot->error) {
        mark_failed(*storage, slot->error);
      } else if (storage && writers[slot->number]) {
        forbid(*storage, kPendingMessage);
      }
    }
    pending.remove_gone();
  }

  void tell_of_kernels(Batch& batch, Text cause, const std::shared_ptr<Template>& steps) {
    Flush& flush = *batch.flush;
    flush.steps = steps;
    for (size_t at = 0; at < batch.items.size(); ++at) {
      bool& counted = batch.items[at]->counted;
      if (counted) continue;
      counted = !steps->unused[at];
      flush.fused_ops += counted && !steps->called[at];
      flush.discarded_ops += !counted && !steps->carried[at];
    }
    Event event{.type = Event::Flushed, .name = cause, .flush = std::move(batch.flush)};
    if (batch.items[0]->scope->lines) event.line = host_.line();
    for (Slot* slot : batch.slots) event.storages.push_back(slot->name());
    batch.items[0]->scope->tell(event);
  }

  static void tell_of_replay(Batch& batch, Text reason) {
    for (Item* item : batch.items) {
      const Op& op = *item->op;
      Event event{Event::RanInPyTorch, unsigned(op.operands), op.name,
                  op.library ? nullptr : reason};
      event.line = item->line;
      for (size_t at = 0; at < event.read; ++at) event.storages.push_back(item->slots[at]->name());
      for (size_t at : item->op->outputs) event.storages.push_back(item->slots[at]->name());
      item->scope->tell(event);
    }
  }

  inline static const std::vector<size_t> kNone;
  const Host& host_;
  // The compiler and the kernels pass barriers too, which must not flush in their turn.
  bool flushing_ = false;
  // As `MOST_ANSWERS` in family.py.
  static constexpr size_t kMostTemplates = 64;
  std::unordered_map<Key, std::vector<std::shared_ptr<Template>>, KeyHash> families_;
  std::unordered_map<c10::Device, Recorded> recorded_;
  std::unordered_map<c10::Stream, RawStream> raw_streams_;
};

}  // namespace ruda
