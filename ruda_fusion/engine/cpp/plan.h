// A compiled template as flat data. trace/plan.py explains the fields that both have.
#pragma once

#include <variant>

#include "size_program.h"

namespace ruda {

// ---- The ways in which a loaded kernel is launched. devices/launchers.py explains them.

struct DriverLauncher {
  uintptr_t function, context;
  unsigned threads, shared_bytes;
  int (*launch)(uintptr_t function, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                unsigned shared_bytes, void* stream, void** parameters, void** extra);
  int (*push_context)(uintptr_t);
  int (*pop_context)(void**);
  size_t scratch_bytes, scratch_offset;
};

struct GraphLauncher {
  uintptr_t graph, context;
  int (*launch)(uintptr_t graph, void* stream);
  int (*push_context)(uintptr_t);
  int (*pop_context)(void**);
};

struct HipLauncher {
  uintptr_t function;
  int device;
  unsigned threads, shared_bytes;
  decltype(DriverLauncher::launch) launch;
  int (*get_device)(int*);
  int (*set_device)(int);
};

struct ThreadLauncher {
  using Function = void (*)(void* record);
  Function function;
  void (*parallel)(Function, void* record, unsigned threads, unsigned flags);
};

struct PythonLauncher {
  PyRef function;
};

// `ScalarForm` in ir/node.py explains each.
enum class ScalarForm { Value, Reciprocal, ImaginaryPart };

// A number or a scalar that a kernel takes.
struct KernelParameter {
  // Its position among the plan's numbers or the trace's scalars.
  size_t source;
  ScalarForm form;
  // Its type, as a letter of Python's `struct`, and its place in the record of parameters.
  char type;
  size_t offset;

  // What the kernel takes of a scalar.
  c10::Scalar of(const c10::Scalar& scalar) const {
    if (form == ScalarForm::Reciprocal) return 1 / scalar.toDouble();
    if (form == ScalarForm::ImaginaryPart) return scalar.toComplexDouble().imag();
    return scalar.isComplex() ? scalar.toComplexDouble().real() : scalar;
  }
};

struct KernelStep {
  std::string name;
  std::variant<DriverLauncher, GraphLauncher, HipLauncher, ThreadLauncher, PythonLauncher> launcher;
  // The record of parameters starts with the addresses of these buffers.
  Positions buffers;
  std::vector<KernelParameter> numbers, scalars;
  size_t record_bytes, grid;
  // It keeps the kernel's code in memory.
  PyRef code;
};

// A tensor in a buffer. Its shape, strides and offset are positions among the plan's numbers.
struct BufferView {
  size_t buffer;
  c10::ScalarType dtype;
  Positions shape, strides;
  size_t offset;
};

// How to make one argument of a library step.
struct ArgumentRecipe {
  enum Kind {
    Constant,
    Operand,
    Size,
    Scalar,
    // A scalar where the schema takes a tensor. PyTorch then promotes it as a Python number.
    WrappedScalar,
    // A scalar that was a 0-dim CPU tensor of type `dtype`.
    HostScalar,
    List
  } kind = Constant;
  c10::IValue constant;
  // Among the step's operands, the plan's numbers or the trace's scalars.
  size_t position = 0;
  c10::ScalarType dtype = c10::ScalarType::Undefined;
  c10::TypePtr item_type;
  std::vector<ArgumentRecipe> items;
};

struct LibraryStep {
  c10::OperatorHandle op;
  std::vector<ArgumentRecipe> arguments;
  std::vector<BufferView> operands, results;
  c10::ScalarType default_dtype;
  Positions copied_results;
  bool overwrites;
};

struct Allocation {
  size_t buffer, size;
};

struct Step {
  std::variant<KernelStep, LibraryStep> action;
  // These are released before it runs, and then the allocations are made.
  Positions frees;
  std::vector<Allocation> allocations;
  bool restartable;
  Positions read, written;
  // The entry of the trace that is blamed if the step fails.
  size_t blamed_entry;
};

struct Donation {
  size_t donor, receiver;
};

// All that the executor needs of a template: its steps, with their kernels loaded on one device.
struct Executable {
  c10::Device device = c10::kCPU;
  c10::Allocator* allocator;
  bool has_streams;
  // Buffers of this size or more ask for huge pages.
  std::optional<size_t> huge_page_bytes;
  size_t buffer_count;
  // Those that come before the first step.
  std::vector<Allocation> allocations;
  std::vector<Step> steps;
  std::vector<Donation> donations;
  bool calls_python;
};

// A template as a flush sees it.
struct Template {
  PyRef object;
  // From a trace's numbers to the plan's.
  SizeProgram program;
  std::shared_ptr<const Executable> executable;
  // Set if its steps are the trace's own ops, run in PyTorch.
  Text eager_reason;
  // Whether Python wants a call before each run, and may then replace the template.
  bool has_before_run;
  int64_t kernel_count, library_count;
  // For each entry of the trace.
  std::vector<bool> is_rematerialized, is_unused, is_library_step;
};

struct Plan {
  std::shared_ptr<const Template> source;
  Numbers numbers;
};

}  // namespace ruda
