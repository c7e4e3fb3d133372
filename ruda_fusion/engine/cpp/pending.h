// The ops that have been recorded and have not run yet, and the storages that they touch.
//
// A pending op is in one of three states:
//
//   recorded --(a flush needs it)--> computed: its results have memory, and it is removed
//       |   \--(nothing can read its results)--> discarded, and removed
//       \--(a flush uses its value, but the plan does not store it)--> rematerialized
//
// A rematerialized op stays pending, and takes part in later flushes like any other. If keeping it
// saves memory it is also "parked": it then counts towards none of the limits that cause a flush.
#pragma once

#include <unordered_map>

#include "execution.h"
#include "scope.h"

namespace ruda {

inline const std::string kPendingMessage =
    "This tensor's contents are pending inside ruda_fusion.fuse(), and C++ code asked for their "
    "address. Call ruda_fusion.sync() first, or run that code under fuse(enabled=False).";

// A storage that some pending op reads or writes.
struct Slot {
  // A result is held weakly: that is how we know whether the program can still read it.
  WeakStorage weak;
  // Once the storage has memory it is held, since pending ops need what is in it.
  StrongStorage real;
  const Scope* scope;
  size_t nbytes;
  FailureRef failure;
  // How many pending ops touch it, and how many of those write it.
  size_t uses = 0, writers = 0;
  // For a pending result, the bytes of the largest tensor in memory that it is computed from.
  size_t source_bytes = 0;
  // Whether a parked op touches it.
  bool is_parked = false;

  // The marks of one flush, which `Pending::mark_due` sets.
  bool needed = false;       // an op that is due reads it, or it is demanded
  bool demanded = false;     // it must be in memory after the flush
  bool overwritten = false;  // it is about to be written, so earlier ops on it cannot wait
  bool used_later = false;   // an op that stays pending touches it
  int64_t number = -1;       // its number in the flush's trace

  bool is_alive() const { return real || !weak.expired(); }
  StorageImpl* address() const { return weak._unsafe_get_target(); }
  StrongStorage storage() const { return real ? real : weak.lock(); }
};

struct PendingOp {
  std::shared_ptr<Op> op;
  ScopeRef scope;
  PyRef line;
  // A slot for each of the op's layouts, and an offset for each operand.
  c10::SmallVector<Slot*, 4> slots;
  c10::SmallVector<int64_t, 4> offsets;
  c10::SmallVector<c10::Scalar, 2> scalars;
  // Whether a kernel has used its value. The stats count it then, and never again.
  bool was_used = false;
  bool is_parked = false;
  enum Fate { Stays, Due, Gone } fate = Stays;

  template <typename Test>
  bool any_output(Test&& test) const {
    return std::any_of(op->outputs.begin(), op->outputs.end(),
                       [&](size_t at) { return test(*slots[at]); });
  }
};

// What a flush computes, besides what is about to be read or written.
enum class FlushExtent { Nothing, AllButParked, All };

class Pending {
 public:
  // In program order.
  std::vector<PendingOp> ops;
  // Freeing a storage may run a finalizer, so the storages that a flush lets go of wait here.
  std::vector<StrongStorage> released;

  Slot* find(StorageImpl* storage) {
    auto found = slots_.find(storage);
    return found == slots_.end() ? nullptr : &found->second;
  }

  bool is_written(StorageImpl* storage) {
    const Slot* slot = find(storage);
    return slot && slot->writers;
  }

  // The storage's slot, which is made if it has none.
  Slot* slot_for(StorageImpl* storage, bool is_real, const Scope* scope) {
    if (Slot* known = find(storage)) return known;
    StrongStorage strong = share(storage);
    Slot* slot = insert(storage, {WeakStorage(strong), is_real ? strong : StrongStorage(), scope,
                                  storage->nbytes()});
    if (is_real) hold(*slot);
    return slot;
  }

  // From now on, asking for the address of a storage that the op writes raises an error.
  void add(PendingOp&& added, c10::ArrayRef<StorageImpl*> storages) {
    const Op& op = *added.op;
    size_t source = 0;
    for (size_t at = 0; at < added.slots.size(); ++at) {
      Slot& slot = *added.slots[at];
      ++slot.uses;
      if (at >= op.operand_count) slot.source_bytes = source;
      source = std::max<size_t>(source, slot.real ? op.layouts[at].span : slot.source_bytes);
    }
    for (size_t at : op.outputs) {
      if (added.slots[at]->writers++) continue;
      auto& message = torch_private::message_block_of(*storages[at]);
      if (!message && !spare_messages_.empty()) message = spare_messages_.pop_back_val();
      forbid_access(*storages[at], kPendingMessage);
    }
    ops.push_back(std::move(added));
  }

  // Whether the storage is pending, and is computed from at most two thirds of its own bytes, as a
  // dequantized weight is.
  bool is_unpacked(StorageImpl* storage) {
    const Slot* slot = find(storage);
    return slot && !slot->real && slot->source_bytes && 3 * slot->source_bytes <= 2 * slot->nbytes;
  }

  // Why all but the parked ops should be flushed before this op is added, or null. limits.py
  // explains the rules.
  Text overflow(const Op& next) const {
    size_t length = ops.size() - parked_count_;
    size_t slack = next.outputs.size() > 1 ? limits.window_slack : 0;
    if (length >= limits.flush_window + slack) {
      auto first = std::ranges::find(ops, false, &PendingOp::is_parked);
      if (first->op.get() == &next || length >= limits.max_flush_window + slack)
        return "many pending ops";
    }
    auto is_library = [](const PendingOp& pending) { return pending.op->library; };
    if (next.library &&
        size_t(std::ranges::count_if(ops, is_library)) >= limits.max_pending_library_calls)
      return "many pending ops";
    bool may_hold_too_much = held_bytes_ > limits.min_orphan_bytes ||
                             held_bytes_ >= limits.max_orphans * limits.sizable_orphan_bytes;
    return may_hold_too_much && orphans_are_too_large() ? "much memory held by pending ops" : nullptr;
  }

  // Sets each op's fate: due if it must run before these storages are read and written, gone if
  // nothing can read its results, and else it stays. One backward pass does it, as for liveness.
  void mark_due(const Storages& read, const Storages& written, FlushExtent extent) {
    for (auto& [_, slot] : slots_)
      slot.needed = slot.demanded = slot.overwritten = slot.used_later = false;
    for (PendingOp& pending : ops) {
      if (extent == FlushExtent::Nothing) break;
      if (extent == FlushExtent::AllButParked && pending.is_parked) continue;
      for (size_t at : pending.op->outputs) {
        Slot& slot = *pending.slots[at];
        slot.needed = slot.demanded = slot.is_alive();
      }
    }
    for (StorageImpl* storage : read)
      if (Slot* slot = find(storage)) slot->needed = slot->demanded = true;
    for (StorageImpl* storage : written)
      if (Slot* slot = find(storage)) slot->needed = slot->demanded = slot->overwritten = true;
    for (auto pending = ops.rbegin(); pending != ops.rend(); ++pending) decide_fate(*pending);
  }

  // Removes the ops that are gone, and the slots that no op touches any more.
  void remove_gone() {
    std::erase_if(ops, [](PendingOp& pending) {
      if (pending.fate != PendingOp::Gone) return false;
      for (Slot* slot : pending.slots) --slot->uses;
      for (size_t at : pending.op->outputs) --pending.slots[at]->writers;
      return true;
    });
    park();
    held_.clear(), held_bytes_ = 0;
    for (auto at = slots_.begin(); at != slots_.end();) {
      Slot& slot = at->second;
      if (slot.uses && slot.real && !slot.is_parked) hold(slot);
      if (!slot.uses && slot.real) released.push_back(std::move(slot.real));
      slot.uses ? void(++at) : recycle(slots_.extract(at++));
    }
  }

 private:
  using Slots = std::unordered_map<StorageImpl*, Slot>;

  Slot* insert(StorageImpl* storage, Slot&& slot) {
    if (spare_slots_.empty()) return &slots_.emplace(storage, std::move(slot)).first->second;
    auto node = spare_slots_.pop_back_val();
    node.key() = storage;
    node.mapped() = std::move(slot);
    return &slots_.insert(std::move(node)).position->second;
  }

  void hold(const Slot& slot) { held_.push_back(&slot), held_bytes_ += slot.nbytes; }

  static void decide_fate(PendingOp& pending) {
    bool cannot_wait = std::ranges::any_of(pending.slots, &Slot::overwritten);
    if (!pending.any_output([](Slot& s) { return s.needed || s.used_later || s.is_alive(); })) {
      pending.fate = PendingOp::Gone;
    } else if (cannot_wait || pending.any_output([](Slot& s) { return s.needed; })) {
      pending.fate = PendingOp::Due;
      for (Slot* slot : pending.slots) slot->needed = true;
      for (size_t at : pending.op->outputs) {
        Slot& slot = *pending.slots[at];
        // A value cannot be rematerialized past a write of what it reads. And a parked value that
        // is read again is likely to be read often.
        slot.demanded |= cannot_wait && (slot.is_alive() || slot.used_later);
        slot.demanded |= pending.is_parked && slot.is_alive();
        slot.overwritten = true;
      }
    } else {
      pending.fate = PendingOp::Stays;
      for (Slot* slot : pending.slots) slot->used_later = true;
    }
  }

  // This is asked at each op, so it looks at every slot only if the answer depends on that.
  bool orphans_are_too_large() const {
    size_t count = 0, sizable = 0, held = 0, largest = 0;
    for (const Slot* slot : held_) {
      if (!torch_private::is_sole_owner(slot->real)) continue;
      ++count;
      sizable += slot->nbytes >= limits.sizable_orphan_bytes;
      held += slot->nbytes;
      largest = std::max(largest, slot->nbytes);
    }
    if (sizable >= limits.max_orphans || held > limits.max_orphan_bytes) return true;
    if (held <= limits.min_orphan_bytes) return false;
    if (count >= limits.max_orphans) return true;
    return count >= limits.min_orphans && held >= 2 * largest && held >= saved_bytes() + 2 * largest;
  }

  // The bytes of the live results that have no memory yet.
  size_t saved_bytes() const {
    size_t saved = 0;
    for (const auto& [_, slot] : slots_)
      if (!slot.is_parked && !slot.real && slot.is_alive()) saved += slot.nbytes;
    return saved;
  }

  // Parks each rematerialized op whose operands are parked too, or are small beside its result.
  void park() {
    if (std::exchange(parked_count_, 0))
      for (auto& [_, slot] : slots_) slot.is_parked = false;
    for (PendingOp& pending : ops) {
      auto operands = c10::ArrayRef<Slot*>(pending.slots).slice(0, pending.op->operand_count);
      auto is_cheap_to_hold = [&](Slot* slot) {
        size_t most = limits.max_parked_ratio * pending.slots.back()->nbytes;
        return slot->is_parked || (slot->real && slot->nbytes <= most);
      };
      pending.is_parked = pending.was_used && parked_count_ < limits.max_parked_ops &&
                          !operands.empty() && std::ranges::all_of(operands, is_cheap_to_hold);
      if (!pending.is_parked) continue;
      ++parked_count_;
      for (Slot* slot : pending.slots) slot->is_parked = true;
    }
  }

  // Keeps a slot's heap blocks for a later op, which then seldom calls malloc. A dead storage's
  // object lasts as long as the weak reference to it.
  void recycle(Slots::node_type node) {
    Slot slot = std::move(node.mapped());
    if (spare_slots_.size() < limits.max_flush_window) spare_slots_.push_back(std::move(node));
    if (!slot.weak.expired() || spare_messages_.size() >= limits.max_flush_window) return;
    if (auto& message = torch_private::message_block_of(*slot.address()))
      spare_messages_.push_back(std::move(message));
  }

  Slots slots_;
  c10::SmallVector<Slots::node_type, 0> spare_slots_;
  c10::SmallVector<torch_private::MessageBlock, 0> spare_messages_;
  // The real slots that are not parked, and their bytes. The orphans are among them.
  std::vector<const Slot*> held_;
  size_t held_bytes_ = 0;
  size_t parked_count_ = 0;
};

}  // namespace ruda
