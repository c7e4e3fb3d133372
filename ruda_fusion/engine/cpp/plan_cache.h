// From a trace to its plan: the oldest template whose guards pass, or else a new one from Python.
#pragma once

#include "callbacks.h"

namespace ruda {

class PlanCache {
 public:
  // The plan has no template if one must be compiled and Python may not be called.
  Plan find_or_compile(Flush& flush) {
    Key key = shape_free_key(flush);
    auto numbers = numbers_of(flush);
    Plan plan;
    if (auto known = templates_.find(key); known != templates_.end()) {
      for (const auto& candidate : known->second)
        if (evaluate(candidate->program, numbers, plan.numbers))
          return plan.source = candidate, plan;
    }
    if (!may_call_python) return plan;
    plan = fill_in(python::compile(flush), flush);
    if (templates_.size() >= limits.max_cached_answers) templates_.clear();
    auto& alike = templates_[key];
    if (alike.size() == limits.max_templates) alike.erase(alike.begin());
    alike.push_back(plan.source);
    return plan;
  }

  // A plan that runs the trace's own ops in PyTorch. It is for this once, and is not kept.
  static Plan eager_plan(Flush& flush, Text reason) {
    return fill_in(python::eager_template(flush, reason), flush);
  }

  void replace(const Flush& flush, const std::shared_ptr<const Template>& old,
               const std::shared_ptr<const Template>& replacement) {
    std::ranges::replace(templates_[shape_free_key(flush)], old, replacement);
  }

  void clear() { templates_.clear(); }

 private:
  // Equal for traces that differ only in their numbers.
  static Key shape_free_key(const Flush& flush) {
    Key key{static_cast<int64_t>(flush.ops.size())};
    for (const auto& op : flush.ops) key.push_back(op->shape_free_id);
    key.append(flush.slots);
    key.append(flush.states);
    return key;
  }

  // The sizes, strides and offsets, in the order of `Trace.numbers`.
  static c10::SmallVector<int64_t, 512> numbers_of(const Flush& flush) {
    c10::SmallVector<int64_t, 512> numbers;
    const int64_t* offsets = flush.offsets.begin();
    for (const auto& op : flush.ops) {
      numbers.append(op->numbers.begin(), op->numbers.end());
      numbers.append(offsets, offsets + op->operand_count);
      offsets += op->operand_count;
    }
    return numbers;
  }

  RARELY static Plan fill_in(std::shared_ptr<const Template> source, const Flush& flush) {
    Plan plan{std::move(source)};
    TORCH_CHECK(evaluate(plan.source->program, numbers_of(flush), plan.numbers),
                "the sizes of a fused plan do not fit in 64 bits");
    return plan;
  }

  std::unordered_map<Key, std::vector<std::shared_ptr<const Template>>, KeyHash> templates_;
};

}  // namespace ruda
