// A call's signature: everything about it except its tensors' values.
#pragma once

#include <ATen/core/ivalue.h>
#include <c10/util/flat_hash_map.h>

#include <algorithm>
#include <cstring>

namespace flagreg {

using Words = c10::ArrayRef<int64_t>;
using Tensors = c10::SmallVector<at::Tensor, 8>;

// Gives equal keys the same number. It searches a few, and hashes the hundreds of a `_foreach_` op.
class Numbering {
 public:
  int64_t of(const void* key) {
    if (auto found = std::find(few_.begin(), few_.end(), key); found != few_.end()) {
      return found - few_.begin();
    }
    if (few_.size() < kFew) {
      few_.push_back(key);
      return few_.size() - 1;
    }
    if (!many_) many_.emplace(1024);
    return many_->emplace(key, kFew + many_->size()).first->second;
  }

 private:
  static constexpr size_t kFew = 16;
  c10::SmallVector<const void*, kFew> few_;
  std::optional<ska::flat_hash_map<const void*, int64_t>> many_;
};

// Its words are those of its family, and then the `numbers` of dispatch/signature.py.
class Signature {
 public:
  c10::SmallVector<const at::Tensor*, 8> operands;

  void add(int64_t word) { words_.push_back(word); }

  // Returns false if the words may not identify the call.
  bool describe(c10::ArrayRef<c10::IValue> arguments, const std::vector<bool>& has_numbers) {
    for (size_t at = 0; at < arguments.size(); ++at) {
      has_numbers_ = has_numbers[at];
      if (!describe(arguments[at])) return false;
    }
    words_.append(ints_.begin(), ints_.end());
    words_.append(floats_.begin(), floats_.end());
    return true;
  }

  Words whole() const { return words_; }
  Words without_floats() const { return whole().slice(0, words_.size() - floats_.size()); }
  Words family() const { return whole().slice(0, words_.size() - floats_.size() - ints_.size()); }
  Words numbers() const { return whole().slice(family().size()); }
  size_t ints() const { return ints_.size(); }

 private:
  enum Kind : int64_t { kNone, kBool, kInt, kFloat, kText, kDevice, kList, kNumber, kTensor };

  bool describe(const c10::IValue& value) {
    if (value.isTensor()) return describe(value.toTensor());
    if (value.isNone()) {
      add(kNone);
    } else if (value.isInt()) {
      add(kInt);
      has_numbers_ ? add_int(value.toInt()) : add(value.toInt());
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
    if (!is_plain(tensor)) return false;
    if (self->is_wrapped_number()) return describe_number(*self);
    const auto& storage = self->unsafe_storage();
    const void* address = self->data();
    words_.append({kTensor, int64_t(self->key_set().raw_repr()), int64_t(tensor.scalar_type()),
                   self->device().index(), self->requires_grad(), self->dim(),
                   address ? int64_t(reinterpret_cast<uintptr_t>(storage.data()) % 16) : -1,
                   // AMD's backend uses 32-bit offsets into a storage that is smaller than this.
                   storage.nbytes() >= size_t(1) << 31, tensors_.of(self), addresses_.of(address),
                   storages_.of(storage.unsafeGetStorageImpl())});
    for (auto size : self->sizes()) add_int(size);
    for (auto stride : self->strides()) add_int(stride);
    ints_.push_back(self->storage_offset());
    operands.push_back(&tensor);
    return true;
  }

  // The 2 of `x + 2`, which Python sees as a number.
  bool describe_number(const c10::TensorImpl& number) {
    add(kNumber);
    auto read = [&](auto zero) { return *static_cast<const decltype(zero)*>(number.data()); };
    switch (c10::typeMetaToScalarType(number.dtype())) {
      case c10::kDouble: return describe(c10::IValue(read(0.0)));
      case c10::kLong: return describe(c10::IValue(read(int64_t(0))));
      case c10::kBool: return describe(c10::IValue(read(false)));
      default: return false;
    }
  }

  // Kernels treat 0 and 1 apart, so each makes another family.
  void add_int(int64_t value) {
    add(std::min<uint64_t>(value, 2));
    ints_.push_back(value);
  }

  // By its bits. As a number, 0.0 equals -0.0, and NaN equals nothing.
  void add_float(double value) {
    add(kFloat);
    std::memcpy(&floats_.emplace_back(), &value, sizeof value);
  }

  // Whether it is strided memory and no more: no subclass, transform's wrapper or dual number.
  static bool is_plain(const at::Tensor& tensor) {
    using Key = c10::DispatchKey;
    static auto usual =  // torch 2.7 cannot read a const one
        c10::DispatchKeySet({Key::Dense, Key::AutogradFunctionality, Key::ADInplaceOrView,
                             Key::Conjugate, Key::Negative}) |
        c10::autocast_dispatch_keyset;
    const auto* self = tensor.unsafeGetTensorImpl();
    return !(self->key_set().raw_repr() & ~(usual.raw_repr() | c10::full_backend_mask)) &&
           self->has_storage() && !self->has_symbolic_sizes_strides() &&
           !(self->autograd_meta() && tensor._fw_grad(0).defined());
  }

  c10::SmallVector<int64_t, 160> words_;
  c10::SmallVector<int64_t, 48> ints_;
  c10::SmallVector<int64_t, 4> floats_;
  Numbering tensors_, addresses_, storages_;
  bool has_numbers_;
};

}  // namespace flagreg
