// Launches a kernel through CUDA's driver. Python finds the functions, so no CUDA header is needed.
#pragma once

#include <array>

#include "program.h"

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

// A kernel's parameters as bytes, and the places in them that take an address or a number.
struct PackedLaunch {
  static constexpr size_t kMostBytes = 4096;
  struct Address {
    size_t place, tensor;
    Slot offset;  // in bytes
    bool is_tensor_map;
  };
  struct Number {
    size_t place, size;
    Slot slot;
    bool is_float;
  };

  uintptr_t function;
  std::vector<Slot> grid;
  unsigned threads, shared_bytes;
  std::string bytes;
  std::vector<size_t> places;
  std::vector<Address> addresses;
  std::vector<Number> numbers;

  // Returns false if nothing was launched.
  bool run(const Driver& driver, const Tensors& tensors, Words registers,
           c10::DeviceIndex device) const {
    alignas(128) char own[kMostBytes];
    uint64_t x = registers[grid[0]], y = registers[grid[1]], z = registers[grid[2]];
    if (bytes.size() > sizeof own || (x | y | z) >> 31) return false;
    std::memcpy(own, bytes.data(), bytes.size());
    for (const auto& [place, tensor, offset, is_tensor_map] : addresses) {
      void* address = static_cast<char*>(tensors[tensor].data_ptr()) + registers[offset];
      if (!is_tensor_map) {
        std::memcpy(own + place, &address, sizeof address);
      } else if (driver.replace_address(own + place, address)) {
        return false;
      }
    }
    static_assert(std::endian::native == std::endian::little);
    for (const auto& [place, size, slot, is_float] : numbers) {
      int64_t word = registers[slot];
      if (is_float && size == 4) word = std::bit_cast<int32_t>(float(std::bit_cast<double>(word)));
      std::memcpy(own + place, &word, size);
    }
    c10::SmallVector<void*, 32> parameters;
    for (auto place : places) parameters.push_back(own + place);
    return !driver.launch(reinterpret_cast<void*>(function), x, y, z, threads, 1, 1, shared_bytes,
                          driver.stream(device), parameters.data(), nullptr);
  }
};

}  // namespace flagreg
