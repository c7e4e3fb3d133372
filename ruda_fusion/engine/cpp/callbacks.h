// The questions that the engine asks of Python. It makes no decision itself, and only remembers
// the answers. callbacks.py has the other side, and to_python.h the conversions between the two.
#pragma once

#include "execution.h"
#include "parsed_call.h"
#include "scope.h"

namespace ruda {

// While this is set the thread holds the GIL, and no signal handler or finalizer will run on it.
inline thread_local bool may_call_python = false;

// Runs `work`, which may ask the questions below. Just before and after it, any Python code may
// run and issue ops. So the caller's state must be consistent, and must be looked at again.
void call_python(c10::function_ref<void()> work);

namespace python {

// ---- About operators and calls

OpTraits traits_of(const c10::OperatorName& name);
void hook_new_ops();
// On the CPU, a smaller op runs at once, unless it continues pending work.
int64_t min_op_bytes(int64_t options);
// If `shape_program` is given, it may get a program that infers the op at other sizes.
OpInference infer_op(const OpTraits& traits, const c10::FunctionSchema& schema,
                     const ParsedCall& call, Arguments values, int64_t options,
                     SizeProgram* shape_program);
// Whether an operand passes the op's check of this number, such as that its indices are in range.
bool passes_check(const Op& op, size_t check, const at::Tensor& operand);
// Whether the op may write an element that another of its operands has.
bool may_overlap(Op& op, const Storages& storages, c10::ArrayRef<int64_t> offsets);
PyRef current_line();
// Whether this thread is still inside a call that it had begun when `enable()` came.
bool is_in_older_call();

// ---- About plans

std::shared_ptr<const Template> compile(Flush& flush);
std::shared_ptr<const Template> eager_template(Flush& flush, Text reason);
// Calls the template's `before_run`. Returns the template that replaces it from now on, or null.
std::shared_ptr<const Template> before_run(const Plan& plan, Flush& flush,
                                           c10::ArrayRef<StrongStorage> slots,
                                           const PyRef& dry_run);

// The driver's function that tells whether a stream is being captured into a graph, or null.
using CaptureQuery = int (*)(void* stream, int* status);
CaptureQuery capture_query(c10::Device device);

// ---- For a dry run, in place of running anything

// It fills in the slots that the trace makes and that have no storage.
void skip_trace(const PyRef& dry_run, Flush& flush, c10::SmallVectorImpl<StrongStorage>& slots);
// Returns what the op would have returned.
Stack skip_op(const Scope& scope, const OpTraits& traits, const c10::FunctionSchema& schema,
              Arguments values);
// A tensor that holds in memory what this one would hold in a real run.
at::Tensor value_of(const PyRef& dry_run, const at::Tensor& tensor);
void note_allocation(const PyRef& dry_run, const at::Tensor& tensor);

// ---- These take the GIL themselves, and need no `call_python`.

// Calls the ops that a random draw splits into, and returns its results. Nothing means no split.
Stack split_draw(const OpTraits& traits, const c10::FunctionSchema& schema, Arguments values,
                 int64_t options);
void run_kernel(const PythonLauncher& kernel, const KernelStep& step, const PlanInputs& inputs);
[[noreturn]] void raise(const Failure& failure);

}  // namespace python
}  // namespace ruda
