// A context's counts and latest events. They stay in C++ until Python asks for them.
#pragma once

#include <deque>
#include <map>

#include "ops.h"
#include "plan.h"
#include "profile.h"

namespace ruda {

// What a flush knows of a slot, as bits. The engine checks these against Python's `SlotState`.
enum SlotState : int64_t { kReal = 1, kAlive = 2, kDemanded = 4 };

// One flush: its trace, with the parts of the entries end to end, and what became of it.
struct Flush {
  c10::SmallVector<std::shared_ptr<Op>, 8> ops;
  Numbers slots, offsets, states;
  c10::SmallVector<c10::Scalar, 4> scalars;
  c10::SmallVector<PyRef, 0> lines;
  std::shared_ptr<const Template> source;
  int64_t new_kernels = 0, fused_ops = 0, discarded_ops = 0;
};

// The tensors of an op that ran in PyTorch, without their memory.
struct OpTensors {
  struct Tensor {
    std::vector<int64_t> shape, strides;
    c10::ScalarType dtype;
  };
  // Any other device than the CPU, if one of them lies there.
  c10::Device device = c10::kCPU;
  std::vector<Tensor> operands, results;

  RARELY void add(std::vector<Tensor>& list, const at::Tensor& tensor) {
    list.push_back({tensor.sizes().vec(), tensor.strides().vec(), tensor.scalar_type()});
    if (!tensor.is_cpu()) device = tensor.device();
  }
};

// One of the events of trace/events.py.
struct Event {
  enum Type { Flushed, RanInPyTorch, Discarded, FromPython } type;
  // False for a scalar read or a random draw.
  bool is_counted = true;
  // A flush's cause, or else an op's name.
  Text name;
  // Why the op ran in PyTorch. It is null for a library call, which is not expected to fuse.
  Text reason = nullptr;
  // A flush's slots, or else what the op read and then what it wrote.
  Storages storages;
  size_t read_count = 0;
  std::shared_ptr<Flush> flush;
  // For a replay or a recording, it is Python's whole event.
  PyRef line;
  // The number of its `ProfileRange`, or 0.
  int64_t range = 0;
  // Set only with lines or a profiler.
  std::shared_ptr<OpTensors> tensors;
};

using Events = std::deque<Event, Pooled<Event>>;

struct Counts {
  int64_t kernels = 0, compiled = 0, fused_ops = 0, discarded_ops = 0, library_ops = 0;
  // By the op's name and the reason.
  std::map<std::pair<Text, Text>, int64_t> eager_reasons;
  // The calls that were not replayed, by their `Miss`. Those are kept for good, as texts are.
  std::map<PyObject*, int64_t> misses;
};

class Log {
 public:
  void add(const Event& event) {
    if (uncounted_ == limits.max_events) count();
    if (events_.size() == limits.max_events) events_.pop_front(), ++forgotten_;
    events_.push_back(event);
    ++uncounted_;
  }

  void count_miss(PyObject* miss) { ++counts_.misses[miss]; }

  // Each of these returns what has come since it was last called.
  Counts take_counts() { return count(), std::exchange(counts_, {}); }
  Events take_events() { return count(), std::exchange(events_, {}); }
  size_t take_forgotten() { return std::exchange(forgotten_, 0); }

 private:
  // Events are counted only when they are asked for or forgotten, which most never are.
  [[gnu::noinline]] void count() {
    for (auto at = events_.end() - std::exchange(uncounted_, 0); at != events_.end(); ++at) {
      if (const Flush* flush = at->flush.get()) {
        counts_.kernels += flush->source->kernel_count;
        counts_.library_ops += flush->source->library_count;
        counts_.compiled += flush->new_kernels;
        counts_.fused_ops += flush->fused_ops;
        counts_.discarded_ops += flush->discarded_ops;
      } else if (at->type == Event::Discarded) {
        ++counts_.discarded_ops;
      } else if (at->type == Event::RanInPyTorch && at->is_counted) {
        ++(at->reason ? counts_.eager_reasons[{at->name, at->reason}] : counts_.library_ops);
      }
    }
  }

  Events events_;
  size_t uncounted_ = 0, forgotten_ = 0;
  Counts counts_;
};

}  // namespace ruda
