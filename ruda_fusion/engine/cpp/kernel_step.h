// Launches one generated kernel.
#pragma once

#include <ATen/Parallel.h>
#include <ATen/record_function.h>
#include <c10/core/DeviceGuard.h>

#include <cstring>
#include <thread>

#include "callbacks.h"

namespace ruda {

// A kernel's parameters, laid out as it expects them. It is on the stack, so threads share nothing.
class ParameterRecord {
 public:
  ParameterRecord(const KernelStep& step, const PlanInputs& inputs)
      : bytes_(step.record_bytes), words_((bytes_ + sizeof(int64_t) - 1) / sizeof(int64_t), 0) {
    for (size_t at = 0; at < step.buffers.size(); ++at)
      put(at * sizeof(void*), inputs.buffers[step.buffers[at]]->mutable_data());
    for (const KernelParameter& number : step.numbers)
      put_integer(number, inputs.numbers[number.source]);
    for (const KernelParameter& scalar : step.scalars) {
      c10::Scalar value = scalar.of(inputs.scalars[scalar.source]);
      if (scalar.type == 'f' || scalar.type == 'd')
        put_float(scalar, value.toDouble());
      else
        put_integer(scalar, value.toLong());
    }
  }

  void append(std::initializer_list<int64_t> words) { words_.append(words); }
  void* data() { return words_.data(); }
  int64_t word(size_t at) const { return words_[at]; }
  size_t bytes() const { return bytes_; }

  template <typename T>
  void put(size_t offset, T value) {
    std::memcpy(static_cast<char*>(data()) + offset, &value, sizeof value);
  }

 private:
  void put_integer(const KernelParameter& where, int64_t value) {
    where.type == 'i' ? put(where.offset, static_cast<int32_t>(value)) : put(where.offset, value);
  }
  void put_float(const KernelParameter& where, double value) {
    where.type == 'f' ? put(where.offset, static_cast<float>(value)) : put(where.offset, value);
  }

  size_t bytes_;
  c10::SmallVector<int64_t, 32> words_;
};

// Queues a kernel on the current device, and returns the status. Both vendors take its parameters
// in a list of tagged pointers, and differ only in the tag that ends the list.
template <typename Launcher>
int queue(const Launcher& kernel, int64_t grid, ParameterRecord& record, void* stream,
          uintptr_t end_tag) {
  size_t bytes = record.bytes();
  constexpr uintptr_t kRecord = 1, kRecordBytes = 2;
  auto tag = [](uintptr_t which) { return reinterpret_cast<void*>(which); };
  void* extra[] = {tag(kRecord), record.data(), tag(kRecordBytes), &bytes, tag(end_tag)};
  return kernel.launch(kernel.function, grid, 1, 1, kernel.threads, 1, 1, kernel.shared_bytes,
                       stream, nullptr, extra);
}

inline void launch(const DriverLauncher& kernel, const KernelStep& step, const PlanInputs& inputs) {
  int64_t grid = inputs.numbers[step.grid];
  TORCH_CHECK(grid <= INT32_MAX, "a fused kernel needs ", grid,
              " blocks, more than CUDA can launch");
  ParameterRecord record(step, inputs);
  // It is freed once the kernel is queued. The allocator reuses it only later on the same stream.
  c10::DataPtr scratch;
  if (kernel.scratch_bytes) {
    c10::DeviceGuard on(inputs.executable.device);
    scratch = inputs.executable.allocator->allocate(grid * kernel.scratch_bytes);
    record.put(kernel.scratch_offset, scratch.get());
  }
  // Another device may be current, or on a new thread none.
  kernel.push_context(kernel.context);
  int status = queue(kernel, grid, record, inputs.stream, /* CU_LAUNCH_PARAM_END */ 0);
  kernel.pop_context(nullptr);
  TORCH_CHECK(status == 0, "CUDA error ", status, " when launching a fused kernel");
}

inline void launch(const HipLauncher& kernel, const KernelStep& step, const PlanInputs& inputs) {
  int64_t grid = inputs.numbers[step.grid];
  TORCH_CHECK(grid <= UINT32_MAX / kernel.threads, "a fused kernel needs ", grid,
              " blocks, more than HIP can launch");
  ParameterRecord record(step, inputs);
  int before = kernel.device;
  kernel.get_device(&before);
  int status = before == kernel.device ? 0 : kernel.set_device(kernel.device);
  if (!status) status = queue(kernel, grid, record, inputs.stream, /* HIP_LAUNCH_PARAM_END */ 3);
  if (before != kernel.device) kernel.set_device(before);
  TORCH_CHECK(status == 0, "HIP error ", status, " when launching a fused kernel");
}

inline void launch(const GraphLauncher& own, const KernelStep&, const PlanInputs& inputs) {
  own.push_context(own.context);
  int status = own.launch(own.graph, inputs.stream);
  own.pop_context(nullptr);
  TORCH_CHECK(status == 0, "CUDA error ", status, " when launching a CUDA graph");
}

// The kernel takes its tiles from a shared counter, so fewer threads only make it slower.
RARELY inline void run_on_new_threads(ThreadLauncher::Function function, void* record,
                                      int64_t threads) {
  std::vector<std::thread> others;
  try {
    while (--threads) others.emplace_back(function, record);
  } catch (const std::system_error&) {
  }
  function(record);
  for (std::thread& other : others) other.join();
}

inline void launch(const ThreadLauncher& kernel, const KernelStep& step, const PlanInputs& inputs) {
  RECORD_FUNCTION(step.name.c_str(), c10::ArrayRef<const c10::IValue>());
  int64_t team = at::get_num_threads();
  int64_t threads = std::clamp<int64_t>(inputs.numbers[step.grid], 1, team);
  ParameterRecord record(step, inputs);
  record.append({/* the counter */ 0, threads});
  if (threads == 1)
    kernel.function(record.data());
  else if (kernel.parallel)  // with the whole team, which OpenMP would make anew for another size
    kernel.parallel(kernel.function, record.data(), team, 0);
  else
    run_on_new_threads(kernel.function, record.data(), threads);
  // A thread that can get no scratch memory takes no tile, and so leaves the counter alone.
  TORCH_CHECK_WITH(OutOfMemoryError, record.word(step.record_bytes / sizeof(int64_t)),
                   "a fused kernel got no scratch memory");
}

inline void launch(const PythonLauncher& kernel, const KernelStep& step, const PlanInputs& inputs) {
  RECORD_FUNCTION(step.name.c_str(), c10::ArrayRef<const c10::IValue>());
  python::run_kernel(kernel, step, inputs);
}

}  // namespace ruda
