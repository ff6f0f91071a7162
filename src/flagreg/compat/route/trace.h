// A trace of dispatch/replay/trace.py, in a form that is replayed without Python.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/ScalarOps.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty_strided.h>
#include <torch/csrc/utils/pybind.h>

#include <variant>

#include "cuda.h"

namespace torch::jit {
// The header that declares this would double the time of the build.
c10::IValue toIValue(py::handle object, const c10::TypePtr& type, std::optional<int32_t> length);
}  // namespace torch::jit

namespace flagreg {

// Sizes, strides and a storage offset.
using Layout = std::tuple<std::vector<int64_t>, std::vector<int64_t>, int64_t>;

// One of a call's tensors, or a view of it.
struct Use {
  size_t number;
  std::optional<Layout> view;

  at::Tensor of(const Tensors& tensors) const {
    if (!view) return tensors[number];
    const auto& [sizes, strides, offset] = *view;
    return tensors[number].as_strided(sizes, strides, offset);
  }
};

// An argument or a result: a constant, a tensor, or a list of these.
class Value {
 public:
  Value(py::handle object, const c10::TypePtr& declared, std::optional<int32_t> length = {}) {
    auto type = declared;
    if (auto optional = type->cast<c10::OptionalType>()) type = optional->getElementType();
    auto list = type->cast<c10::ListType>();
    if (object.is_none()) {
      if (declared->kind() == c10::TypeKind::TensorType) constant_ = at::Tensor();
    } else if (type->kind() == c10::TypeKind::TensorType && py::hasattr(object, "view")) {
      use_ = {object.attr("number").cast<size_t>(),
              object.attr("view").cast<decltype(Use::view)>()};
    } else if (type->kind() == c10::TypeKind::TensorType) {
      auto number = torch::jit::toIValue(object, c10::NumberType::get(), {});
      constant_ = at::native::wrapped_scalar_tensor(number.toScalar());
    } else if (list && holds_tensors(*list)) {
      TORCH_CHECK(!py::hasattr(object, "view"), "a tensor stands in the place of a list");
      item_type_ = list->getElementType();
      for (auto item : object) items_.emplace_back(item, item_type_);
    } else {
      constant_ = torch::jit::toIValue(object, declared, length);
    }
  }

  c10::IValue of(const Tensors& tensors) const {
    if (use_) return use_->of(tensors);
    if (!item_type_) return constant_;
    c10::impl::GenericList list(item_type_);
    for (const auto& item : items_) list.push_back(item.of(tensors));
    return list;
  }

 private:
  static bool holds_tensors(const c10::ListType& list) {
    return list.getElementType()->isSubtypeOf(*c10::OptionalType::ofTensor());
  }

  c10::IValue constant_;
  std::optional<Use> use_;
  c10::TypePtr item_type_;
  std::vector<Value> items_;
};

// How to reach the device. With no driver, Python launches and the dispatcher allocates.
struct Backend {
  c10::DeviceType type;
  std::optional<Driver> driver;
  std::atomic<bool> has_launch_hooks = false;
};

struct Allocation {
  Layout layout;
  c10::ScalarType dtype;

  at::Tensor make(const Backend& backend, c10::Device device) const {
    const auto& [sizes, strides, offset] = layout;
    auto options = c10::TensorOptions(device).dtype(dtype);
    if (!backend.driver || !device.is_cuda()) return at::empty_strided(sizes, strides, options);
    return at::detail::empty_strided_generic(sizes, strides, c10::GetAllocator(device.type()),
                                             c10::DispatchKeySet(c10::DispatchKey::CUDA), dtype);
  }

  bool describes(const at::Tensor& tensor) const {
    const auto& [sizes, strides, offset] = layout;
    return tensor.sizes() == sizes && tensor.strides() == strides &&
           tensor.storage_offset() == offset && tensor.scalar_type() == dtype;
  }

  void run(const Backend& backend, c10::Device device, Tensors& tensors) const {
    tensors.push_back(make(backend, device));
  }
};

struct Held {
  at::Tensor tensor;

  void run(const Backend&, c10::Device, Tensors& tensors) const { tensors.push_back(tensor); }
};

// A call to another op.
struct Call {
  c10::OperatorHandle op;
  std::vector<Value> arguments;
  // For each result, with lists flattened, what it was when traced if it is a new tensor.
  std::vector<std::optional<Allocation>> results;

  void run(const Backend& backend, c10::Device device, Tensors& tensors) const {
    c10::Stack stack;
    stack.reserve(arguments.size());
    for (const auto& argument : arguments) stack.push_back(argument.of(tensors));
    op.callBoxed(stack);
    size_t position = 0;
    auto keep = [&](const c10::IValue& result) {
      if (const auto& traced = results.at(position++)) {
        const auto& found = result.toTensor();
        TORCH_CHECK(found.sizes() == std::get<0>(traced->layout), op.operator_name(),
                    " gave another shape than when fast-launch traced it");
        tensors.push_back(traced->describes(found) ? found
                                                   : traced->make(backend, device).copy_(found));
      }
    };
    for (const auto& result : stack) {
      for (const auto& item : result.isList() ? result.toListRef() : c10::ArrayRef(result))
        keep(item);
    }
  }
};

struct Launch {
  py::object in_python;
  std::optional<PackedLaunch> packed;

  void run(const Backend& backend, c10::Device device, Tensors& tensors) const {
    // After a failure, Triton's launcher starts this thread's context or raises the error.
    bool is_direct = packed && backend.driver && !backend.has_launch_hooks;
    if (is_direct && packed->run(*backend.driver, tensors, device.index())) return;
    py::gil_scoped_acquire gil;
    in_python(std::vector(tensors.begin(), tensors.end()));
  }
};

// It holds Python objects, so it is destroyed under the GIL.
struct Trace {
  c10::Device device;
  size_t operands;
  std::vector<std::variant<Allocation, Held, Call, Launch>> steps;
  size_t harmless;
  std::vector<Value> results;

  // Replaces a call's arguments, which are on top of the stack, with its results. `done` counts steps.
  void replay(const Backend& backend, const Signature& call, size_t arguments, c10::Stack& stack,
              size_t& done) const {
    // These had all run by the time that the tracer saw a call.
    c10::impl::ExcludeDispatchKeyGuard below(c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                             c10::autocast_dispatch_keyset);
    Tensors tensors;
    for (const auto* operand : call.operands) tensors.push_back(*operand);
    for (; done < steps.size(); ++done) {
      std::visit([&](const auto& each) { each.run(backend, device, tensors); }, steps[done]);
    }
    torch::jit::drop(stack, arguments);
    for (const auto& result : results) stack.push_back(result.of(tensors));
  }
};

}  // namespace flagreg
