// Opening and closing scopes, and which one applies to a thread. Every caller holds the lock.
#pragma once

#include "callbacks.h"

namespace ruda {

class Scopes {
 public:
  bool any_is_open() const { return !open_.empty(); }

  // This thread's own scope, or else the one that `enable()` has opened, or null.
  ScopeRef current() {
    if (ScopeRef own = thread_scope()) return own;
    return enabled_ && (has_joined() || join()) ? enabled_ : nullptr;
  }

  // Makes the scope this thread's innermost.
  void open(const ScopeRef& scope) {
    scope->outer = thread_scope();
    // Generators that take turns would otherwise grow the chain for ever.
    for (Scope* at = scope->outer.get(); at; at = at->outer.get())
      while (at->outer && !at->outer->is_open) at->outer = at->outer->outer;
    if (scope->outer && scope->outer->dry_run) {
      scope->dry_run = scope->outer->dry_run;
      scope->begins_dry_run = false;
    }
    scope->enabled = enabled_;
    open_.push_back(scope);
    set_thread_scope(scope);
  }

  // Makes it the scope of every thread that has none of its own.
  void open_everywhere(const ScopeRef& scope) {
    open_.push_back(enabled_ = scope);
    at::impl::ThreadLocalPythonObjects::set(kJoinedName, enabled_);
  }

  const ScopeRef& enabled() const { return enabled_; }

  // The scope to close when a context is left: its innermost on this thread, or else its latest,
  // since a generator may end on another thread than it began on.
  ScopeRef opened_by(const Log* context) const {
    for (ScopeRef at = thread_scope(); at; at = at->outer)
      if (at->is_open && at->log.get() == context) return at;
    for (auto at = open_.rbegin(); at != open_.rend(); ++at)
      if ((*at)->log.get() == context && *at != enabled_) return *at;
    return nullptr;
  }

  // A dry run's scopes end with it, even those of generators that are still suspended.
  void close(const ScopeRef& closed) {
    close_if([&](const ScopeRef& scope) {
      return scope == closed || (closed->begins_dry_run && scope->dry_run == closed->dry_run);
    });
  }

  void close_all() {
    close_if([](const ScopeRef&) { return true; });
  }

 private:
  inline static const std::string kJoinedName = "ruda_fusion.enable";

  bool has_joined() const {
    const auto* joined = torch_private::thread_object(kJoinedName);
    return joined && *joined == enabled_;
  }

  // A kernel that began before `enable()` calls ops of its own, and expects their results at once.
  // Python can tell when a thread has left such a call. Autograd's threads run no Python, and take
  // the answer over from the thread that has started their backward pass.
  RARELY bool join() {
    bool must_wait = !PyGILState_GetThisThreadState();
    if (!must_wait) call_python([&] { must_wait = python::is_in_older_call(); });
    if (!must_wait && enabled_) at::impl::ThreadLocalPythonObjects::set(kJoinedName, enabled_);
    return !must_wait;
  }

  template <typename Test>
  void close_if(Test&& test) {
    for (const ScopeRef& scope : open_) {
      scope->is_open = !test(scope);
      // A closed scope may linger on a thread that must never wait for the GIL.
      if (!scope->is_open) scope->journal = nullptr;
    }
    std::erase_if(open_, [](const ScopeRef& scope) { return !scope->is_open; });
    if (enabled_ && !enabled_->is_open) enabled_ = nullptr;
    set_thread_scope(thread_scope());
  }

  std::vector<ScopeRef> open_;
  ScopeRef enabled_;
};

}  // namespace ruda
