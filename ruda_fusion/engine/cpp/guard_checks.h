// The methods of `GuardProgram`. Only core.cpp includes this, so that they are optimised.
#pragma once

#include <bit>

#include "guards.h"

namespace ruda {

// The objects of instructions this far ahead are fetched into the cache.
constexpr size_t kLookAhead = 24;

// A set of addresses, to find out that no two objects of a run are one.
class DistinctObjects {
 public:
  explicit DistinctObjects(size_t most) : table_(std::bit_ceil(2 * most + 2)) {}

  bool add(const PyObject* object) {
    size_t mask = table_.size() - 1;
    size_t at = (reinterpret_cast<uintptr_t>(object) >> 4) * 0x9E3779B97F4A7C15 >> 40 & mask;
    while (table_[at] && table_[at] != object) at = (at + 1) & mask;
    return !std::exchange(table_[at], object);
  }

 private:
  std::vector<const PyObject*> table_;
};

inline bool is_equal(PyObject* value, PyObject* expected) {
  if (value == expected) return true;
  if (Py_TYPE(value) != Py_TYPE(expected)) return false;
  if (!PyFloat_CheckExact(value)) return PyObject_RichCompareBool(value, expected, Py_EQ) == 1;
  auto bits = [](PyObject* number) { return std::bit_cast<int64_t>(PyFloat_AS_DOUBLE(number)); };
  return bits(value) == bits(expected);
}

inline bool fits(const Numbers& words, const std::vector<int64_t>& wanted, Numbers& varying) {
  if (words.size() != wanted.size()) return false;
  for (size_t at = 0; at < words.size(); ++at) {
    if (words[at] == wanted[at]) continue;
    if (at < kFixedWords || wanted[at] >= 0) return false;
    varying.push_back(words[at]);
  }
  return true;
}

// The length of a container, whatever `__len__` its class has. A deque's size is a list's too.
inline Py_ssize_t length_of(PyObject* container) {
  if (PyDict_Check(container)) return PyDict_GET_SIZE(container);
  return PyAnySet_Check(container) ? PySet_GET_SIZE(container) : Py_SIZE(container);
}

// Returns a new reference, or null if there is nothing.
inline PyObject* GuardProgram::load(const GuardInstruction& own, c10::ArrayRef<PyObject*> roots,
                                    const Registers& registers) const {
  if (own.load == Load::Root) return Py_NewRef(roots[own.position]);
  if (own.load == Load::Ask) return PyObject_CallNoArgs(own.operand);
  PyObject* source = registers[own.source];
  if (source == unknown) return Py_NewRef(unknown);
  switch (own.load) {
    case Load::Constant:
      return Py_NewRef(own.operand);
    case Load::InstanceDict:
      return PyObject_GenericGetDict(source, nullptr);
    case Load::Item:
      if (!PyDict_GET_SIZE(source)) return nullptr;
      return Py_XNewRef(items_[registers.size()].find(source, own.operand));
    case Load::Index:
      if (own.position >= Py_SIZE(source)) return nullptr;
      return Py_NewRef(PySequence_Fast_GET_ITEM(source, own.position));
    case Load::Attribute:
      if (PyUnicode_CheckExact(own.operand)) return PyObject_GenericGetAttr(source, own.operand);
      return Py_TYPE(own.operand)->tp_descr_get(own.operand, source, nullptr);
    default:
      return PyObject_CallOneArg(own.operand, source);
  }
}

[[gnu::flatten]] GuardProgram::Registers::~Registers() {
  for (PyObject* object : *this) Py_DECREF(object);
}

[[gnu::flatten]] int64_t GuardProgram::run(c10::ArrayRef<PyObject*> roots,
                                           Registers& registers, Numbers& varying) const {
  DistinctObjects distinct(distinct_count);
  Numbers words;
  auto signature = signatures.begin();
  registers.reserve(instructions.size());
  footprints_.resize(instructions.size() + kLookAhead);
  items_.resize(instructions.size());
  for (const GuardInstruction& own : instructions) {
    Footprint* footprint = &footprints_[registers.size()];
    footprint[kLookAhead].fetch();
    PyObject* value = load(own, roots, registers);
    if (!value && PyErr_Occurred()) PyErr_Clear();
    if (!value) value = Py_NewRef(missing);
    registers.push_back(value);
    const auto* wanted = own.has_signature ? &*signature++ : nullptr;
    if (value == unknown) {
      if (own.check == Demand::Integer) varying.push_back(PyLong_AsLongLong(own.expected));
      for (size_t at = kFixedWords; wanted && at < wanted->size(); ++at)
        if ((*wanted)[at] < 0) varying.push_back(~(*wanted)[at]);
      continue;
    }
    bool holds = true;
    switch (own.check) {
      case Demand::Nothing:
        holds = value != missing;
        break;
      case Demand::Is:
        holds = value == own.expected;
        break;
      case Demand::Equal:
        holds = is_equal(value, own.expected);
        break;
      case Demand::Same:
        holds = value == registers[own.number];
        break;
      case Demand::Alike:
        holds = is_equal(value, registers[own.number]);
        break;
      case Demand::Type:
        holds = reinterpret_cast<PyObject*>(Py_TYPE(value)) == own.expected && value != missing &&
                distinct.add(value);
        break;
      case Demand::Integer:
        holds = PyLong_CheckExact(value) &&
                (varying.emplace_back(PyLong_AsLongLong(value)) != -1 || !PyErr_Occurred());
        break;
      case Demand::Class:
        holds = value == own.expected &&
                reinterpret_cast<PyTypeObject*>(value)->tp_version_tag == own.number;
    }
    if (holds && own.length >= 0) holds = length_of(value) == own.length;
    if (holds && wanted) {
      describe_tensor(torch_private::tensor_in(value), words);
      holds = fits(words, *wanted, varying);
    }
    if (!holds) return PyErr_Clear(), registers.size() - 1;
    const void* body = wanted ? torch_private::tensor_in(value).unsafeGetTensorImpl() : nullptr;
    if (own.check == Demand::Type) *footprint = {value, body};
  }
  return -1;
}

// A second storage on some of the first one's bytes, which keeps the first alive.
inline StrongStorage storage_within(StrongStorage whole, int64_t start, int64_t nbytes) {
  char* data = static_cast<char*>(whole->mutable_data()) + start;
  c10::Device device = whole->device();
  auto drop = [](void* own) { c10::raw::intrusive_ptr::decref(static_cast<StorageImpl*>(own)); };
  return c10::make_intrusive<StorageImpl>(StorageImpl::use_byte_size_t(), nbytes,
                                          at::DataPtr(data, whole.release(), drop, device), nullptr,
                                          false);
}

std::optional<std::vector<StrongStorage>> GuardProgram::find_windows(
    const Registers& registers, c10::ArrayRef<int64_t> sizes) const {
  struct Range {
    uintptr_t start, end;
    bool is_written;
  };
  std::vector<StrongStorage> found;
  std::vector<Range> ranges;
  for (const Window& window : windows) {
    int64_t nbytes = sizes[found.size()];
    auto tensor_of = [&](size_t at) -> const at::Tensor& {
      return torch_private::tensor_in(registers[window.members[at].source]);
    };
    auto is_unknown = [&](const WindowMember& own) { return registers[own.source] == unknown; };
    if (std::ranges::any_of(window.members, is_unknown)) {
      found.emplace_back();
      continue;
    }
    auto start_of = [&](size_t at) {
      const at::Tensor& tensor = tensor_of(at);
      return tensor.storage_offset() * int64_t(tensor.itemsize()) - window.members[at].offset_bytes;
    };
    StorageImpl* storage = storage_of(tensor_of(0));
    int64_t start = start_of(0);
    if (start < 0 || start + nbytes > int64_t(storage->nbytes())) return std::nullopt;
    for (size_t at = 1; at < window.members.size(); ++at) {
      if (storage_of(tensor_of(at)) != storage || start_of(at) != start) return std::nullopt;
      // A write advances a family's counter, and a new view joins the family of what it views.
      size_t first = 0;
      while (torch_private::version_counter_of(tensor_of(first)) !=
             torch_private::version_counter_of(tensor_of(at)))
        ++first;
      if (int64_t(first) != window.members[at].family) return std::nullopt;
    }
    found.push_back(start ? storage_within(share(storage), start, nbytes) : share(storage));
    auto address = reinterpret_cast<uintptr_t>(memory_of(*storage).get()) + start;
    ranges.push_back({address, address + nbytes, window.is_written});
  }
  if (std::ranges::none_of(ranges, &Range::is_written)) return found;
  // Two storages can share memory, so it is the addresses that tell.
  std::ranges::sort(ranges, {}, &Range::start);
  uintptr_t used_to = 0, written_to = 0;
  for (auto [start, end, is_written] : ranges) {
    if (start < (is_written ? used_to : written_to)) return std::nullopt;
    used_to = std::max(used_to, end);
    if (is_written) written_to = end;
  }
  return found;
}

}  // namespace ruda
