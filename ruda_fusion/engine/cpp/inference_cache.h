// Remembers what Python has inferred about calls, and carries it over to other sizes.
#pragma once

#include "callbacks.h"

namespace ruda {

class InferenceCache {
 public:
  OpInference find_or_infer(const OpTraits& traits, const c10::FunctionSchema& schema,
                            const ParsedCall& call, Arguments values, int64_t options) {
    auto known = answers_.find(call.key);
    return known != answers_.end() ? known->second : infer(traits, schema, call, values, options);
  }

  void clear() {
    answers_.clear();
    shape_caches_.clear();
  }

 private:
  // A program from a call's sizes to the shape data of an op like `model`.
  struct ShapeProgram {
    SizeProgram program;
    std::shared_ptr<Op> model;
  };

  // What is known of the calls that differ only in their sizes. The newest program is first.
  struct ShapeCache {
    size_t inferences = 0;
    std::vector<ShapeProgram> programs;
  };
  static constexpr size_t kMaxShapePrograms = 32;

  [[gnu::noinline]] OpInference infer(const OpTraits& traits, const c10::FunctionSchema& schema,
                                      const ParsedCall& call, Arguments values, int64_t options) {
    if (answers_.size() >= limits.max_cached_answers) answers_.clear();
    if (shape_caches_.size() >= limits.max_cached_answers) shape_caches_.clear();
    Key shape_free(call.key.begin(), call.key.end() - call.sizes.size());
    ShapeCache& cache = shape_caches_[shape_free];
    for (const auto& [program, model] : cache.programs) {
      Numbers shape_data;
      if (!evaluate(program, call.sizes, shape_data)) continue;
      auto op = make_pooled<Op>(*model);
      op->resize(shape_data);
      op->object_is_outdated = true;
      return answers_[call.key] = {op, nullptr};
    }
    bool wants_program = ++cache.inferences % limits.inferences_per_tape == 0;
    OpInference answer;
    SizeProgram program;
    call_python([&] {
      answer = python::infer_op(traits, schema, call, values, options,
                                wants_program ? &program : nullptr);
    });
    if (!program.empty()) {
      auto& programs = shape_caches_[shape_free].programs;  // `cache` may be gone by now
      if (programs.size() == kMaxShapePrograms) programs.pop_back();
      programs.insert(programs.begin(), {std::move(program), answer.op});
    }
    return answers_[call.key] = answer;
  }

  std::unordered_map<Key, OpInference, KeyHash, std::equal_to<Key>,
                     Pooled<std::pair<const Key, OpInference>>>
      answers_;
  std::unordered_map<Key, ShapeCache, KeyHash> shape_caches_;
};

}  // namespace ruda
