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
    // A kernel that began before `enable()` calls ops of its own, and expects their results at
    // once.
    static thread_local size_t joined = 0;
    if (enabled_ && joined != enablings_) {
      bool must_wait = false;
      call_python([&] { must_wait = python::is_in_older_call(); });
      if (must_wait) return nullptr;
      joined = enablings_;
    }
    return enabled_;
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
    ++enablings_;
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
  template <typename Test>
  void close_if(Test&& test) {
    for (const ScopeRef& scope : open_) scope->is_open = !test(scope);
    std::erase_if(open_, [](const ScopeRef& scope) { return !scope->is_open; });
    if (enabled_ && !enabled_->is_open) enabled_ = nullptr;
    set_thread_scope(thread_scope());
  }

  std::vector<ScopeRef> open_;
  ScopeRef enabled_;
  size_t enablings_ = 0;
};

}  // namespace ruda
