// The callback that ends what `put_off_a_full_collection` in collector.py begins.
#pragma once

#include "../cpp/to_python.h"

namespace ruda {

// Returns a function for `gc.callbacks`. At the next full collection it sets the third threshold
// back, unless the program has chosen its own. It is C++, since Ctrl-C could be lost in Python.
inline py::cpp_function threshold_restorer(int raised, int usual) {
  py::object gc = py::module_::import("gc");
  py::object get = gc.attr("get_threshold"), set = gc.attr("set_threshold");
  return py::cpp_function([=, is_done = false](py::handle, py::dict details) mutable {
    if (is_done || details["generation"].cast<int>() != 2) return;
    is_done = true;
    py::tuple now = get();
    if (now[2].cast<int>() == raised) set(now[0], now[1], usual);
  });
}

}  // namespace ruda
