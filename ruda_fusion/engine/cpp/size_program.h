// The stack machine that evaluates guards and sizes. symbolic/postfix.py defines it.
#pragma once

#include "support.h"

namespace ruda {

// The engine checks these against Python's `Opcode`, by name, when it starts.
enum class Opcode {
  Match,
  Constant,
  Input,
  Add,
  Subtract,
  Multiply,
  Divide,
  Modulo,
  Equal,
  Unequal,
  AtLeast
};

struct Instruction {
  Opcode opcode;
  int64_t operand;
};

using SizeProgram = std::vector<Instruction>;

// Runs a program on the inputs. Returns false if a guard fails, or a number does not fit 64 bits.
inline bool evaluate(const SizeProgram& program, c10::ArrayRef<int64_t> inputs, Numbers& results) {
  using enum Opcode;
  c10::SmallVector<int64_t, 64> stack;
  for (auto [opcode, operand] : program) {
    if (opcode == Match) {
      if (stack.back() != inputs[operand]) return false;
      continue;
    }
    if (opcode == Constant || opcode == Input) {
      stack.push_back(opcode == Input ? inputs[operand] : operand);
      continue;
    }
    int64_t b = stack.pop_back_val(), a = stack.pop_back_val();
    if (opcode >= Equal) {
      if (!(opcode == Equal ? a == b : opcode == Unequal ? a != b : a >= b)) return false;
    } else if (opcode >= Divide) {
      if (b <= 0) return false;
      int64_t rounds_up = a % b < 0;  // C++ rounds toward zero, and Python down
      stack.push_back(opcode == Modulo ? a % b + rounds_up * b : a / b - rounds_up);
    } else {
      bool overflows = opcode == Add        ? __builtin_add_overflow(a, b, &a)
                       : opcode == Subtract ? __builtin_sub_overflow(a, b, &a)
                                            : __builtin_mul_overflow(a, b, &a);
      if (overflows) return false;
      stack.push_back(a);
    }
  }
  results.assign(stack.begin(), stack.end());
  return true;
}

}  // namespace ruda
