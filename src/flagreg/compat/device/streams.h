// Streams and events. A runtime that lacks them has one queue, which the host waits for.
#pragma once

#include <c10/core/Stream.h>

#include <array>
#include <chrono>
#include <mutex>

#include "runtime.h"

namespace flagreg {

constexpr int kMostDevices = 128;

// As on CUDA, new streams come from a pool in turn, and none is ever destroyed.
class Streams {
 public:
  static c10::Stream current(Index index) { return with_id(index, current_[checked(index)]); }
  static c10::Stream standard(Index index) { return with_id(index, 0); }
  static void make_current(c10::Stream stream) {
    current_[checked(stream.device_index())] = valid(stream);
  }

  static c10::Stream next(Index index) {
    std::lock_guard lock(mutex_);
    auto id = 1 + taken_[index = checked(index)]++ % kPooled;
    if (auto& handle = handles_[index][id]; !handle && runtime.has_streams()) {
      OnDevice on(index);
      if (runtime.StreamCreateWithFlags) {
        runtime.StreamCreateWithFlags(&handle, kNonBlocking);
      } else {
        runtime.StreamCreate(&handle);
      }
    }
    return with_id(index, id);
  }

  // The default stream's is null.
  static void* handle(c10::Stream stream) {
    return handles_[checked(stream.device_index())][valid(stream)];
  }

  static void synchronize(c10::Stream stream) {
    OnDevice on(stream.device_index());
    runtime.has_streams() ? runtime.StreamSynchronize(handle(stream)) : runtime.DeviceSynchronize();
  }

  static bool query(c10::Stream stream) {
    if (runtime.has_streams() && runtime.StreamQuery) {
      OnDevice on(stream.device_index());
      int status = runtime.StreamQuery.status(handle(stream));
      if (status) runtime.forget_error();
      if (!status || status == kNotReady) return !status;
    }
    synchronize(stream);  // it raises if the status was a fault
    return true;
  }

 private:
  static constexpr c10::StreamId kPooled = 32;
  static constexpr unsigned kNonBlocking = 1;

  static c10::Stream with_id(Index index, c10::StreamId id) {
    return c10::Stream(c10::Stream::UNSAFE, {kDevice, checked(index)}, id);
  }

  static c10::StreamId valid(c10::Stream stream) {
    bool is_ours = stream.device_type() == kDevice && 0 <= stream.id() && stream.id() <= kPooled;
    TORCH_CHECK(is_ours, stream, " is no stream of this device");
    return stream.id();
  }

  static inline std::mutex mutex_;
  static inline std::array<std::array<void*, kPooled + 1>, kMostDevices> handles_{};
  static inline std::array<c10::StreamId, kMostDevices> taken_{};
  static inline thread_local std::array<c10::StreamId, kMostDevices> current_{};
};

class Event {
 public:
  explicit Event(Index device) : device_(device) {
    if (!runtime.has_events()) return;
    OnDevice on(device_);
    runtime.EventCreate ? runtime.EventCreate(&handle_) : runtime.EventCreateWithFlags(&handle_, 0);
  }
  Event(const Event&) = delete;
  ~Event() {
    if (handle_) runtime.EventDestroy.status(handle_);
  }

  void record(c10::Stream stream) {
    TORCH_CHECK(stream.device_index() == device_, "an event stays with its first stream's device");
    OnDevice on(device_);
    handle_ ? runtime.EventRecord(handle_, Streams::handle(stream)) : Streams::synchronize(stream);
    time_ = std::chrono::steady_clock::now();
  }

  void synchronize() const {
    OnDevice on(device_);
    if (handle_) runtime.EventSynchronize(handle_);
  }

  bool query() const {
    if (handle_ && runtime.EventQuery) {
      int status = runtime.EventQuery.status(handle_);
      if (status) runtime.forget_error();
      if (!status || status == kNotReady) return !status;
    }
    synchronize();  // it raises if the status was a fault
    return true;
  }

  // Keeps a stream's later work from starting before this event.
  void block(c10::Stream stream) const {
    if (!(handle_ && runtime.StreamWaitEvent)) return synchronize();
    OnDevice on(stream.device_index());
    runtime.StreamWaitEvent(Streams::handle(stream), handle_, 0);
  }

  double milliseconds_until(const Event& end) const {
    if (!handle_) return std::chrono::duration<double, std::milli>(end.time_ - time_).count();
    float found = 0;
    runtime.EventElapsedTime(&found, handle_, end.handle_);
    return found;
  }

 private:
  Index device_;
  void* handle_ = nullptr;
  std::chrono::steady_clock::time_point time_;
};

}  // namespace flagreg
