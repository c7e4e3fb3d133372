// Launches pending work before an event or a wait that is meant to come after it.
//
// `torch.Stream`, `torch.Event`, `torch.accelerator` and autograd all order their work through one
// interface, which has an object for each type of device. The hooks are in that object's vtable.
#pragma once

#include "intercepted_op.h"

namespace ruda {

class StreamHooks {
 public:
  static void install(c10::DeviceType type) {
    if (!c10::impl::hasDeviceGuardImpl(type) || originals_[size_t(type)]) return;
    const Interface* device = c10::impl::getDeviceGuardImpl(type);
    originals_[size_t(type)] = torch_private::vtable_of(device);
    void** own = torch_private::copy_of_vtable(device);
    hook<&Interface::record>(own), hook<&Interface::block>(own);
    hook<&Interface::queryStream>(own), hook<&Interface::synchronizeStream>(own);
    hook<&Interface::synchronizeEvent>(own), hook<&Interface::synchronizeDevice>(own);
    [&]<typename Newer>(Newer*) {
      if constexpr (requires { &Newer::waitStream; }) hook<&Newer::waitStream>(own);
    }(device);
    torch_private::vtable_of(device) = own;
  }

 private:
  using Interface = c10::impl::DeviceGuardImplInterface;

  template <auto method, typename Signature = decltype(method)>
  struct Hooked;

  template <auto method, typename Result, typename... Args>
  struct Hooked<method, Result (Interface::*)(Args...) const> {
    static Result call(const Interface* device, Args... args) {
      void* original = originals_[size_t(device->type())][torch_private::slot_of(method)];
      InsideGate inside;
      if (engine::is_active) flush_before(args...);
      return reinterpret_cast<decltype(&call)>(original)(device, args...);
    }
  };

  template <auto method>
  static void hook(void** vtable) {
    vtable[torch_private::slot_of(method)] = reinterpret_cast<void*>(&Hooked<method>::call);
  }

  // A wait for a whole device, which is the one method that takes nothing but its index.
  static void flush_before(c10::DeviceIndex) { engine::flush_all("synchronize"); }

  // Other streams are left alone, since a collective's worker uses its own at any moment.
  template <typename... Args>
  static void flush_before(const Args&... args) {
    auto flush_if_in_use = []<typename Arg>(const Arg& arg) {
      if constexpr (std::is_same_v<Arg, c10::Stream>) {
        if (passing_through) return;
        std::lock_guard locked(recorder.flusher.lock);
        if (recorder.flusher.streams.may_have_work(arg)) engine::flush_all("an event or a wait");
      }
    };
    (flush_if_in_use(args), ...);
  }

  inline static void** originals_[size_t(c10::DeviceType::COMPILE_TIME_MAX_DEVICE_TYPES)];
};

}  // namespace ruda
