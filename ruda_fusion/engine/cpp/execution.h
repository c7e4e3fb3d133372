// The executor: the one loop that runs a plan, for flushes, replays, tuning and CUDA graphs.
#pragma once

#include "plan.h"

namespace ruda {

// Why a result was never computed.
struct Failure {
  std::exception_ptr cause;
  // The op that failed and the line that it was recorded on, where these are known.
  Text op_name = nullptr;
  PyRef line;
};
using FailureRef = std::shared_ptr<Failure>;

// What a step reads from the run that it is a part of.
struct PlanInputs {
  c10::ArrayRef<int64_t> numbers;
  c10::ArrayRef<c10::Scalar> scalars;
  c10::ArrayRef<StrongStorage> buffers;
  void* stream;
  const Executable& executable;
};

// One run of a plan. It makes no decision: it allocates, and then runs each step in turn.
class Execution {
 public:
  // A storage for each of the trace's slots, then for the plan's scratch memory. A result that the
  // program holds has a storage without memory, and any other has none until it is made.
  c10::SmallVector<StrongStorage, 32> buffers;

  Execution(const Executable& executable, c10::ArrayRef<int64_t> numbers,
            c10::ArrayRef<c10::Scalar> scalars)
      : buffers(executable.buffer_count),
        executable_(executable),
        numbers_(numbers),
        scalars_(scalars) {}

  // Makes the allocations that come before the first step. Returns false if there is too little
  // memory, and then nothing has changed.
  bool allocate();

  // Runs one step on the current stream, and frees nothing. It throws if the step fails.
  void run_step(size_t position);

  // Told of a step that has thrown. It may throw again, or else returns what to blame.
  using OnFailure = c10::function_ref<FailureRef(const Step&, std::exception_ptr)>;

  // Runs all the steps. One that fails spoils the buffers that it writes, and so does one that
  // touches a spoiled buffer; the others go on. Returns false if a step ran out of memory while
  // the inputs were still intact, and then the results have no memory again.
  bool run(OnFailure on_failure);

  void spoil(size_t buffer, FailureRef failure) {
    spoiled_.resize(buffers.size());
    if (!spoiled_[buffer]) spoiled_[buffer] = std::move(failure);
  }
  FailureRef failure_of(size_t buffer) const {
    return spoiled_.empty() ? nullptr : spoiled_[buffer];
  }

 private:
  void* stream() const;
  void allocate(const std::vector<Allocation>& allocations);
  void run_step(const Step& step, void* stream);
  FailureRef inherited_failure(const Step& step);
  void release_results();

  const Executable& executable_;
  c10::ArrayRef<int64_t> numbers_;
  c10::ArrayRef<c10::Scalar> scalars_;
  // For each buffer, or empty while nothing has failed.
  std::vector<FailureRef> spoiled_;
};

}  // namespace ruda
