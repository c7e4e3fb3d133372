// What Python can ask of the engine. core.cpp defines it, and module.cpp binds it.
//
// The two files are compiled side by side. The first holds all that runs for each op, and is
// optimised. The second holds all that knows pybind11, which is slow to compile, and barely is.
#pragma once

#include <atomic>

#include "execution.h"
#include "exposure.h"
#include "scope.h"

namespace ruda::engine {

// Whether a context is open in any thread, or an earlier one has left a failed result.
inline std::atomic<bool> is_active = false;

// What a thread has done so far. Its growth during a call tells whether a replay would pay.
struct Work {
  int64_t ops = 0, library_ops = 0, calls = 0, replays = 0, backward_passes = 0;
  // The largest result of an op that was left pending.
  int64_t largest_deferred_bytes = 0;
};
inline thread_local Work work;

// ---- Hooks

// Returns false if there is no such operator yet. Views get no hook. A composite op's kernel runs
// in autograd's place, so such an op gets a hook there too.
bool install_hook(const std::string& name, const std::string& overload, bool is_composite);
// Gives a hook to each operator that has been defined since the last call.
void hook_new_ops();
void hook_streams(c10::DeviceType type);
// Gives the package's own ops those of their kernels that are written in C++.
void define_kernels();

// ---- Contexts

// The scope is open when this returns, and also when it throws.
void enter(const ScopeRef& scope, bool everywhere);
// Computes what is pending, and closes the scope even if that throws.
void leave(const ScopeRef& scope);
// The scope that leaving this context closes, and the one that `enable()` opened. Both may be null.
ScopeRef scope_of(const Log* context);
ScopeRef enabled_scope();
// The scope that applies to this thread, or null. The caller holds the lock.
ScopeRef current_scope();
PyRef current_dry_run();
Lock& lock();
// In a forked child: the lock is free again, and no context is open.
void reset_after_fork();

// ---- Barriers

// What the caller is about to do with some memory.
enum class Access { Read, Write, TakeAddress };
void flush_for(Text cause, const Storages& storages, Access access);
void flush_all(Text cause);
// Computes the storage, and defers no op on it for as long as the result lives.
std::shared_ptr<Loan> lend(StorageImpl* storage, bool was_resizable);

// ---- Dry runs

// A storage of this size whose memory cannot be touched, and a way to give it memory after all.
StrongStorage dry_storage(int64_t nbytes, c10::Device device, c10::Allocator* allocator);
void give_memory(StorageImpl& storage);
// From now on reading one of these raises.
void fail(c10::ArrayRef<StrongStorage> storages, const std::string& why);

// Drops every cached inference and plan.
void forget_answers();

}  // namespace ruda::engine
