// A plan as flat data, and running one on a CUDA device.
#pragma once

#include <c10/core/DeviceGuard.h>
#include <c10/core/Scalar.h>

#include <cstring>

#include "support.h"

namespace ruda {

// The driver's entry points. Python finds them, so that no CUDA header is needed.
struct Driver {
  int (*launch)(uintptr_t, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                void*, void**, void**);
  int (*push_context)(uintptr_t);
  int (*pop_context)(void**);
  int (*is_capturing)(void*, int*);
};
inline Driver driver;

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
};

// As `Evaluator.postfix` in evaluator.py. False if a guard fails.
using Program = std::vector<std::pair<int, int64_t>>;
inline bool evaluate(const Program& program, const std::vector<int64_t>& inputs,
                     std::vector<int64_t>& results) {
  enum Step { Constant, Input, Add, Subtract, Multiply, Divide, Modulo, Equal, Unequal, AtLeast };
  c10::SmallVector<__int128, 64> stack;
  for (auto [step, operand] : program) {
    if (step == Constant || step == Input) {
      stack.push_back(step == Input ? inputs[operand] : operand);
      continue;
    }
    __int128 b = stack.pop_back_val(), a = stack.pop_back_val();
    if (step >= Equal) {
      if (!(step == Equal ? a == b : step == Unequal ? a != b : a >= b)) return false;
    } else if (step >= Divide) {
      if (b <= 0) return false;
      __int128 rest = (a % b + b) % b;
      stack.push_back(step == Modulo ? rest : (a - rest) / b);
    } else {
      stack.push_back(step == Add ? a + b : step == Subtract ? a - b : a * b);
    }
  }
  results.assign(stack.begin(), stack.end());
  return true;
}

struct Plan {
  // The `Trace` that it was made for, and its `Plan`.
  Held trace, object;
  // Whether `launches` is all that it does. If not, Python runs it.
  bool direct, provisional;
  std::vector<std::pair<size_t, size_t>> allocations, moves;
  std::vector<Launch> launches;
  int64_t kernels;
  std::vector<bool> carried, unused;
  // Its numbers, the offsets that they are for, and how to get them for other offsets.
  std::vector<int64_t> numbers, offsets, inputs;
  std::vector<size_t> places;
  Program program;

  bool fill_in(c10::ArrayRef<int64_t> wanted) {
    if (wanted.equals(offsets)) return true;
    if (program.empty()) return false;
    for (size_t at = 0; at < places.size(); ++at) inputs[places[at]] = wanted[at];
    if (!evaluate(program, inputs, numbers)) return false;
    offsets.assign(wanted.begin(), wanted.end());
    return true;
  }
};

// Gives each buffer its memory, and a storage if it has none. False if memory ran out.
inline bool allocate(const Plan& plan, c10::Device device, c10::Allocator* allocator,
                     c10::SmallVectorImpl<Strong>& buffers) {
  c10::DeviceGuard on(device);
  try {
    for (auto [buffer, size] : plan.allocations) {
      size_t nbytes = plan.numbers[size];
      if (buffer >= buffers.size()) buffers.resize(buffer + 1);
      if (buffers[buffer]) {
        buffers[buffer]->set_data_ptr_noswap(allocator->allocate(nbytes));
      } else {
        buffers[buffer] = c10::make_intrusive<StorageImpl>(
            StorageImpl::use_byte_size_t(), static_cast<int64_t>(nbytes), allocator, true);
      }
    }
  } catch (const c10::OutOfMemoryError&) {
    return false;
  }
  return true;
}

// Results that were written over inputs take that memory with them.
inline void hand_over(const Plan& plan, c10::SmallVectorImpl<Strong>& buffers) {
  for (auto [from, to] : plan.moves) {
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

inline void launch(const Launch& step, const std::vector<int64_t>& numbers,
                   c10::ArrayRef<Strong> buffers, c10::ArrayRef<c10::Scalar> scalars,
                   void* stream) {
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

}  // namespace ruda
