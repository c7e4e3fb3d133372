// A context's counts and latest events, kept here until Python asks for them.
#pragma once

#include <deque>
#include <map>

#include "ops.h"
#include "plans.h"

namespace ruda {

// A trace, with the parts of its entries end to end, and what became of it.
struct Flush {
  c10::SmallVector<std::shared_ptr<Op>, 8> ops;
  Numbers slots, offsets, states;
  c10::SmallVector<c10::Scalar, 4> scalars;
  c10::SmallVector<Held, 0> lines;
  std::shared_ptr<Template> steps;
  int64_t compiled = 0, fused_ops = 0, discarded_ops = 0;
};

// As the events of events.py. `name` is a flush's cause, or else an op's name.
struct Event {
  enum Type { Flushed, RanInPyTorch, Discarded } type;
  unsigned read = 0;
  Text name, reason = nullptr;
  // A flush's slots, or what an op read and then what it wrote.
  Storages storages;
  std::shared_ptr<Flush> flush;
  Held line;
};

// Events are counted only when they are asked for or forgotten, which most never are.
struct Log {
  size_t uncounted = 0, forgotten = 0;
  std::deque<Event> events;
  // As `Counts`: kernels, compiled, fused and discarded. Then other ops, by name and reason.
  std::array<int64_t, 4> totals{};
  std::map<std::pair<Text, Text>, int64_t> ran;

  void add(const Event& event) {
    if (uncounted == limits.most_events) count();
    if (events.size() == limits.most_events) events.pop_front(), ++forgotten;
    events.push_back(event);
    ++uncounted;
  }

  [[gnu::noinline]] void count() {
    for (auto at = events.end() - std::exchange(uncounted, 0); at != events.end(); ++at) {
      if (at->type == Event::RanInPyTorch) ++ran[{at->name, at->reason}];
      totals[3] += at->flush ? at->flush->discarded_ops : at->type == Event::Discarded;
      if (!at->flush) continue;
      totals[0] += at->flush->steps->kernels;
      ran[{"", nullptr}] += std::ranges::count(at->flush->steps->called, true);
      totals[1] += at->flush->compiled;
      totals[2] += at->flush->fused_ops;
    }
  }
};

// What a thread's contexts ask for.
struct Scope {
  // Which `Options`, by Python's numbering. Negative where recording is turned off.
  int64_t options;
  // Whether each op and event notes the line of the program.
  bool lines = false;
  c10::SmallVector<std::shared_ptr<Log>, 2> logs;

  void tell(const Event& event) const {
    for (const auto& log : logs) log->add(event);
  }
};

}  // namespace ruda
