// torch's global flags, which a kernel's Python may read.
#pragma once

#include <ATen/Context.h>
#include <c10/core/DefaultDtype.h>
#include <c10/core/GradMode.h>

namespace flagreg {

// The settings of `fp32_precision`. A template, since their type differs between releases.
template <class Settings>
uint64_t precisions(const Settings& settings, uint64_t word) {
  for (const auto& [name, setting] : settings) {
    if constexpr (requires { uint64_t(setting); }) {
      word = word << 3 | uint64_t(setting);
    } else if constexpr (requires { setting.c_str(); }) {
      word = word * 31 + std::hash<std::string>()(setting);
    } else {
      word = precisions(setting, word);
    }
  }
  return word;
}

// It reads the fields, because some getters raise once a program has used `fp32_precision`.
template <class Context>
std::array<int64_t, 2> flags(const Context& torch) {
  int64_t word = int64_t(c10::get_default_dtype_as_scalartype());
  for (int flag : std::initializer_list<int>{
           c10::GradMode::is_enabled(), torch._deterministic_algorithms,
           torch._deterministic_algorithms_warn_only,
           torch._deterministic_fill_uninitialized_memory, int(torch.allow_fp16_reduction_cublas),
           int(torch.allow_bf16_reduction_cublas), torch.allow_fp16_accumulation_cublas,
           torch.enabled_cudnn, torch.deterministic_cudnn, torch.enabled_flashSDP,
           torch.enabled_mem_efficientSDP, torch.enabled_mathSDP, torch.enabled_cudnnSDP,
           torch.enabled_overrideable, torch.allow_fp16_bf16_reduction_mathSDP,
           int(torch.float32_matmul_precision), torch.allow_tf32_cudnn}) {
    word = word << 2 | flag;
  }
  if constexpr (requires { torch.fp32_precision; }) {
    return {word, int64_t(precisions(torch.fp32_precision, 0))};
  }
  return {word, 0};
}

}  // namespace flagreg
