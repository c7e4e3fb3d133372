// What a replay calls: its guards before the plan, and the making of its tensors afterwards.
#pragma once

#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>

#include "../cpython/tracer.h"
#include "autograd_bindings.h"
#include "guards.h"
#include "slot_bindings.h"

namespace ruda {

inline py::object steal(PyObject* object) {
  if (!object) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(object);
}

// A `GuardProgram`, read from `Instruction`s and `Window`s of replay/guards/program.py.
class BoundGuards {
 public:
  explicit BoundGuards(py::handle object) {
    Fields from(object);
    for (py::handle item : from["instructions"].value) {
      Fields own(item);
      auto number = [&](const char* name) { return PyLong_AsSsize_t(own[name].value.ptr()); };
      GuardInstruction& made = program_.instructions.emplace_back();
      made.load = Load(number("load")), made.check = Demand(number("check"));
      made.source = number("source"), made.number = number("number"),
      made.length = number("length");
      made.position = number("operand");  // an index, or else an object's address
      made.expected = reinterpret_cast<PyObject*>(number("expected"));
      made.has_signature = py::len(own["signature"].value);
      if (made.has_signature)
        own["signature"].into(program_.signatures.emplace_back(), read_integer);
      program_.distinct_count += made.check == Demand::Type;
    }
    from["windows"].into(program_.windows, [](Fields own) {
      Window window;
      own["slot"].into(window.slot);
      own["is_written"].into(window.is_written);
      own["members"].into(window.members, [](Fields member) {
        auto number = [&](const char* name) { return read_integer(member[name].value); };
        return WindowMember{size_t(number("source")), number("offset_bytes"), number("family")};
      });
      return window;
    });
    sizes_ = read_program(from["size_program"].value);
    from["exported"].into(exported_);
    from["slot_count"].into(slot_count_);
    program_.missing = from["missing"].value.ptr();
    program_.unknown = from["unknown"].value.ptr();
    kept_ = from["kept"].value;
  }

  // Returns the exported objects, a storage or None for each slot, and the value of each symbol.
  // Or else it returns the position of the instruction that has failed, which is -1 for the windows
  // and -2 for the sizes.
  py::object check(py::handle function, py::handle args, py::handle kwargs) const {
    GuardProgram::Registers registers;
    Numbers varying, sizes;
    int64_t failed = program_.run({function.ptr(), args.ptr(), kwargs.ptr()}, registers, varying);
    if (failed >= 0) return py::int_(failed);
    if (!evaluate(sizes_, varying, sizes)) return py::int_(-2);
    auto found = program_.find_windows(registers, sizes);
    if (!found) return py::int_(-1);
    py::object objects = steal(PyList_New(exported_.size()));
    for (size_t at = 0; at < exported_.size(); ++at)
      PyList_SET_ITEM(objects.ptr(), at, Py_NewRef(registers[exported_[at]]));
    py::object storages =
        steal(PySequence_Repeat(py::list(py::make_tuple(py::none())).ptr(), slot_count_));
    for (size_t at = 0; at < found->size(); ++at)
      PyList_SetItem(storages.ptr(), program_.windows[at].slot,
                     to_python((*found)[at]).release().ptr());
    sizes.erase(sizes.begin(), sizes.begin() + found->size());
    return py::make_tuple(objects, storages, py::tuple(list_of(sizes)));
  }

 private:
  static int64_t read_integer(py::handle number) { return PyLong_AsLongLong(number.ptr()); }

  GuardProgram program_;
  // From the numbers that vary to the bytes of each window, and then the symbols.
  SizeProgram sizes_;
  std::vector<size_t> exported_;
  size_t slot_count_;
  py::object kept_;
};

// Makes the tensors that a replay leaves behind. `TensorRecipe` in replay/effects/ has the fields.
class TensorMaker {
 public:
  // The program computes each recipe's shape, strides and offset from the symbols.
  TensorMaker(py::handle recipes, py::handle program,
              std::vector<std::pair<size_t, uint32_t>> writes)
      : program_(read_program(program)), writes_(std::move(writes)) {
    for (py::handle item : recipes) {
      Fields from(item);
      Recipe& own = recipes_.emplace_back();
      from["slot"].into(own.slot);
      from["dtype"].into(own.dtype);
      from["device"].into(own.device);
      own.rank = py::len(from["shape"].value);
      from["relative"].into(own.relative);
      from["is_view"].into(own.is_view);
      from["shares_version"].into(own.shares_version);
      from["version"].into(own.version);
      own.allocator = allocator_of(own.device);
    }
  }

  // Advances the versions of the inputs that were written, and appends the new tensors.
  void make(py::list objects, py::list storages, const std::vector<int64_t>& symbols) const {
    Numbers numbers;
    TORCH_CHECK(evaluate(program_, symbols, numbers), "a result's size overflows");
    const int64_t* next = numbers.data();
    auto tensor_at = [&](size_t at) -> const at::Tensor& {
      return torch_private::tensor_in(PyList_GET_ITEM(objects.ptr(), at));
    };
    for (auto [at, count] : writes_)
      while (count--) tensor_at(at).unsafeGetTensorImpl()->bump_version();
    for (Recipe own : recipes_) {
      own.shape = {next, own.rank}, own.strides = {next + own.rank, own.rank};
      own.offset_bytes = next[2 * own.rank];
      next += 2 * own.rank + 1;
      at::Tensor made = own.relative >= 0 ? beside(tensor_at(own.relative), own)
                                          : in_slot(PyList_GET_ITEM(storages.ptr(), own.slot), own);
      objects.append(py::cast(std::move(made)));
    }
  }

 private:
  struct Recipe {
    size_t slot;
    c10::ScalarType dtype;
    c10::Device device = c10::kCPU;
    c10::Allocator* allocator;
    size_t rank;
    int64_t relative, version;
    bool is_view, shares_version;
    // These are filled in for each replay.
    c10::IntArrayRef shape, strides;
    int64_t offset_bytes;
  };

  static at::Tensor on(StrongStorage storage, const Recipe& own, int64_t offset_bytes) {
    c10::InferenceMode as_recorded(own.version < 0);
    int64_t offset = offset_bytes / c10::elementSize(own.dtype);
    at::Tensor made = tensor_on(std::move(storage), own.dtype, own.shape, own.strides, offset);
    if (own.version > 0) made.unsafeGetTensorImpl()->set_version_counter(uint32_t(own.version));
    return made;
  }

  static at::Tensor in_slot(PyObject* storage, const Recipe& own) {
    bool is_empty = std::ranges::count(own.shape, 0);
    return on(is_empty ? storage_without_memory(0, own.device, own.allocator)
                       : share(torch_private::storage_in(storage)),
              own, own.offset_bytes);
  }

  static at::Tensor beside(const at::Tensor& relative, const Recipe& own) {
    int64_t offset_bytes = relative.storage_offset() * relative.itemsize() + own.offset_bytes;
    if (own.is_view) {
      c10::AutoGradMode as_recorded(c10::GradMode::is_enabled() && !relative.requires_grad());
      return relative.as_strided(own.shape, own.strides, offset_bytes / relative.itemsize());
    }
    at::Tensor made = on(share(storage_of(relative)), own, offset_bytes);
    if (own.shares_version)
      made.unsafeGetTensorImpl()->set_version_counter(
          relative.unsafeGetTensorImpl()->version_counter());
    return made;
  }

  std::vector<Recipe> recipes_;
  SizeProgram program_;
  std::vector<std::pair<size_t, uint32_t>> writes_;
};

inline void bind_replay(py::module_& module) {
  py::class_<Tracer>(module, "Tracer", py::module_local())
      .def(py::init<>())
      .def("run", &Tracer::run)
      .def("is_new", &Tracer::is_new)
      .def("note_new", &Tracer::note_new)
      .def("mark", &Tracer::mark)
      .def("after_instruction", &Tracer::after_instruction)
      .def_readonly("was_whole", &Tracer::was_whole);
  module.def("is_tracing", &Tracer::is_running);
  module.def("call_unreported", &Tracer::call_unreported);
  module.def("frame_slot", [](py::handle frame, int index) {
    PyObject* found = ruda_frame_slot(reinterpret_cast<PyFrameObject*>(frame.ptr()), index);
    return py::reinterpret_borrow<py::object>(found ? found : Py_None);
  });
  // For an equal number only, since a tuple must not be seen to change.
  module.def("replace_in_tuple", [](py::tuple items, size_t at, py::object equal) {
    py::object old = py::reinterpret_steal<py::object>(PyTuple_GET_ITEM(items.ptr(), at));
    PyTuple_SET_ITEM(items.ptr(), at, equal.release().ptr());
  });
  module.def("version_of_class", [](py::type own) {
    return version_of_class(reinterpret_cast<PyTypeObject*>(own.ptr()));
  });
  module.def("member_of_class", &member_of_class);
  module.def("key_bits", [](const at::Tensor& tensor) { return tensor.key_set().raw_repr(); });
  module.def("instance_dict",
             [](py::handle own) { return steal(PyObject_GenericGetDict(own.ptr(), nullptr)); });
  py::class_<BoundGuards>(module, "GuardProgram", py::module_local())
      .def(py::init<py::handle>())
      .def("check", &BoundGuards::check);
  py::class_<TensorMaker>(module, "TensorMaker", py::module_local())
      .def(py::init<py::handle, py::handle, std::vector<std::pair<size_t, uint32_t>>>())
      .def("make", &TensorMaker::make);
  module.def("describe_tensor", [](const at::Tensor& tensor) {
    Numbers words;
    describe_tensor(tensor, words);
    return list_of(words);
  });
  module.def("version_counter_of", &torch_private::version_counter_of);
  module.def("share_version", [](const at::Tensor& tensor, const at::Tensor& other) {
    tensor.unsafeGetTensorImpl()->set_version_counter(other.unsafeGetTensorImpl()->version_counter());
  });
  module.def("storage_without_memory", [](int64_t nbytes, c10::Device device) {
    return to_python(storage_without_memory(nbytes, device, allocator_of(device)));
  });
  bind_autograd(module);
  bind_slots(module);
}

}  // namespace ruda
