// Lets one thread hold back the PyTorch work of all the others for a moment.
//
// Capturing a CUDA graph changes state that is process-wide, and an op or a wait of another thread
// would raise. Such work is inside the gate while it runs. The capturing thread closes the gate,
// and waits until the others have come out.
#pragma once

#include <Python.h>

#include <atomic>
#include <chrono>
#include <mutex>
#include <thread>

namespace ruda {

// Releases the GIL, if this thread holds it, until the end of a C++ scope.
class WithoutGil {
 public:
  ~WithoutGil() noexcept(false) {  // at exit, CPython ends a daemon thread by unwinding from here
    if (state_) PyEval_RestoreThread(state_);
  }

 private:
  PyThreadState* state_ = PyGILState_Check() ? PyEval_SaveThread() : nullptr;
};

class Gate {
 public:
  // Entries nest. Only a thread's outermost one can wait.
  void enter() {
    if (depth_++) return;
    while (++inside_, is_closed_) wait_until_open();
  }

  void leave() {
    if (!--depth_) --inside_;
  }

  // Returns false, with the gate open again, if another thread is still inside after this time.
  bool close(std::chrono::duration<double> patience) {
    if (depth_++) --inside_;
    WithoutGil waiting;
    keeper_.lock();
    is_closed_ = true;
    auto deadline = std::chrono::steady_clock::now() + patience;
    bool is_empty;
    while (!(is_empty = inside_ == 0) && std::chrono::steady_clock::now() < deadline)
      std::this_thread::sleep_for(std::chrono::microseconds(50));
    ++inside_;
    if (!is_empty) open();
    return is_empty;
  }

  void open() {
    is_closed_ = false;
    keeper_.unlock();
    leave();
  }

  // In a forked child, where the other threads are gone and this one has left `entries` behind.
  void reset_after_fork(int entries) {
    new (this) Gate();
    inside_ = (depth_ -= entries) > 0;
  }

 private:
  [[gnu::cold, gnu::noinline]] void wait_until_open() {
    --inside_;
    WithoutGil waiting;
    std::lock_guard opened(keeper_);
  }

  inline static thread_local int depth_ = 0;
  // The number of threads that are inside.
  std::atomic<int> inside_ = 0;
  std::atomic<bool> is_closed_ = false;
  // The thread that has closed the gate holds this.
  std::mutex keeper_;
};

inline Gate gate;

// Keeps this thread inside the gate until the end of a C++ scope.
struct InsideGate {
  InsideGate() { gate.enter(); }
  ~InsideGate() { gate.leave(); }
};

}  // namespace ruda
