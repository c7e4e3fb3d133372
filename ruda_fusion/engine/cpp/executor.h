// The methods of `Execution`. Only core.cpp includes this, so that they are optimised.
#pragma once

#include <c10/core/DeviceGuard.h>
#include <sys/mman.h>
#include <unistd.h>

#include "execution.h"
#include "kernel_step.h"
#include "library_step.h"

namespace ruda {

// Faulting in small pages takes as long as a short kernel does.
inline void ask_for_huge_pages([[maybe_unused]] StorageImpl& storage) {
#ifdef MADV_HUGEPAGE
  auto start = reinterpret_cast<uintptr_t>(memory_of(storage).get()) & -uintptr_t(getpagesize());
  madvise(reinterpret_cast<void*>(start), storage.nbytes(), MADV_HUGEPAGE);
#endif
}

// The CPU's allocator has no error type of its own.
inline bool is_out_of_memory(const std::exception& error) {
  const auto* own = dynamic_cast<const c10::Error*>(&error);
  return own && (dynamic_cast<const c10::OutOfMemoryError*>(own) ||
                 own->msg().find("DefaultCPUAllocator") != std::string::npos);
}

void Execution::allocate(const std::vector<Allocation>& allocations) {
  if (allocations.empty()) return;
  c10::Device device = executable_.device;
  c10::DeviceGuard on(device);
  for (auto [buffer, size] : allocations) {
    size_t nbytes = numbers_[size];
    StrongStorage& storage = buffers[buffer];
    if (!storage) storage = storage_without_memory(nbytes, device, executable_.allocator);
    storage->set_data_ptr_noswap(executable_.allocator->allocate(nbytes));
    if (nbytes >= executable_.huge_page_bytes.value_or(SIZE_MAX)) ask_for_huge_pages(*storage);
  }
}

bool Execution::allocate() {
  try {
    allocate(executable_.allocations);
    return true;
  } catch (const c10::Error& error) {
    if (!is_out_of_memory(error)) throw;
  }
  release_results();
  return false;
}

RARELY void Execution::release_results() {
  auto release = [&](size_t buffer) {
    if (buffers[buffer]) buffers[buffer]->set_data_ptr_noswap({nullptr, executable_.device});
  };
  for (const Allocation& allocation : executable_.allocations) release(allocation.buffer);
  for (const Step& step : executable_.steps) {
    for (const Allocation& allocation : step.allocations) release(allocation.buffer);
    if (const auto* library = std::get_if<LibraryStep>(&step.action))
      for (const BufferView& result : library->results)
        if (!std::ranges::count(library->copied_results, result.buffer)) release(result.buffer);
  }
}

void* Execution::stream() const {
  return executable_.has_streams ? current_stream(executable_.device).native_handle() : nullptr;
}

void Execution::run_step(size_t position) {
  BelowDispatch unseen;
  run_step(executable_.steps.at(position), stream());
}

void Execution::run_step(const Step& step, void* stream) {
  allocate(step.allocations);
  PlanInputs inputs{numbers_, scalars_, buffers, stream, executable_};
  if (const auto* kernel = std::get_if<KernelStep>(&step.action))
    std::visit([&](const auto& launcher) { launch(launcher, *kernel, inputs); }, kernel->launcher);
  else
    call_library(std::get<LibraryStep>(step.action), inputs, buffers);
}

bool Execution::run(OnFailure on_failure) {
  BelowDispatch unseen;
  void* own_stream = stream();
  for (const Step& step : executable_.steps) {
    for (size_t buffer : step.frees) buffers[buffer].reset();
    FailureRef failure = spoiled_.empty() ? nullptr : inherited_failure(step);
    try {
      if (!failure) run_step(step, own_stream);
    } catch (const std::exception& error) {
      if (step.restartable && is_out_of_memory(error)) {
        release_results();
        return false;
      }
      failure = on_failure(step, std::current_exception());
    }
    if (!failure) continue;
    for (size_t buffer : step.written) spoil(buffer, failure);
    for (const Allocation& allocation : step.allocations) spoil(allocation.buffer, failure);
  }
  for (auto [donor, receiver] : executable_.donations) {
    if (buffers[receiver])
      std::swap(memory_of(*buffers[receiver]), memory_of(*buffers[donor]));
    else
      buffers[receiver] = buffers[donor];
    if (FailureRef failure = failure_of(donor)) spoil(receiver, failure);
  }
  return true;
}

// The failure of a buffer that the step touches, if there is one. A step that overwrites a whole
// storage does not inherit that storage's failure: it clears it.
RARELY FailureRef Execution::inherited_failure(const Step& step) {
  const auto* library = std::get_if<LibraryStep>(&step.action);
  if (library && library->overwrites) {
    const BufferView& view = library->operands[0];
    StrongStorage& storage = buffers[view.buffer];
    if (storage && memory_of(*storage) && std::ranges::count(step.read, view.buffer) == 1) {
      at::Tensor target = tensor_at(view, numbers_, storage);
      if (target.is_non_overlapping_and_dense() && target.nbytes() == storage->nbytes())
        spoiled_[view.buffer] = nullptr;
    }
  }
  for (const Positions* touched : {&step.read, &step.written})
    for (size_t buffer : *touched)
      if (spoiled_[buffer]) return spoiled_[buffer];
  return nullptr;
}

}  // namespace ruda
