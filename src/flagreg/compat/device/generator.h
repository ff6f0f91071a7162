// A generator with the state of CUDA's: a seed and an offset. Kernels derive their draws from it.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/core/Generator.h>

#include <cstring>

#include "runtime.h"

namespace flagreg {

struct Generator final : c10::GeneratorImpl {
  explicit Generator(Index index)
      : GeneratorImpl({kDevice, index}, c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)) {}

  void set_current_seed(uint64_t seed) override { state = {seed, 0}; }
  uint64_t current_seed() const override { return state.seed; }
  void set_offset(uint64_t offset) override { state.offset = offset; }
  uint64_t get_offset() const override { return state.offset; }

  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom(true));
    return state.seed;
  }

  void set_state(const c10::TensorImpl& bytes) override {
    at::detail::check_rng_state(bytes);
    TORCH_CHECK(bytes.numel() == sizeof state,
                "this generator's state is 16 bytes: a seed and an offset");
    std::memcpy(&state, bytes.data(), sizeof state);
  }

  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    auto bytes = at::detail::empty_cpu({sizeof state}, c10::kByte);
    std::memcpy(bytes.data_ptr(), &state, sizeof state);
    return bytes.getIntrusivePtr();
  }

  Generator* clone_impl() const override {
    auto* clone = new Generator(device().index());
    clone->state = state;
    return clone;
  }

  struct {
    uint64_t seed, offset;
  } state{c10::default_rng_seed_val, 0};
};

}  // namespace flagreg
