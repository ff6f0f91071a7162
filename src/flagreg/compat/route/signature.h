// A call's signature: everything about it except its tensors' values.
#pragma once

#include <ATen/core/ivalue.h>

#include <algorithm>
#include <cstring>

namespace flagreg {

using Words = c10::ArrayRef<int64_t>;
using Tensors = c10::SmallVector<at::Tensor, 8>;

class Signature {
 public:
  // Each is compared with those before it, so a longer list is left to Python.
  static constexpr size_t kMostOperands = 64;

  c10::SmallVector<const at::Tensor*, 8> operands;

  void add(int64_t word) { words_.push_back(word); }

  // Returns false if the words may not identify the call.
  bool describe(c10::ArrayRef<c10::IValue> arguments) {
    for (const auto& argument : arguments) {
      if (!describe(argument)) return false;
    }
    words_.append(floats_.begin(), floats_.end());
    return true;
  }

  Words whole() const { return words_; }
  Words without_floats() const { return whole().slice(0, words_.size() - floats_.size()); }

 private:
  enum Kind : int64_t { kNone, kBool, kInt, kFloat, kText, kDevice, kList, kNumber, kTensor };

  bool describe(const c10::IValue& value) {
    if (value.isTensor()) return describe(value.toTensor());
    if (value.isNone()) {
      add(kNone);
    } else if (value.isInt()) {
      words_.append({kInt, value.toInt()});
    } else if (value.isBool()) {
      words_.append({kBool, value.toBool()});
    } else if (value.isDouble()) {
      add_float(value.toDouble());
    } else if (value.isDevice()) {
      words_.append({kDevice, int64_t(value.toDevice().type()), value.toDevice().index()});
    } else if (value.isString()) {
      const auto& text = value.toStringRef();
      words_.append({kText, int64_t(text.size())});
      words_.append(text.begin(), text.end());
    } else if (value.isList()) {
      auto items = value.toListRef();
      words_.append({kList, int64_t(items.size())});
      return std::all_of(items.begin(), items.end(), [&](auto& item) { return describe(item); });
    } else {
      return false;
    }
    return true;
  }

  bool describe(const at::Tensor& tensor) {
    if (!tensor.defined()) return describe(c10::IValue());
    const auto* self = tensor.unsafeGetTensorImpl();
    if (!is_plain(tensor) || operands.size() == kMostOperands) return false;
    if (self->is_wrapped_number()) return describe_number(*self);
    auto address = address_of(*self);
    words_.append({kTensor, int64_t(self->key_set().raw_repr()), int64_t(tensor.scalar_type()),
                   self->device().index(), self->requires_grad(), self->dim(),
                   self->storage_offset(), address ? int64_t(address % 16) : -1,
                   // AMD's backend uses 32-bit offsets into a storage that is smaller than this.
                   self->unsafe_storage().nbytes() >= size_t(1) << 31});
    words_.append(self->sizes().begin(), self->sizes().end());
    words_.append(self->strides().begin(), self->strides().end());
    for (const auto* earlier : operands) {
      const auto* other = earlier->unsafeGetTensorImpl();
      add((other == self) | (address_of(*other) == address) << 1 |
          other->unsafe_storage().is_alias_of(self->unsafe_storage()) << 2);
    }
    operands.push_back(&tensor);
    return true;
  }

  // The 2 of `x + 2`, which Python sees as a number.
  bool describe_number(const c10::TensorImpl& number) {
    add(kNumber);
    auto read = [&](auto zero) { return *static_cast<const decltype(zero)*>(number.data()); };
    switch (number.dtype().toScalarType()) {
      case c10::kDouble: return describe(c10::IValue(read(0.0)));
      case c10::kLong: return describe(c10::IValue(read(int64_t(0))));
      case c10::kBool: return describe(c10::IValue(read(false)));
      default: return false;
    }
  }

  // By its bits. As a number, 0.0 equals -0.0, and NaN equals nothing.
  void add_float(double value) {
    add(kFloat);
    std::memcpy(&floats_.emplace_back(), &value, sizeof value);
  }

  static uintptr_t address_of(const c10::TensorImpl& tensor) {
    return reinterpret_cast<uintptr_t>(tensor.data());
  }

  // Whether it is strided memory and no more: no subclass, transform's wrapper or dual number.
  static bool is_plain(const at::Tensor& tensor) {
    using Key = c10::DispatchKey;
    static const auto usual =
        c10::DispatchKeySet({Key::Dense, Key::AutogradFunctionality, Key::ADInplaceOrView,
                             Key::Conjugate, Key::Negative}) |
        c10::autocast_dispatch_keyset;
    const auto* self = tensor.unsafeGetTensorImpl();
    return !(self->key_set().raw_repr() & ~(usual.raw_repr() | c10::full_backend_mask)) &&
           self->has_storage() && !self->has_symbolic_sizes_strides() &&
           !(self->autograd_meta() && tensor._fw_grad(0).defined());
  }

  c10::SmallVector<int64_t, 96> words_;
  c10::SmallVector<int64_t, 4> floats_;
};

}  // namespace flagreg
