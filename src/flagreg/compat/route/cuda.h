// Launches a kernel through CUDA's driver. Python finds the functions, so no CUDA header is needed.
#pragma once

#include <array>

#include "signature.h"

namespace flagreg {

// Each returns 0 on success.
struct Driver {
  int (*current_stream)(int32_t device, void** stream);
  int (*is_capturing)(void* stream, int* status);
  int (*replace_address)(void* tensor_map, void* address);
  int (*launch)(void* function, unsigned x, unsigned y, unsigned z, unsigned threads, unsigned,
                unsigned, unsigned shared_bytes, void* stream, void** parameters, void** extra);

  void* stream(c10::DeviceIndex device) const {
    void* found;
    TORCH_CHECK(!current_stream(device, &found), "flagreg cannot get the current stream");
    return found;
  }

  // The current stream, or -1 while it is capturing.
  int64_t eager_stream(c10::DeviceIndex device) const {
    int status = 0;
    void* current = stream(device);
    is_capturing(current, &status);  // it fails in a thread that has not used the device
    return status ? -1 : reinterpret_cast<intptr_t>(current);
  }
};

// A kernel's parameters as bytes, and the places in them that take an address.
struct PackedLaunch {
  static constexpr size_t kMostBytes = 4096;
  // The place, the tensor's number, an offset in bytes, and whether the place is a tensor map.
  using Address = std::tuple<size_t, size_t, int64_t, bool>;

  uintptr_t function;
  std::array<unsigned, 3> grid;
  unsigned threads, shared_bytes;
  std::string bytes;
  std::vector<size_t> places;
  std::vector<Address> addresses;

  // Returns false if nothing was launched.
  bool run(const Driver& driver, const Tensors& tensors, c10::DeviceIndex device) const {
    alignas(128) char own[kMostBytes];
    if (bytes.size() > sizeof own) return false;
    std::memcpy(own, bytes.data(), bytes.size());
    for (const auto& [place, number, offset, is_map] : addresses) {
      void* address = static_cast<char*>(tensors[number].data_ptr()) + offset;
      if (!is_map) {
        std::memcpy(own + place, &address, sizeof address);
      } else if (driver.replace_address(own + place, address)) {
        return false;
      }
    }
    c10::SmallVector<void*, 32> parameters;
    for (auto place : places) parameters.push_back(own + place);
    return !driver.launch(reinterpret_cast<void*>(function), grid[0], grid[1], grid[2], threads, 1,
                          1, shared_bytes, driver.stream(device), parameters.data(), nullptr);
  }
};

}  // namespace flagreg
