// The optimised half of the engine: the functions of engine.h.
#include <c10/util/ScopeExit.h>

#include "executor.h"
#include "guard_checks.h"
#include "hooks.h"
#include "stream_hooks.h"

namespace ruda::engine {
namespace {

Flusher& flusher = recorder.flusher;
using Locked = std::lock_guard<Lock>;

// Counts the operators that are defined, so that finding none new is cheap, and forgets those that
// are withdrawn.
struct DefinitionCounter final : c10::OpRegistrationListener {
  inline static std::atomic<int64_t> count = 0;
  void onOperatorRegistered(const c10::OperatorHandle&) override { ++count; }
  void onOperatorDeregistered(const c10::OperatorHandle& op) override { forget_definition(op); }
};

// After the last context has closed, the hooks stay active only for the sake of failed results.
void after_closing() {
  if (scopes.any_is_open()) return;
  recorder.exposure.forget_addresses();
  flusher.failures.sweep();
  is_active = !flusher.failures.empty();
}

// If compiling throws, the ops still run in PyTorch before the error goes on.
void flush_whatever_happens(Text cause) {
  try {
    flusher.flush_all(cause);
  } catch (...) {
    flusher.flush_all("an error", "a flush failed");
    throw;
  }
}

}  // namespace

void hook_new_ops() {
  static auto* listening = new c10::RegistrationHandleRAII(
      c10::Dispatcher::singleton().addRegistrationListener(std::make_unique<DefinitionCounter>()));
  static std::atomic<int64_t> hooked = -1;
  if (!listening || hooked == DefinitionCounter::count) return;
  Locked locked(flusher.lock);
  call_python([] {
    if (int64_t count = DefinitionCounter::count; hooked.exchange(count) != count)
      python::hook_new_ops();
  });
}

void define_kernels() {
  new c10::RegistrationHandleRAII(c10::Dispatcher::singleton().registerImpl(
      {"ruda_fusion::next_key", ""}, c10::DispatchKey::CompositeExplicitAutograd,
      c10::KernelFunction::makeFromBoxedFunction<&next_key>(), std::nullopt, nullptr,
      "ruda_fusion"));
}

void hook_streams(c10::DeviceType type) { StreamHooks::install(type); }

void enter(const ScopeRef& scope, bool everywhere) {
  Locked locked(flusher.lock);
  bool is_outermost = !scopes.any_is_open();
  everywhere ? scopes.open_everywhere(scope) : scopes.open(scope);
  if (!is_outermost) return flush_all("the start of a context");
  activate_hooks();
  hook_new_ops();
}

void leave(const ScopeRef& scope) {
  Locked locked(flusher.lock);
  auto close = c10::make_scope_exit([&] {
    scopes.close(scope);
    flusher.donors.forget_all();
    after_closing();
  });
  if (!passing_through) flush_whatever_happens("the end of the context");
}

ScopeRef scope_of(const Log* context) {
  Locked locked(flusher.lock);
  return scopes.opened_by(context);
}

ScopeRef enabled_scope() {
  Locked locked(flusher.lock);
  return scopes.enabled();
}

ScopeRef current_scope() { return scopes.current(); }

PyRef current_dry_run() {
  if (passing_through) return nullptr;
  Locked locked(flusher.lock);
  ScopeRef scope = thread_scope();
  return scope ? scope->dry_run : nullptr;
}

Lock& lock() { return flusher.lock; }

void reset_after_fork() {
  // A mutex knows its holder by a number, which the child's thread does not have.
  new (&flusher.lock) Lock();
  new (&bypass_lock) std::mutex();
  gate.reset_after_fork(/* the lock's entry */ 1);
  recorder.in_flight.clear();
  scopes.close_all();
  after_closing();
}

void flush_for(Text cause, const Storages& storages, Access access) {
  if (passing_through) return;
  Locked locked(flusher.lock);
  if (access == Access::Read) return flusher.flush_for(cause, storages);
  flusher.flush_for(cause, storages, storages);
  // An address that is taken in a pause, as by saving a checkpoint, is not kept.
  ScopeRef scope = thread_scope();
  bool keeps_address =
      access == Access::TakeAddress && scopes.any_is_open() && !(scope && scope->is_pause);
  for (StorageImpl* storage : storages) {
    flusher.donors.forget(storage);
    if (keeps_address) recorder.exposure.note_address_taken(storage);
  }
}

std::shared_ptr<Loan> lend(StorageImpl* storage, bool was_resizable) {
  Locked locked(flusher.lock);
  if (is_active) flush_for("an export", {storage}, Access::Write);
  auto loan = std::make_shared<Loan>();
  recorder.exposure.lend(storage, loan, was_resizable);
  return loan;
}

void flush_all(Text cause) {
  if (passing_through) return;
  Locked locked(flusher.lock);
  flusher.flush_all(cause);
  flusher.donors.forget_all();
}

StrongStorage dry_storage(int64_t nbytes, c10::Device device, c10::Allocator* allocator) {
  StrongStorage storage = storage_without_memory(nbytes, device, allocator);
  if (nbytes) forbid_access(*storage, kDryRunMessage);
  return storage;
}

void give_memory(StorageImpl& storage) { ensure_memory(storage); }

void fail(c10::ArrayRef<StrongStorage> storages, const std::string& why) {
  Locked locked(flusher.lock);
  auto failure = std::make_shared<Failure>(Failure{make_exception_ptr(std::runtime_error(why))});
  for (const StrongStorage& storage : storages) flusher.failures.add(*storage, failure);
  if (!storages.empty()) activate_hooks();
}

void forget_answers() {
  Locked locked(flusher.lock);
  recorder.forget_answers();
}

}  // namespace ruda::engine
