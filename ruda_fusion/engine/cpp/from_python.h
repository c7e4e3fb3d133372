// Reads Python's answers into C++ data. Every field is read by its name.
#pragma once

#include <ATen/ops/empty.h>
#include <torch/csrc/utils/pybind.h>

#include <unordered_set>

#include "callbacks.h"

namespace ruda {

inline PyRef hold(py::object object) {
  auto drop = [](PyObject* pointer) {
    if (!Py_IsInitialized()) return;
    py::gil_scoped_acquire gil;
    Py_DECREF(pointer);
  };
  return PyRef(object.release().ptr(), drop, Pooled<PyObject>());
}

inline Text intern(py::handle text) {
  if (text.is_none()) return nullptr;
  static auto& texts = *new std::unordered_set<std::string>();  // the GIL guards it
  return texts.insert(text.cast<std::string>()).first->c_str();
}

// A Python object whose attributes convert to the types that they are assigned to.
class Fields {
 public:
  struct Field {
    py::object value;
    template <typename T>
    void into(T& target) const {
      target = value.cast<T>();
    }
    template <typename Result, typename... Args>
    void into(Result (*&function)(Args...)) const {
      function = reinterpret_cast<Result (*)(Args...)>(value.cast<uintptr_t>());
    }
    // Fills a vector with what `read` makes of each item.
    template <typename Vector, typename Read>
    void into(Vector& target, Read read) const {
      for (py::handle item : value) target.push_back(read(item));
    }
  };

  explicit(false) Fields(py::handle object) : object_(object) {}
  Field operator[](const char* name) const { return {object_.attr(interned(name))}; }
  std::string type_name() const { return py::str(py::type::handle_of(object_).attr("__name__")); }

 private:
  // Python caches the lookups of interned names alone. Each name here is a literal.
  static py::handle interned(const char* name) {
    static auto& known = *new std::unordered_map<const char*, PyObject*>();
    PyObject*& own = known[name];
    return own ? own : own = PyUnicode_InternFromString(name);
  }

  py::handle object_;
};

// The allocator that PyTorch uses for the device.
inline c10::Allocator* allocator_of(c10::Device device) {
  BelowDispatch unseen;
  return at::empty({0}, at::TensorOptions(device)).storage().allocator();
}

inline StrongStorage read_storage(py::handle object) {
  if (object.is_none()) return {};
  return share(object.cast<c10::Storage>().unsafeGetStorageImpl());
}

inline c10::Scalar read_scalar(py::handle number) {
  if (PyBool_Check(number.ptr())) return number.ptr() == Py_True;
  if (PyLong_Check(number.ptr())) return number.cast<int64_t>();
  if (PyComplex_Check(number.ptr()))
    return c10::complex(PyComplex_RealAsDouble(number.ptr()), PyComplex_ImagAsDouble(number.ptr()));
  return number.cast<double>();
}

inline void read_limits(Fields from) {
  from["FLUSH_WINDOW"].into(limits.flush_window);
  from["MAX_FLUSH_WINDOW"].into(limits.max_flush_window);
  from["WINDOW_SLACK"].into(limits.window_slack);
  from["MAX_PENDING_LIBRARY_CALLS"].into(limits.max_pending_library_calls);
  from["MIN_ORPHAN_BYTES"].into(limits.min_orphan_bytes);
  from["MIN_ORPHANS"].into(limits.min_orphans);
  from["MAX_ORPHANS"].into(limits.max_orphans);
  from["SIZABLE_ORPHAN_BYTES"].into(limits.sizable_orphan_bytes);
  from["MAX_ORPHAN_BYTES"].into(limits.max_orphan_bytes);
  from["MAX_PARKED_OPS"].into(limits.max_parked_ops);
  from["MAX_PARKED_RATIO"].into(limits.max_parked_ratio);
  from["MIN_DONATED_BYTES"].into(limits.min_donated_bytes);
  from["LINE_NOTING_BYTES"].into(limits.line_noting_bytes);
  from["FRESH_BYTES"].into(limits.fresh_bytes);
  from["APPENDED_PARTS"].into(limits.appended_parts);
  from["MIN_BLOCK_BYTES"].into(limits.min_block_bytes);
  from["MAX_COPIED_BYTES"].into(limits.max_copied_bytes);
  from["MAX_SCANNED_INDICES"].into(limits.max_scanned_indices);
  from["MAX_CACHED_ANSWERS"].into(limits.max_cached_answers);
  from["MAX_TEMPLATES"].into(limits.max_templates);
  from["INFERENCES_PER_TAPE"].into(limits.inferences_per_tape);
  from["KERNEL_ALIGNMENT"].into(limits.kernel_alignment);
  from["CAT_GROUP_PIECES"].into(limits.cat_group_pieces);
  from["MIN_DRAWN_ELEMENTS"].into(limits.min_drawn_elements);
  from["MAX_EVENTS"].into(limits.max_events);
}

// A program is a list of pairs: an opcode and its operand.
inline SizeProgram read_program(py::handle instructions) {
  SizeProgram program;
  for (py::handle pair : instructions) {
    auto number = [&](size_t at) { return PyLong_AsLongLong(PyTuple_GetItem(pair.ptr(), at)); };
    program.push_back({static_cast<Opcode>(number(0)), number(1)});
    if (PyErr_Occurred()) throw py::error_already_set();
  }
  return program;
}

// ---- Ops: `TraitsAnswer` and `OpAnswer` in callbacks.py

inline OpTraits read_traits(Fields from) {
  OpTraits traits;
  traits.kind = static_cast<OpKind>(from["kind"].value.cast<int>());
  traits.name = intern(from["name"].value);
  traits.func = hold(from["func"].value);
  from["is_written"].into(traits.is_written);
  from["is_scalar"].into(traits.is_scalar);
  from["is_size"].into(traits.is_size);
  from["has_lowering"].into(traits.has_lowering);
  from["shaped_by_scalars"].into(traits.shaped_by_scalars);
  from["overwrites"].into(traits.overwrites);
  traits.decomposition = static_cast<Decomposition>(from["decomposition"].value.cast<int>());
  return traits;
}

inline std::shared_ptr<Op> read_op(Fields answer) {
  auto op = make_pooled<Op>();
  py::object object = answer["op"].value;
  Fields from(object);
  op->object = hold(object);
  op->name = intern(from["name"].value);
  answer["shape_free_id"].into(op->shape_free_id);
  answer["scalar_count"].into(op->scalar_count);
  Fields(from["signature"].value)["device"].into(op->device);
  op->allocator = allocator_of(op->device);
  for (Fields layout : from["layouts"].value) {
    size_t rank = py::len(layout["shape"].value);
    op->layouts.push_back({rank, layout["dtype"].value.cast<c10::ScalarType>()});
  }
  op->size_count = py::len(from["sizes"].value);
  op->operand_count = py::len(from["operands"].value);
  from["written"].into(op->written);
  from["outputs"].into(op->outputs);
  from["undefined"].into(op->undefined);
  from["checks"].into(op->checks, [](py::handle item) {
    auto end = [&](const char* name) { return item.attr("safe").attr(name).cast<int64_t>(); };
    return OperandCheck{item.attr("position").cast<size_t>(), end("start"), end("stop")};
  });
  from["elementwise"].into(op->elementwise);
  from["counts_writes"].into(op->counts_writes);
  from["library"].into(op->library);
  from["unpacked"].into(op->unpacked);
  from["integers"].into(op->integers, [](py::handle item) {
    Positions where = item.cast<Positions>();
    return ReturnedSize{where[0], where[1], where[2]};
  });
  op->resize(answer["shape_data"].value.cast<std::vector<int64_t>>());
  return op;
}

// ---- Plans: `LoadedPlan` and its parts in executor.py

inline decltype(KernelStep::launcher) read_launcher(Fields from) {
  if (from.type_name() == "PythonLauncher") return PythonLauncher{hold(from["function"].value)};
  if (from.type_name() == "ThreadLauncher") {
    ThreadLauncher launcher;
    from["function"].into(launcher.function);
    from["parallel"].into(launcher.parallel);
    return launcher;
  }
  auto with_kernel = [&](auto launcher) {
    from["function"].into(launcher.function);
    from["threads"].into(launcher.threads);
    from["shared_bytes"].into(launcher.shared_bytes);
    return launcher;
  };
  if (from.type_name() == "HipLauncher") {
    HipLauncher launcher = with_kernel(HipLauncher());
    from["device"].into(launcher.device);
    from["launch"].into(launcher.launch);
    from["get_device"].into(launcher.get_device);
    from["set_device"].into(launcher.set_device);
    return launcher;
  }
  auto with_driver = [&](auto launcher) {
    from["context"].into(launcher.context);
    from["launch"].into(launcher.launch);
    from["push_context"].into(launcher.push_context);
    from["pop_context"].into(launcher.pop_context);
    return launcher;
  };
  if (from.type_name() == "GraphLauncher")
    return with_driver(GraphLauncher{from["graph"].value.cast<uintptr_t>()});
  DriverLauncher launcher = with_driver(with_kernel(DriverLauncher()));
  from["scratch_bytes"].into(launcher.scratch_bytes);
  from["scratch_offset"].into(launcher.scratch_offset);
  return launcher;
}

inline KernelParameter read_parameter(Fields from) {
  KernelParameter parameter;
  from["source"].into(parameter.source);
  parameter.form = static_cast<ScalarForm>(from["form"].value.cast<int>());
  from["type"].into(parameter.type);
  from["offset"].into(parameter.offset);
  return parameter;
}

inline KernelStep read_kernel_step(Fields from) {
  KernelStep step{.launcher = read_launcher(from["launcher"].value)};
  from["name"].into(step.name);
  from["buffers"].into(step.buffers);
  from["numbers"].into(step.numbers, read_parameter);
  from["scalars"].into(step.scalars, read_parameter);
  from["record_bytes"].into(step.record_bytes);
  from["grid"].into(step.grid);
  step.code = hold(from["code"].value);
  return step;
}

inline BufferView read_view(Fields from) {
  BufferView view;
  from["buffer"].into(view.buffer);
  from["dtype"].into(view.dtype);
  from["shape"].into(view.shape);
  from["strides"].into(view.strides);
  from["offset"].into(view.offset);
  return view;
}

inline c10::TypePtr without_optional(const c10::TypePtr& type) {
  auto optional = type->cast<c10::OptionalType>();
  return optional ? optional->getElementType() : type;
}

// `value` is a constant, a stand-in such as `TensorArg`, or a list with stand-ins among its items.
// `declared` is the schema's type for it, and `boxed` the type in which the dispatcher passes it.
inline ArgumentRecipe read_recipe(py::handle value, const c10::TypePtr& declared,
                                  const c10::TypePtr& boxed, std::optional<int32_t> length) {
  Fields from(value);
  std::string kind = from.type_name();
  bool takes_tensor = without_optional(declared)->kind() == c10::TypeKind::TensorType;
  ArgumentRecipe recipe;
  if (kind == "TensorArg" || kind == "SizeArg") {
    recipe.kind = kind == "TensorArg" ? ArgumentRecipe::Operand : ArgumentRecipe::Size;
    from["position"].into(recipe.position);
  } else if (kind == "ScalarArg") {
    recipe.kind = takes_tensor ? ArgumentRecipe::WrappedScalar : ArgumentRecipe::Scalar;
    from["position"].into(recipe.position);
    if (!from["dtype"].value.is_none()) {
      recipe.kind = ArgumentRecipe::HostScalar;
      from["dtype"].into(recipe.dtype);
    }
  } else if (kind == "list") {
    recipe.kind = ArgumentRecipe::List;
    recipe.item_type = without_optional(boxed)->containedType(0);
    c10::TypePtr item_type = without_optional(declared)->containedType(0);
    for (py::handle item : value)
      recipe.items.push_back(read_recipe(item, item_type, recipe.item_type, std::nullopt));
  } else if (takes_tensor &&
             (kind == "bool" || kind == "int" || kind == "float" || kind == "complex")) {
    c10::Scalar number = torch::jit::toIValue(value, c10::NumberType::get(), {}).toScalar();
    recipe.constant = wrapped_number(number);
  } else {
    recipe.constant = torch::jit::toIValue(value, declared, length);
  }
  return recipe;
}

inline LibraryStep read_library_step(Fields from) {
  std::string name = py::str(from["name"].value), overload = py::str(from["overload"].value);
  LibraryStep step{c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), overload.c_str())};
  py::dict given = from["arguments"].value;
  for (const c10::Argument& declared : step.op.schema().arguments()) {
    py::str key(declared.name());
    if (given.contains(key)) {
      step.arguments.push_back(
          read_recipe(given[key], declared.real_type(), declared.type(), declared.N()));
    } else {
      step.arguments.push_back({.constant = declared.default_value().value_or(c10::IValue())});
    }
  }
  from["operands"].into(step.operands, read_view);
  from["results"].into(step.results, read_view);
  from["default_dtype"].into(step.default_dtype);
  from["copied_results"].into(step.copied_results);
  from["overwrites"].into(step.overwrites);
  return step;
}

inline Allocation read_allocation(Fields from) {
  return {from["buffer"].value.cast<size_t>(), from["size"].value.cast<size_t>()};
}

inline Step read_step(Fields from) {
  Step step;
  py::object action = from["action"].value;
  if (Fields own(action); own.type_name() == "LoadedKernelStep")
    step.action = read_kernel_step(own);
  else
    step.action = read_library_step(own);
  from["frees"].into(step.frees);
  from["allocations"].into(step.allocations, read_allocation);
  from["restartable"].into(step.restartable);
  from["read"].into(step.read);
  from["written"].into(step.written);
  from["blamed_entry"].into(step.blamed_entry);
  return step;
}

inline std::shared_ptr<Executable> read_executable(Fields from) {
  auto executable = std::make_shared<Executable>();
  from["device"].into(executable->device);
  executable->allocator = allocator_of(executable->device);
  from["has_streams"].into(executable->has_streams);
  from["huge_page_bytes"].into(executable->huge_page_bytes);
  from["buffer_count"].into(executable->buffer_count);
  from["calls_python"].into(executable->calls_python);
  from["steps"].into(executable->steps, read_step);
  from["allocations"].into(executable->allocations, read_allocation);
  from["donations"].into(executable->donations, [](Fields item) {
    return Donation{item["donor"].value.cast<size_t>(), item["receiver"].value.cast<size_t>()};
  });
  return executable;
}

// A capsule that owns a shared pointer. It is far cheaper to make than an instance of a bound
// class.
template <typename T>
py::capsule to_capsule(std::shared_ptr<T> pointer) {
  return py::capsule(new auto(std::move(pointer)),
                     [](void* own) { delete static_cast<std::shared_ptr<T>*>(own); });
}

template <typename T>
const std::shared_ptr<T>& from_capsule(py::handle capsule) {
  void* pointer = PyCapsule_GetPointer(capsule.ptr(), nullptr);
  if (!pointer) throw py::error_already_set();
  return *static_cast<std::shared_ptr<T>*>(pointer);
}

// `TemplateAnswer` in callbacks.py.
inline std::shared_ptr<const Template> read_template(Fields answer) {
  auto own = std::make_shared<Template>();
  py::object object = answer["template"].value;
  Fields from(object);
  own->object = hold(object);
  own->program = read_program(Fields(from["evaluate"].value)["program"].value);
  own->executable = from_capsule<Executable>(answer["executable"].value);
  own->eager_reason = intern(from["eager_reason"].value);
  own->has_before_run = !from["before_run"].value.is_none();
  own->kernel_count = py::len(from["kernel_steps"].value);
  own->library_count = py::len(from["library_steps"].value);
  answer["is_rematerialized"].into(own->is_rematerialized);
  answer["is_unused"].into(own->is_unused);
  answer["is_library_step"].into(own->is_library_step);
  return own;
}

}  // namespace ruda
