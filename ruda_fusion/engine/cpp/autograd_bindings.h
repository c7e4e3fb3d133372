// What the nodes of a replayed call ask of autograd. Most of it is asked of each weight at each
// step, so it takes lists.
#pragma once

#include "backward_streams.h"
#include "guards.h"

namespace ruda {

// Whether anything but Python's own hooks waits for a leaf's gradient, as DDP's reducer does.
inline bool has_node_hooks(const at::Tensor& leaf) {
  auto node = torch::autograd::impl::try_get_grad_accumulator(leaf);
  return node && !(node->pre_hooks().empty() && node->post_hooks().empty());
}

// Whether one of those is a Python function. PyTorch does not export the classes of such hooks.
inline bool has_python_node_hooks(const at::Tensor& leaf) {
  auto node = torch::autograd::impl::try_get_grad_accumulator(leaf);
  auto is_python = [](const auto& pointer) {
    const auto& hook = *pointer;
    return std::string_view(typeid(hook).name()).find("PyFunction") != std::string_view::npos;
  };
  return node && (std::ranges::any_of(node->pre_hooks(), is_python) ||
                  std::ranges::any_of(node->post_hooks(), is_python));
}

// For each input of the autograd node that is running: whether this pass needs its gradient.
inline py::list needed_gradients() {
  py::list needs;
  auto node = torch::autograd::get_current_node();
  TORCH_CHECK(node, "the node of a replayed call runs only in a backward pass");
  for (size_t at = 0; at < node->num_outputs(); ++at)
    needs.append(node->task_should_compute_output(at));
  return needs;
}

// Whether the running pass computes all gradients, and no hook waits at the nodes behind the links,
// or at the leaves.
inline bool passes_unobserved(py::list links, py::list leaves) {
  const auto* selected = torch::autograd::get_current_graph_task_exec_info();
  if (selected && !selected->empty()) return false;
  for (py::handle link : links) {
    auto& node = *torch_private::tensor_in(link.ptr()).grad_fn();
    if (!node.tensor_pre_hooks().empty() || !node.retains_grad_hooks().empty() ||
        !node.pre_hooks().empty() || !node.post_hooks().empty())
      return false;
  }
  for (py::handle own : leaves) {
    const at::Tensor& leaf = torch_private::tensor_in(own.ptr());
    if (!torch::autograd::impl::hooks(leaf).empty() ||
        torch::autograd::impl::post_acc_grad_hooks(leaf) || has_node_hooks(leaf))
      return false;
  }
  return true;
}

// The positions of the leaves at which Python may run, when a gradient arrives or has been
// accumulated. A leaf whose own hooks have all been removed is among them.
inline py::list maybe_hooked_leaves(py::list tensors) {
  py::list positions;
  for (size_t at = 0, count = tensors.size(); at < count; ++at) {
    const at::Tensor& own = torch_private::tensor_in(PyList_GET_ITEM(tensors.ptr(), at));
    if (!own.is_leaf() || !torch::autograd::impl::get_autograd_meta(own)) continue;
    if (!torch::autograd::impl::hooks(own).empty() ||
        torch::autograd::impl::post_acc_grad_hooks(own) || has_python_node_hooks(own))
      positions.append(at);
  }
  return positions;
}

// A tensor whose elements are all the first of this storage.
inline at::Tensor hollow(py::handle storage, c10::IntArrayRef shape, c10::ScalarType dtype) {
  Numbers strides(shape.size(), 0);
  return tensor_on(share(torch_private::storage_in(storage.ptr())), dtype, shape, strides);
}

// A hollow tensor that has the other's edge in the autograd graph.
inline at::Tensor link_to(const at::Tensor& tensor, py::handle storage) {
  c10::InferenceMode with_a_version(false);
  at::Tensor link = hollow(storage, tensor.sizes(), tensor.scalar_type());
  torch::autograd::impl::set_gradient_edge(link, torch::autograd::impl::gradient_edge(tensor));
  return link;
}

// For each tensor, bytes that change if it is assigned other `data` while its old storage lives.
inline py::list data_of(py::list tensors) {
  py::list all;
  for (py::handle item : tensors) {
    const at::Tensor& own = torch_private::tensor_in(item.ptr());
    Numbers words{reinterpret_cast<int64_t>(storage_of(own)), own.storage_offset()};
    words.append(own.sizes().begin(), own.sizes().end());
    words.append(own.strides().begin(), own.strides().end());
    all.append(py::bytes(reinterpret_cast<const char*>(words.data()), words.size_in_bytes()));
  }
  return all;
}

inline void bind_autograd(py::module_& module) {
  module.def("needed_gradients", &needed_gradients);
  module.def("passes_unobserved", &passes_unobserved);
  module.def("has_node_hooks", &has_node_hooks);
  module.def("has_python_node_hooks", &has_python_node_hooks);
  module.def("maybe_hooked_leaves", &maybe_hooked_leaves);
  module.def("hollow", [](py::handle storage, py::sequence shape, py::handle like) {
    Numbers sizes;
    for (py::handle size : shape) sizes.push_back(PyLong_AsLongLong(size.ptr()));
    return hollow(storage, sizes, like.cast<c10::ScalarType>());
  });
  module.def("link_to", &link_to);
  module.def("data_of", &data_of);
}

}  // namespace ruda
