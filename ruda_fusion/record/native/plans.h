// A plan as flat data, and running one on a CUDA device.
#pragma once

#include <c10/core/DeviceGuard.h>
#include <c10/core/Scalar.h>

#include <cstring>
#include <limits>

#include "support.h"

namespace ruda {

// The driver's entry points. Python finds them, so that no CUDA header is needed.
struct Driver {
  int (*launch)(void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void*,
                void**, void**);
  int (*push_context)(void*);
  int (*pop_context)(void**);
  int (*is_capturing)(void*, int*);
};
inline Driver driver;

// As `Bound` in cuda.py: a launch whose parameters lack only the buffers and the scalars.
struct Launch {
  struct Scalar {
    size_t offset, position;
    char letter;
    bool inverted;
  };
  void *function, *context;
  unsigned grid, threads, shared_bytes;
  std::string parameters;
  std::vector<size_t> buffers;
  std::vector<Scalar> scalars;
};

struct Plan {
  // The `Trace` that it was made for, and its `Plan`.
  Held trace, object;
  // Whether `launches` is all that it does. If not, Python runs it.
  bool direct;
  std::vector<std::pair<size_t, size_t>> allocations;
  std::vector<Launch> launches;
  int64_t kernels;
  std::vector<bool> carried, unused;
};

// Gives each buffer its memory, and a storage if it has none. False if memory ran out.
inline bool allocate(const Plan& plan, c10::Device device, c10::Allocator* allocator,
                     c10::SmallVectorImpl<Strong>& buffers) {
  c10::DeviceGuard on(device);
  try {
    for (auto [buffer, nbytes] : plan.allocations) {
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

template <typename T>
void put(char* place, T value) {
  std::memcpy(place, &value, sizeof value);
}

inline void launch(const Launch& step, c10::ArrayRef<Strong> buffers,
                   c10::ArrayRef<c10::Scalar> scalars, void* stream) {
  c10::SmallVector<char, 256> bytes(step.parameters.begin(), step.parameters.end());
  for (size_t at = 0; at < step.buffers.size(); ++at)
    put(&bytes[at * sizeof(void*)], buffers[step.buffers[at]]->mutable_data());
  for (const Launch::Scalar& scalar : step.scalars) {
    const c10::Scalar& number = scalars[scalar.position];
    char* place = &bytes[scalar.offset];
    double value = scalar.inverted ? 1 / number.toDouble() : number.toDouble();
    if (scalar.letter == 'q') put(place, number.toLong());
    if (scalar.letter == 'd') put(place, value);
    if (scalar.letter == 'f') put(place, static_cast<float>(value));
  }
  size_t size = bytes.size();
  void* extra[] = {reinterpret_cast<void*>(1), bytes.data(), reinterpret_cast<void*>(2), &size,
                   nullptr};
  // Another device may be current, or on a new thread none.
  driver.push_context(step.context);
  int status = driver.launch(step.function, step.grid, 1, 1, step.threads, 1, 1, step.shared_bytes,
                             stream, nullptr, extra);
  driver.pop_context(nullptr);
  TORCH_CHECK(status == 0, "CUDA error ", status, " when launching a fused kernel");
}

}  // namespace ruda
