// Computes each gradient that passes from one stream to another in a backward pass.
//
// Autograd asks for such a gradient's address before it records any event, so no hook sees that
// coming. The graph tells where it will happen, and those nodes get a hook that flushes.
#pragma once

#include <torch/csrc/autograd/function.h>

#include <unordered_set>

#include "engine.h"

namespace ruda {

struct FlushGradients final : torch::autograd::FunctionPostHook {
  using Gradients = torch::autograd::variable_list;
  static constexpr Text kCause = "a gradient changes stream";

  Gradients operator()(const Gradients& made, const Gradients&) override {
    if (engine::is_active) engine::flush_all(kCause);
    return made;
  }
};

inline void flush_where_gradients_change_stream(c10::ArrayRef<at::Tensor> roots) {
  using torch::autograd::Node;
  std::vector<Node*> waiting;
  std::unordered_set<Node*> seen;
  for (const at::Tensor& root : roots) {
    // The first gradients come from the caller's stream.
    Node* node = root.grad_fn().get();
    std::optional<c10::Stream> stream = node ? node->stream() : std::nullopt;
    if (!node || (stream && *stream != current_stream(stream->device())))
      engine::flush_all(FlushGradients::kCause);
    if (node && seen.insert(node).second) waiting.push_back(node);
  }
  while (!waiting.empty()) {
    Node* node = waiting.back();
    waiting.pop_back();
    bool crosses = false;
    for (const torch::autograd::Edge& edge : node->next_edges()) {
      Node* next = edge.function.get();
      if (!next) continue;
      crosses |= next->stream() && next->stream() != node->stream();
      if (seen.insert(next).second) waiting.push_back(next);
    }
    // It must be the last hook, since those before it may return new gradients.
    const auto& hooks = node->post_hooks();
    if (crosses && (hooks.empty() || !dynamic_cast<FlushGradients*>(hooks.back().get())))
      node->add_post_hook(std::make_unique<FlushGradients>());
  }
}

}  // namespace ruda
