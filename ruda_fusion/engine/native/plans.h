// A template as flat data, and running one.
#pragma once

#include <ATen/Parallel.h>
#include <ATen/record_function.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/Scalar.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>

#include "calls.h"

namespace ruda {

// The driver's entry points. Python finds them, so that no CUDA header is needed.
struct Driver {
  int (*launch)(uintptr_t, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                void*, void**, void**);
  int (*push_context)(uintptr_t);
  int (*pop_context)(void**);
  int (*is_capturing)(void*, int*);
};
using Addresses = std::array<uintptr_t, sizeof(Driver) / sizeof(uintptr_t)>;

struct RawStream {
  void* handle;
  Driver driver;

  // The default stream cannot be captured.
  bool is_capturing() const {
    int status = 0;
    if (handle) driver.is_capturing(handle, &status);
    return status;
  }
};

// As `Bound` in cuda.py.
struct Launch {
  // Its offset among the parameters, its letter, its position in the plan or trace, and inversion.
  using Parameter = std::tuple<size_t, char, size_t, bool>;
  uintptr_t function, context;
  size_t grid;
  unsigned threads, shared_bytes;
  size_t parameter_bytes;
  std::vector<size_t> buffers;
  std::vector<Parameter> numbers, scalars;
  std::string name;
};

// As in postfix.py. False if a guard fails, or a number does not fit.
using Program = std::vector<std::pair<int, int64_t>>;
inline bool evaluate(const Program& program, c10::ArrayRef<int64_t> inputs, Numbers& results) {
  enum Step { Match, Constant, Input, Add, Subtract, Multiply, Divide, Modulo, Equal, Unequal };
  c10::SmallVector<int64_t, 64> stack;
  for (auto [step, operand] : program) {
    if (step == Match) {
      if (stack.back() != inputs[operand]) return false;
    } else if (step <= Input) {
      stack.push_back(step == Input ? inputs[operand] : operand);
    } else if (int64_t b = stack.pop_back_val(), a = stack.pop_back_val(); step >= Equal) {
      if (!(step == Equal ? a == b : step == Unequal ? a != b : a >= b)) return false;
    } else if (step >= Divide) {
      if (b <= 0) return false;
      int64_t below = a % b < 0;
      stack.push_back(step == Modulo ? a % b + below * b : a / b - below);
    } else {
      if (step == Add        ? __builtin_add_overflow(a, b, &a)
          : step == Subtract ? __builtin_sub_overflow(a, b, &a)
                             : __builtin_mul_overflow(a, b, &a))
        return false;
      stack.push_back(a);
    }
  }
  results.assign(stack.begin(), stack.end());
  return true;
}

// As `Template` in plan.py.
struct Template {
  Held object;
  Program program;
  // Whether `launches` and `calls` are all that it does. If not, Python runs it.
  bool direct, provisional;
  Driver driver;
  std::vector<std::pair<size_t, size_t>> allocations, moves;
  std::vector<Launch> launches;
  std::vector<Invocation> calls;
  int64_t kernels;
  // For each entry.
  std::vector<bool> carried, unused, called;
};

struct Plan {
  std::shared_ptr<Template> steps;
  Numbers numbers;
};

// As in memory.py.
inline void use_huge_pages(StorageImpl& storage, size_t nbytes) {
  auto start = reinterpret_cast<uintptr_t>(storage.data_ptr_.get()) & -uintptr_t(getpagesize());
  madvise(reinterpret_cast<void*>(start), nbytes, MADV_HUGEPAGE);
}

// Gives each buffer its memory, and a storage if it has none. False if memory ran out.
inline bool allocate(const Plan& plan, c10::Device device, c10::Allocator* allocator,
                     c10::SmallVectorImpl<Strong>& buffers) {
  c10::DeviceGuard on(device);
  try {
    for (auto [buffer, size] : plan.steps->allocations) {
      size_t nbytes = plan.numbers[size];
      if (buffer >= buffers.size()) buffers.resize(buffer + 1);
      if (buffers[buffer]) {
        buffers[buffer]->set_data_ptr_noswap(allocator->allocate(nbytes));
      } else {
        buffers[buffer] = c10::make_intrusive<StorageImpl>(
            StorageImpl::use_byte_size_t(), static_cast<int64_t>(nbytes), allocator, true);
      }
      if (device.is_cpu() && nbytes >= limits.huge_paged_bytes)
        use_huge_pages(*buffers[buffer], nbytes);
    }
  } catch (const c10::OutOfMemoryError&) {
    return false;
  } catch (const c10::Error&) {
    // The CPU's allocator has no error of its own.
    if (!device.is_cpu()) throw;
    return false;
  }
  return true;
}

// Results that were written over inputs take that memory with them.
inline void hand_over(const Plan& plan, c10::SmallVectorImpl<Strong>& buffers) {
  for (auto [from, to] : plan.steps->moves) {
    if (buffers[to])
      std::swap(buffers[to]->data_ptr_, buffers[from]->data_ptr_);
    else
      buffers[to] = buffers[from];
  }
}

template <typename T>
void put(char* place, T value) {
  std::memcpy(place, &value, sizeof value);
}

// As in cpu.py.
inline void launch_on_cpu(const Launch& step, int64_t useful, c10::ArrayRef<char> parameters) {
  using Function = void (*)(void*);
  RECORD_FUNCTION(step.name.c_str(), c10::ArrayRef<const c10::IValue>());
  int64_t team = at::get_num_threads(), threads = std::clamp<int64_t>(useful, 1, team);
  c10::SmallVector<int64_t, 32> record(parameters.size() / sizeof(int64_t));
  std::memcpy(record.data(), parameters.data(), parameters.size());
  record.append({0, threads});
  auto function = reinterpret_cast<Function>(step.function);
  auto parallel = reinterpret_cast<void (*)(Function, void*, unsigned, unsigned)>(step.context);
  threads == 1 ? function(record.data()) : parallel(function, record.data(), team, 0);
}

inline void launch(const Launch& step, const Plan& plan, c10::ArrayRef<Strong> buffers,
                   c10::ArrayRef<c10::Scalar> scalars, void* stream) {
  const Numbers& numbers = plan.numbers;
  const Driver& driver = plan.steps->driver;
  TORCH_CHECK(numbers[step.grid] <= INT32_MAX, "a fused kernel needs ", numbers[step.grid],
              " blocks, more than CUDA can launch");
  c10::SmallVector<char, 256> bytes(step.parameter_bytes, 0);
  for (size_t at = 0; at < step.buffers.size(); ++at)
    put(&bytes[at * sizeof(void*)], buffers[step.buffers[at]]->mutable_data());
  for (auto [offset, letter, position, inverted] : step.numbers) {
    if (letter == 'q') put(&bytes[offset], numbers[position]);
    if (letter == 'i') put(&bytes[offset], static_cast<int32_t>(numbers[position]));
  }
  for (auto [offset, letter, position, inverted] : step.scalars) {
    const c10::Scalar& number = scalars[position];
    double value = inverted ? 1 / number.toDouble() : number.toDouble();
    if (letter == 'q') put(&bytes[offset], number.toLong());
    if (letter == 'd') put(&bytes[offset], value);
    if (letter == 'f') put(&bytes[offset], static_cast<float>(value));
  }
  if (!step.threads) return launch_on_cpu(step, numbers[step.grid], bytes);
  size_t size = bytes.size();
  void* extra[] = {reinterpret_cast<void*>(1), bytes.data(), reinterpret_cast<void*>(2), &size,
                   nullptr};
  // Another device may be current, or on a new thread none.
  driver.push_context(step.context);
  int status = driver.launch(step.function, numbers[step.grid], 1, 1, step.threads, 1, 1,
                             step.shared_bytes, stream, nullptr, extra);
  driver.pop_context(nullptr);
  TORCH_CHECK(status == 0, "CUDA error ", status, " when launching a fused kernel");
}

// A step's position, why it failed, and whether for want of memory. Python goes on from there.
using Failed = std::tuple<size_t, std::string, bool>;

inline std::optional<Failed> run_steps(const Plan& plan, c10::SmallVectorImpl<Strong>& buffers,
                                       c10::ArrayRef<c10::Scalar> scalars, void* stream) {
  const auto& launches = plan.steps->launches;
  size_t launched = 0, called = 0;
  auto launch_up_to = [&](size_t end) {
    for (; launched < end; ++launched) launch(launches[launched], plan, buffers, scalars, stream);
  };
  try {
    for (const Invocation& call : plan.steps->calls) {
      launch_up_to(call.after);
      invoke(call, plan.numbers, buffers);
      ++called;
    }
    launch_up_to(launches.size());
  } catch (const c10::Error& error) {
    bool out_of_memory = dynamic_cast<const c10::OutOfMemoryError*>(&error);
    return Failed(launched + called, error.what_without_backtrace(), out_of_memory);
  }
  return std::nullopt;
}

}  // namespace ruda
