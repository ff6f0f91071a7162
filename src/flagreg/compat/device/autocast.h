// CUDA's autocast policy and its cache of weights, from PyTorch's own lists of ops.
#pragma once

#include <ATen/autocast_mode.h>

namespace flagreg {

inline at::Tensor refuse_to_autocast(const at::Tensor&, const at::Tensor&,
                                     const std::optional<at::Tensor>&, int64_t) {
  TORCH_CHECK(false,
              "binary_cross_entropy is unsafe to autocast; use binary_cross_entropy_with_logits");
}

// PyTorch's macros expect these namespaces, and a library named `m`.
inline void register_autocast() {
  using namespace at;
  using namespace at::autocast;
  constexpr auto key = c10::DispatchKey::AutocastPrivateUse1;
  (new torch::Library(torch::Library::IMPL, "_", key, __FILE__, __LINE__))
      ->fallback(torch::CppFunction::makeFallthrough());
  auto& m = *new torch::Library(torch::Library::IMPL, "aten", key, __FILE__, __LINE__);
#define LOWER(...) KERNEL_PRIVATEUSEONE(__VA_ARGS__, lower_precision_fp)
#define FLOAT32(...) KERNEL_PRIVATEUSEONE(__VA_ARGS__, fp32)
#define FLOAT32_RESULT(...) KERNEL_PRIVATEUSEONE(__VA_ARGS__, fp32_set_opt_dtype)
#define WIDEST(...) KERNEL_PRIVATEUSEONE(__VA_ARGS__, promote)
  AT_FORALL_LOWER_PRECISION_FP(LOWER)
  AT_FORALL_FP32(FLOAT32)
  AT_FORALL_FP32_SET_OPT_DTYPE(FLOAT32_RESULT)
  AT_FORALL_PROMOTE(WIDEST)
  AT_FORALL_DIFFERENT_REDISPATCH_SIGNATURE(KERNEL_DIFFERENT_REDISPATCH_SIGNATURE_PRIVATEUSEONE)
  m.impl("binary_cross_entropy", TORCH_FN(refuse_to_autocast));
}

}  // namespace flagreg
