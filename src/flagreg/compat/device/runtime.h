// The vendor's runtime library. Python loads it, and hands over each function's name and address.
#pragma once

#include <c10/core/Device.h>
#include <c10/util/Exception.h>

#include <map>
#include <string>

namespace flagreg {

using Index = c10::DeviceIndex;
using Symbols = std::map<std::string, std::pair<std::string, uintptr_t>>;

constexpr auto kDevice = c10::kPrivateUse1;
constexpr int kOutOfMemory = 2, kNotReady = 600;
constexpr int kToDevice = 1, kToHost = 2;

[[noreturn]] void fail(const std::string& function, int status);

template <class... Arguments>
struct Function {
  std::string name;
  int (*address)(Arguments...) = nullptr;

  void bind(const Symbols::mapped_type& symbol) {
    name = symbol.first;
    address = reinterpret_cast<decltype(address)>(symbol.second);
  }

  explicit operator bool() const { return address; }

  int status(Arguments... arguments) const {
    TORCH_CHECK_NOT_IMPLEMENTED(address, "the runtime library has no ", name);
    return address(arguments...);
  }

  void operator()(Arguments... arguments) const {
    if (int found = status(arguments...)) fail(name, found);
  }
};

// manifest/runtime.py lists the same names.
#define FLAGREG_FUNCTIONS(F)                             \
  F(GetDeviceCount, int*)                                \
  F(SetDevice, int)                                      \
  F(Malloc, void**, size_t)                              \
  F(Free, void*)                                         \
  F(Memcpy, void*, const void*, size_t, int)             \
  F(DeviceSynchronize)                                   \
  F(MemcpyAsync, void*, const void*, size_t, int, void*) \
  F(Memset, void*, int, size_t)                          \
  F(MemGetInfo, size_t*, size_t*)                        \
  F(MallocHost, void**, size_t)                          \
  F(HostAlloc, void**, size_t, unsigned)                 \
  F(FreeHost, void*)                                     \
  F(StreamCreate, void**)                                \
  F(StreamCreateWithFlags, void**, unsigned)             \
  F(StreamSynchronize, void*)                            \
  F(StreamQuery, void*)                                  \
  F(StreamWaitEvent, void*, void*, unsigned)             \
  F(EventCreate, void**)                                 \
  F(EventCreateWithFlags, void**, unsigned)              \
  F(EventDestroy, void*)                                 \
  F(EventRecord, void*, void*)                           \
  F(EventSynchronize, void*)                             \
  F(EventQuery, void*)                                   \
  F(EventElapsedTime, float*, void*, void*)              \
  F(GetLastError)

struct Runtime {
#define DECLARE(name, ...) Function<__VA_ARGS__> name;
  FLAGREG_FUNCTIONS(DECLARE)
#undef DECLARE
  const char* (*GetErrorString)(int) = nullptr;
  int devices = 0;

  void bind(const Symbols& symbols) {
#define BIND(name, ...) name.bind(symbols.at(#name));
    FLAGREG_FUNCTIONS(BIND)
#undef BIND
    GetErrorString =
        reinterpret_cast<decltype(GetErrorString)>(symbols.at("GetErrorString").second);
    GetDeviceCount(&devices);
  }

  bool has_streams() const { return (StreamCreate || StreamCreateWithFlags) && StreamSynchronize; }
  bool has_events() const {
    return (EventCreate || EventCreateWithFlags) && EventRecord && EventSynchronize && EventDestroy;
  }
  bool has_pinning() const { return (MallocHost || HostAlloc) && FreeHost; }

  // Or the runtime would report an error that we have dealt with to its next caller.
  void forget_error() const {
    if (GetLastError) GetLastError.status();
  }
};

// Tensors are freed until the process ends, so nothing that they need is ever destroyed.
inline Runtime& runtime = *new Runtime;
inline thread_local Index current_device = 0;

inline void fail(const std::string& function, int status) {
  const char* text = runtime.GetErrorString ? runtime.GetErrorString(status) : nullptr;
  runtime.forget_error();
  auto message =
      c10::str(function, " failed with error ", status, text ? ": " : "", text ? text : "");
#ifdef FLAGREG_HAS_ACCELERATOR_ERROR
  throw c10::AcceleratorError({__func__, __FILE__, __LINE__}, status, message);
#else
  TORCH_CHECK(false, message);
#endif
}

// A negative index stands for the current device.
inline Index checked(Index index) {
  TORCH_CHECK(index < runtime.devices, "there is no ", c10::Device(kDevice, index),
              ": the runtime has ", runtime.devices, runtime.devices == 1 ? " device" : " devices");
  return index < 0 ? current_device : index;
}

inline void set_device(Index index) {
  runtime.SetDevice(index = checked(index));
  current_device = index;
}

// Makes a device the runtime's current one for a scope. A new thread has not chosen any.
struct OnDevice {
  explicit OnDevice(Index index) : is_other(checked(index) != current_device) {
    runtime.SetDevice(checked(index));
  }
  ~OnDevice() {
    if (is_other) runtime.SetDevice.status(current_device);
  }

  const bool is_other;
};

inline void synchronize_device(Index index) {
  OnDevice on(index);
  runtime.DeviceSynchronize();
}

}  // namespace flagreg
