// A context's counts and latest events, kept here until Python asks for them.
#pragma once

#include <deque>
#include <map>

#include "plans.h"

namespace ruda {

// As the events of events.py. A flush has a plan; otherwise `name` is an op's.
struct Event {
  enum Type { Flushed, RanInPyTorch, Discarded } type;
  Text name, reason = nullptr;
  // A flush's slots, or what an op read and then what it wrote.
  c10::SmallVector<int64_t, 6> storages;
  size_t read = 0;
  std::shared_ptr<Plan> plan;
  c10::SmallVector<c10::Scalar, 0> scalars;
  int64_t compiled = 0, fused_ops = 0, discarded_ops = 0;
};

struct Log {
  size_t capacity;
  std::deque<Event> events;
  int64_t forgotten = 0;
  int64_t kernels = 0, compiled = 0, fused_ops = 0, discarded_ops = 0, library_ops = 0;
  std::map<std::pair<Text, Text>, int64_t> eager_reasons;

  void add(Event event) {
    compiled += event.compiled;
    fused_ops += event.fused_ops;
    discarded_ops += event.discarded_ops;
    if (event.type == Event::Flushed) kernels += event.plan->kernels;
    if (event.type == Event::RanInPyTorch)
      ++(event.reason ? eager_reasons[{event.name, event.reason}] : library_ops);
    if (events.size() == capacity) {
      events.pop_front();
      ++forgotten;
    }
    events.push_back(std::move(event));
  }
};

// What a thread's contexts ask for.
struct Scope {
  // Which `Options`, by Python's numbering. Negative where recording is turned off.
  int64_t options;
  std::vector<std::shared_ptr<Log>> logs;

  void tell(Event event) const {
    for (size_t at = 0; at + 1 < logs.size(); ++at) logs[at]->add(event);
    if (!logs.empty()) logs.back()->add(std::move(event));
  }
};

}  // namespace ruda
