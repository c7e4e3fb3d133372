// A scope is one entry into a context: what it asks for, and where its events go.
#pragma once

#include <atomic>

#include "log.h"

namespace ruda {

// The scopes of a thread form a chain, innermost first. Leaving a context only marks its scope as
// closed, so any thread may do that, and in any order, as generators do.
//
// It is a `SafePyObject` because PyTorch hands those on to autograd's threads. It holds no object.
struct Scope : c10::SafePyObject {
  static constexpr int64_t kNotRecording = -1;

  Scope() : SafePyObject(nullptr, nullptr) {}

  // Which `Options`, by Python's numbering.
  int64_t options = kNotRecording;
  // Whether each op and event notes the line of the program.
  bool notes_lines = false;
  // Whether calls that repeat are replayed.
  bool replays = false;
  // Whether a barrier opened it, around C++ that touches the results of its own ops.
  bool is_pause = false;
  // The context's log, which also tells whose scope this is. The scope of an opaque op has none.
  std::shared_ptr<Log> log;
  // The context's `Journal`, in which Python counts replays.
  PyRef journal;
  // The dry run that it is part of, if any, and whether that run began with it.
  PyRef dry_run;
  bool begins_dry_run = false;
  std::shared_ptr<Scope> outer;
  // The scope that `enable()` had opened when this one was entered.
  std::shared_ptr<Scope> enabled;
  std::atomic<bool> is_open = true;

  bool records() const { return options != kNotRecording; }

  // Adds the event to the logs of this context and of those around it.
  void tell(const Event& event) const {
    for_each_listener([&](const Scope& scope) { scope.log->add(event); });
  }

  // Visits this scope, and one scope of each other context around it that counts.
  template <typename Visit>
  void for_each_listener(Visit&& visit) const {
    if (log) visit(*this);
    if (outer || enabled) visit_outer(visit);
  }

 private:
  [[gnu::noinline]] void visit_outer(c10::function_ref<void(const Scope&)> visit) const {
    c10::SmallVector<const Log*, 4> told{log.get()};
    auto tell_once = [&](const Scope& scope) {
      bool listens = scope.is_open && (scope.records() || scope.begins_dry_run);
      if (!listens || std::ranges::count(told, scope.log.get())) return;
      visit(scope);
      told.push_back(scope.log.get());
    };
    // What a dry run skips is nothing to the real contexts around it.
    for (const Scope* at = outer.get(); at && at->dry_run == dry_run; at = at->outer.get())
      tell_once(*at);
    if (enabled && !dry_run) tell_once(*enabled);
  }
};

using ScopeRef = std::shared_ptr<Scope>;

inline const std::string kScopeName = "ruda_fusion";

// The innermost open scope of this thread, or null. The caller holds the engine's lock.
inline ScopeRef thread_scope() {
  const auto* object = torch_private::thread_object(kScopeName);
  ScopeRef scope = object ? std::static_pointer_cast<Scope>(*object) : nullptr;
  while (scope && !scope->is_open) scope = scope->outer;
  return scope;
}

inline void set_thread_scope(ScopeRef scope) {
  at::impl::ThreadLocalPythonObjects::set(kScopeName, std::move(scope));
}

}  // namespace ruda
