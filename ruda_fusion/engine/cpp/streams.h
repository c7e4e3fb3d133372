// Pending work belongs to the stream that it was recorded on.
#pragma once

#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>

#include "callbacks.h"

namespace ruda {

class RecordedStreams {
 public:
  // Notes the device's current stream. Returns false if work must not stay pending on it, because
  // it is being captured into a graph.
  bool note(c10::Device device) {
    if (device.is_cpu()) return true;
    auto known = capture_queries_.find(device);
    if (known == capture_queries_.end()) {
      python::CaptureQuery query;
      call_python([&] { query = python::capture_query(device); });
      known = capture_queries_.emplace(device, query).first;
    }
    c10::Stream stream = current_stream(device);
    int is_capturing = 0;
    // The default stream, whose id is 0, cannot be captured.
    if (known->second && stream.id()) known->second(stream.native_handle(), &is_capturing);
    if (!is_capturing) streams_.insert_or_assign(device, stream);
    return !is_capturing;
  }

  // Whether some device's current stream is no longer the one that was noted.
  bool changed() const {
    auto differs = [](const auto& item) { return current_stream(item.first) != item.second; };
    return std::any_of(streams_.begin(), streams_.end(), differs);
  }

  bool may_have_work(c10::Stream stream) const {
    auto noted = streams_.find(stream.device());
    return stream.device().is_cpu() || (noted != streams_.end() && noted->second == stream);
  }

  // The stream that was noted for the device, if another is current now.
  std::optional<c10::Stream> left_behind(c10::Device device) const {
    auto noted = streams_.find(device);
    if (noted == streams_.end() || noted->second == current_stream(device)) return std::nullopt;
    return noted->second;
  }

 private:
  std::unordered_map<c10::Device, c10::Stream> streams_;
  std::unordered_map<c10::Device, python::CaptureQuery> capture_queries_;
};

// Makes what is queued on `waiting` from now on wait for all that is on `awaited`.
inline void wait_for(c10::Stream awaited, c10::Stream waiting) {
  c10::Event done(awaited.device_type());
  done.record(awaited);
  done.block(waiting);
}

}  // namespace ruda
