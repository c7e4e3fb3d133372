// The ops that have not run yet, and the storages that they touch. As pending.py.
#pragma once

#include <unordered_map>

#include "log.h"
#include "ops.h"

namespace ruda {

inline const std::string kPendingMessage =
    "This tensor's contents are pending inside ruda_fusion.fuse(), and C++ code asked for their "
    "address. Call ruda_fusion.sync() first, or run that code under fuse(enabled=False).";

struct Slot {
  // The weak reference also keeps the address from being used again.
  Weak weak;
  // Once it has memory it is held, since pending ops need what is in it.
  Strong real;
  const Scope* scope;
  size_t nbytes;
  Held error;
  size_t uses = 0, writers = 0;
  // For a pending result, the bytes of the largest tensor in memory that it is computed from.
  size_t source_bytes = 0;
  bool kept = false;
  // Working marks of one flush.
  bool needed = false, overwritten = false, demanded = false, used_later = false;
  int64_t number = -1;

  bool alive() const { return real || !weak.expired(); }
  StorageImpl* name() const { return weak._unsafe_get_target(); }
  Strong storage() const { return real ? real : weak.lock(); }
};

struct Item {
  std::shared_ptr<Op> op;
  std::shared_ptr<Scope> scope;
  Held line;
  c10::SmallVector<Slot*, 4> slots;
  c10::SmallVector<int64_t, 4> offsets;
  c10::SmallVector<c10::Scalar, 2> scalars;
  bool counted = false, kept = false;
  enum Fate { Stays, Due, Gone } fate = Stays;

  template <typename Test>
  bool any_output(Test&& test) const {
    return std::any_of(op->outputs.begin(), op->outputs.end(),
                       [&](size_t at) { return test(*slots[at]); });
  }
};

// What a flush computes, besides what is about to be read or written.
enum class Reach { Nothing, AllButKept, All };

class Pending {
 public:
  std::vector<Item> items;
  // Freeing a storage may run a finalizer, so that waits until the flush is over.
  std::vector<Strong> released;

  Slot* find(StorageImpl* storage) {
    auto found = slots_.find(storage);
    return found == slots_.end() ? nullptr : &found->second;
  }

  Slot* slot(StorageImpl* storage, bool real, const Scope* scope) {
    if (Slot* known = find(storage)) return known;
    Strong strong = share(storage);
    if (real) held_bytes_ += storage->nbytes();
    Slot slot{Weak(strong), real ? strong : Strong(), scope, storage->nbytes()};
    if (spare_slots_.empty()) return &slots_.emplace(storage, std::move(slot)).first->second;
    auto node = spare_slots_.pop_back_val();
    node.key() = storage;
    node.mapped() = std::move(slot);
    return &slots_.insert(std::move(node)).position->second;
  }

  void add(Item&& item, c10::ArrayRef<StorageImpl*> storages) {
    size_t source = 0;
    for (size_t at = 0; at < item.slots.size(); ++at) {
      Slot& slot = *item.slots[at];
      ++slot.uses;
      if (at >= item.op->operands) slot.source_bytes = source;
      source = std::max<size_t>(source, slot.real ? item.op->layouts[at].span : slot.source_bytes);
    }
    for (size_t at : item.op->outputs) {
      if (item.slots[at]->writers++) continue;
      auto& message = storages[at]->extra_meta_;
      if (!message && !spare_messages_.empty()) message = spare_messages_.pop_back_val();
      forbid(*storages[at], kPendingMessage);
    }
    items.push_back(std::move(item));
  }

  bool is_unpacked(StorageImpl* storage) {
    const Slot* slot = find(storage);
    return slot && !slot->real && slot->source_bytes && 3 * slot->source_bytes <= 2 * slot->nbytes;
  }

  // Why all but the kept items should be flushed before this op is added, if they should.
  Text overflow(const Op& next) const {
    size_t length = items.size() - kept_, slack = next.outputs.size() > 1 ? limits.slack : 0;
    if (length >= limits.window + slack) {
      auto first = std::ranges::find(items, false, &Item::kept);
      if (first->op.get() == &next || length >= limits.longest_window + slack)
        return "many pending ops";
    }
    auto is_call = [](const Item& item) { return item.op->library; };
    if (next.library && size_t(std::ranges::count_if(items, is_call)) >= limits.most_calls)
      return "many pending ops";
    if (held_bytes_ <= limits.orphan_bytes) return nullptr;
    size_t count = 0, held = 0, largest = 0, saved = 0;
    for (const auto& [_, slot] : slots_) {
      if (slot.kept) continue;
      if (!slot.real && slot.alive()) saved += slot.nbytes;
      if (!slot.real || !is_orphan(slot.real)) continue;
      ++count;
      held += slot.nbytes;
      largest = std::max(largest, slot.nbytes);
    }
    bool outweigh = count >= limits.orphans && held >= saved + 2 * largest;
    bool many = outweigh || count >= limits.most_orphans;
    size_t limit = many ? limits.orphan_bytes : limits.most_orphan_bytes;
    return held > limit ? "much memory held by pending ops" : nullptr;
  }

  // Marks what must run before these storages are read and written, and what can never matter.
  void split(const Storages& read, const Storages& written, Reach reach) {
    for (auto& [_, slot] : slots_)
      slot.needed = slot.demanded = slot.overwritten = slot.used_later = false;
    for (Item& item : items) {
      if (reach == Reach::Nothing || (reach == Reach::AllButKept && item.kept)) continue;
      for (size_t at : item.op->outputs)
        item.slots[at]->needed = item.slots[at]->demanded = item.slots[at]->alive();
    }
    for (StorageImpl* storage : read)
      if (Slot* slot = find(storage)) slot->needed = slot->demanded = true;
    for (StorageImpl* storage : written)
      if (Slot* slot = find(storage)) slot->needed = slot->demanded = slot->overwritten = true;

    for (auto item = items.rbegin(); item != items.rend(); ++item) {
      auto& slots = item->slots;
      bool forced = std::ranges::any_of(slots, &Slot::overwritten);
      if (!item->any_output([](Slot& s) { return s.needed || s.used_later || s.alive(); })) {
        item->fate = Item::Gone;
      } else if (forced || item->any_output([](Slot& s) { return s.needed; })) {
        item->fate = Item::Due;
        for (Slot* slot : slots) slot->needed = true;
        for (size_t at : item->op->outputs) {
          Slot& slot = *slots[at];
          slot.demanded |= ((forced || item->kept) && slot.alive()) || (forced && slot.used_later);
          slot.overwritten = true;
        }
      } else {
        item->fate = Item::Stays;
        for (Slot* slot : slots) slot->used_later = true;
      }
    }
  }

  void remove_gone() {
    std::erase_if(items, [](Item& item) {
      if (item.fate != Item::Gone) return false;
      for (Slot* slot : item.slots) --slot->uses;
      for (size_t at : item.op->outputs) --item.slots[at]->writers;
      return true;
    });
    mark_kept();
    held_bytes_ = 0;
    for (auto at = slots_.begin(); at != slots_.end();) {
      Slot& slot = at->second;
      if (slot.uses && slot.real && !slot.kept) held_bytes_ += slot.nbytes;
      if (!slot.uses && slot.real) released.push_back(std::move(slot.real));
      slot.uses ? void(++at) : retire(slots_.extract(at++));
    }
  }

 private:
  using Slots = std::unordered_map<StorageImpl*, Slot>;

  // Most of what an op allocates is used again. A dead storage lasts as long as its weak reference.
  void retire(Slots::node_type node) {
    Slot slot = std::move(node.mapped());
    if (spare_slots_.size() < limits.longest_window) spare_slots_.push_back(std::move(node));
    if (slot.weak.expired() && slot.name()->extra_meta_ &&
        spare_messages_.size() < limits.longest_window)
      spare_messages_.push_back(std::move(slot.name()->extra_meta_));
  }

  void mark_kept() {
    if (std::exchange(kept_, 0))
      for (auto& [_, slot] : slots_) slot.kept = false;
    for (Item& item : items) {
      auto operands = c10::ArrayRef<Slot*>(item.slots).slice(0, item.op->operands);
      auto cheap = [&](Slot* slot) {
        return slot->kept ||
               (slot->real && slot->nbytes <= limits.kept_ratio * item.slots.back()->nbytes);
      };
      item.kept = item.counted && kept_ < limits.most_kept && !operands.empty() &&
                  std::ranges::all_of(operands, cheap);
      if (!item.kept) continue;
      ++kept_;
      for (Slot* slot : item.slots) slot->kept = true;
    }
  }

  Slots slots_;
  c10::SmallVector<Slots::node_type, 0> spare_slots_;
  c10::SmallVector<std::unique_ptr<c10::StorageExtraMeta>, 0> spare_messages_;
  size_t held_bytes_ = 0, kept_ = 0;
};

// Notes on storages that outlive no storage.
template <typename Note>
class WeakTable {
 public:
  bool empty() const { return notes_.empty(); }
  void clear() {
    if (!empty()) notes_.clear();
  }
  void erase(StorageImpl* storage) { notes_.erase(storage); }

  const Note* find(StorageImpl* storage) const {
    auto found = notes_.find(storage);
    return found == notes_.end() ? nullptr : &found->second.second;
  }

  void set(StorageImpl* storage, Note note) {
    if (notes_.size() >= sweep_at_) sweep();
    notes_.insert_or_assign(storage, std::pair(Weak(share(storage)), std::move(note)));
  }

  void sweep() {
    std::erase_if(notes_, [](const auto& item) { return item.second.first.expired(); });
    sweep_at_ = 2 * notes_.size() + 64;
  }

 private:
  std::unordered_map<StorageImpl*, std::pair<Weak, Note>> notes_;
  size_t sweep_at_ = 64;
};

}  // namespace ruda
