// Where an object's memory lay when the guards last found it, so that they can fetch it early.
//
// A model's guards chase thousands of pointers, and between two calls those leave the processor's
// caches. Most lead to the same objects as last time. Nothing is ever read through these addresses,
// so a stale one is harmless.
#pragma once

#include <Python.h>

#include <cstdint>

namespace ruda {

class Footprint {
 public:
  Footprint() = default;

  // `body` is memory that the object points to and that will be read, or null.
  Footprint(PyObject* object, const void* body) : head_(object), body_(body) {
    if (!PyDict_Check(object) || !PyDict_GET_SIZE(object)) return;
    auto* dict = reinterpret_cast<PyDictObject*>(object);
    body_ = dict->ma_values ? static_cast<void*>(dict->ma_values) : dict->ma_keys;
  }

  void fetch() const {
    // An instance's dict is found just before it, and a dict's table just after its size.
    fetch(head_, -kLineBytes / 2, kLineBytes);
    if (body_) fetch(body_, 0, kBodyBytes);
  }

 private:
  static constexpr int kLineBytes = 64, kBodyBytes = 5 * kLineBytes;

  static void fetch(const void* start, int from, int to) {
    for (; from < to; from += kLineBytes)
      __builtin_prefetch(reinterpret_cast<void*>(reinterpret_cast<intptr_t>(start) + from));
  }

  const void *head_ = nullptr, *body_ = nullptr;
};

}  // namespace ruda
