// The engine's share in random draws. The package `draws` explains them.
#pragma once

#include <ATen/Context.h>
#include <ATen/core/stack.h>
#include <ATen/ops/empty.h>

#include "ops.h"

namespace ruda {

// The kernel of `next_key`: the seed and the offset of a device's generator, which it advances.
inline void next_key(const c10::OperatorHandle&, Stack* stack) {
  c10::Device device = torch::jit::pop(*stack).toDevice();
  int64_t increment = torch::jit::pop(*stack).toSymInt().expect_int();
  at::Tensor key = at::empty({2}, at::kLong);
  auto* words = key.mutable_data_ptr<int64_t>();
  at::Generator generator = at::globalContext().defaultGenerator(device);
  {
    std::lock_guard guard(generator.mutex());
    words[0] = generator.current_seed();
    words[1] = generator.get_offset();
    generator.set_offset(uint64_t(words[1]) + increment);
  }
  // The driver takes so few bytes along at once, and waits for nothing.
  stack->emplace_back(key.to(key.options().device(device), /*non_blocking=*/true));
}

// Whether a draw has this many elements, and no operand in memory that starts between two vectors.
// Its first tensor or list of sizes has the shape.
inline bool is_worth_splitting(Arguments values, double min_elements) {
  for (const c10::IValue& value : values) {
    if (value.isTensor()) {
      auto address = reinterpret_cast<size_t>(memory_of(*storage_of(value.toTensor())).get());
      return value.toTensor().numel() >= min_elements && address % limits.kernel_alignment == 0;
    }
    if (!value.isIntList()) continue;
    double elements = 1;
    for (int64_t size : value.toIntVector()) elements *= size;
    return elements >= min_elements;
  }
  return false;
}

}  // namespace ruda
