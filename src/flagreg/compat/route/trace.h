// A trace of dispatch/replay/trace.py, in a form that is replayed without Python.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/ScalarOps.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty_strided.h>

#include <variant>

#include "cuda.h"

namespace torch::jit {
// The header that declares this would double the time of the build.
c10::IValue toIValue(py::handle object, const c10::TypePtr& type, std::optional<int32_t> length);
}  // namespace torch::jit

namespace flagreg {

// How to reach the device. With no driver, Python launches and the dispatcher allocates.
struct Backend {
  c10::DeviceType type;
  std::optional<Driver> driver;
  std::atomic<bool> has_launch_hooks = false;
};

// One replay, as far as it has come.
struct Frame {
  const Backend& backend;
  c10::Device device;
  const Program& program;
  Words registers;
  Tensors tensors;

  c10::DimVector operator[](const std::vector<Slot>& slots) const {
    c10::DimVector found;
    for (auto slot : slots) found.push_back(registers[slot]);
    return found;
  }
};

struct Layout {
  Layout(py::sequence source, Program& program)
      : sizes(program.slots(source[0])),
        strides(program.slots(source[1])),
        offset(program.slot(source[2])) {}

  std::vector<Slot> sizes, strides;
  Slot offset;
};

// An argument or a result: a constant, a register, a tensor or a view of it, or a list of these.
class Value {
 public:
  Value(py::handle object, Program& program, const c10::TypePtr& declared,
        std::optional<int32_t> length = {}) {
    auto type = declared;
    if (auto optional = type->cast<c10::OptionalType>()) type = optional->getElementType();
    auto list = type->cast<c10::ListType>();
    is_tensor_ = type->kind() == c10::TypeKind::TensorType;
    if (object.is_none()) {
      if (declared->kind() == c10::TypeKind::TensorType) constant_ = at::Tensor();
    } else if (Program::is_register(object)) {
      TORCH_CHECK(!list, "a number stands in the place of a list");
      slot_ = program.slot(object);
      TORCH_CHECK(program.is_float(*slot_) || type->kind() != c10::TypeKind::FloatType);
    } else if (is_tensor_ && py::hasattr(object, "view")) {
      tensor_ = object.attr("number").cast<size_t>();
      if (py::object view = object.attr("view"); !view.is_none()) view_.emplace(view, program);
    } else if (is_tensor_) {
      auto number = torch::jit::toIValue(object, c10::NumberType::get(), {});
      constant_ = at::native::wrapped_scalar_tensor(number.toScalar());
    } else if (list && (holds_tensors(*list) || holds_registers(object))) {
      TORCH_CHECK(!py::hasattr(object, "view"), "a tensor stands in the place of a list");
      item_type_ = list->getElementType();
      if (item_type_->kind() == c10::TypeKind::SymIntType) item_type_ = c10::IntType::get();
      for (auto item : object) items_.emplace_back(item, program, item_type_);
    } else {
      constant_ = torch::jit::toIValue(object, declared, length);
    }
  }

  c10::IValue of(const Frame& frame) const {
    if (tensor_) {
      const auto& tensor = frame.tensors[*tensor_];
      if (!view_) return tensor;
      return tensor.as_strided(frame[view_->sizes], frame[view_->strides],
                               frame.registers[view_->offset]);
    }
    if (slot_) {
      auto word = frame.registers[*slot_];
      auto number = frame.program.is_float(*slot_) ? at::Scalar(std::bit_cast<double>(word))
                                                   : at::Scalar(word);
      return is_tensor_ ? c10::IValue(at::native::wrapped_scalar_tensor(number)) : number;
    }
    if (!item_type_) return constant_;
    c10::impl::GenericList list(item_type_);
    for (const auto& item : items_) list.push_back(item.of(frame));
    return list;
  }

 private:
  static bool holds_tensors(const c10::ListType& list) {
    return list.getElementType()->isSubtypeOf(*c10::OptionalType::ofTensor());
  }

  static bool holds_registers(py::handle list) {
    return py::isinstance<py::iterable>(list) &&
           std::any_of(list.begin(), list.end(), Program::is_register);
  }

  c10::IValue constant_;
  bool is_tensor_;
  std::optional<Slot> slot_;
  std::optional<size_t> tensor_;
  std::optional<Layout> view_;
  c10::TypePtr item_type_;
  std::vector<Value> items_;
};

struct Allocation {
  Layout layout;
  c10::ScalarType dtype;

  at::Tensor make(const Frame& frame) const {
    auto sizes = frame[layout.sizes], strides = frame[layout.strides];
    if (!frame.backend.driver || !frame.device.is_cuda()) {
      return at::empty_strided(sizes, strides, c10::TensorOptions(frame.device).dtype(dtype));
    }
    return at::detail::empty_strided_generic(sizes, strides, c10::GetAllocator(c10::kCUDA),
                                             c10::DispatchKeySet(c10::DispatchKey::CUDA), dtype);
  }

  bool has_sizes(const at::Tensor& tensor, const Frame& frame) const {
    return tensor.sizes().equals(frame[layout.sizes]);
  }

  bool has_the_rest(const at::Tensor& tensor, const Frame& frame) const {
    return tensor.strides().equals(frame[layout.strides]) && !tensor.storage_offset() &&
           tensor.scalar_type() == dtype;
  }

  void run(Frame& frame) const { frame.tensors.push_back(make(frame)); }
};

struct Held {
  at::Tensor tensor;

  void run(Frame& frame) const { frame.tensors.push_back(tensor); }
};

struct Release {
  size_t number;

  void run(Frame& frame) const { frame.tensors[number].reset(); }
};

// A call to another op.
struct Call {
  c10::OperatorHandle op;
  std::vector<Value> arguments;
  // For each result, with lists flattened, what it was when traced if it is a new tensor.
  std::vector<std::optional<Allocation>> results;

  void run(Frame& frame) const {
    c10::Stack stack;
    stack.reserve(arguments.size());
    for (const auto& argument : arguments) stack.push_back(argument.of(frame));
    op.callBoxed(stack);
    size_t position = 0;
    auto keep = [&](const c10::IValue& result) {
      if (const auto& traced = results.at(position++)) {
        const auto& found = result.toTensor();
        TORCH_CHECK(traced->has_sizes(found, frame), op.operator_name(),
                    " gave another shape than when fast-launch traced it");
        bool is_same = traced->has_the_rest(found, frame);
        frame.tensors.push_back(is_same ? found : traced->make(frame).copy_(found));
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

  void run(Frame& frame) const {
    // After a failure, Triton's launcher starts this thread's context or raises the error.
    const auto& [backend, device, program, registers, tensors] = frame;
    bool is_direct = packed && backend.driver && !backend.has_launch_hooks;
    if (is_direct && packed->run(*backend.driver, tensors, registers, device.index())) return;
    py::gil_scoped_acquire gil;
    in_python(std::vector(tensors.begin(), tensors.end()), program.for_python(registers));
  }
};

// It holds Python objects, so it is destroyed under the GIL.
struct Trace {
  Program program;
  // With none, it stands for a call of the previous kernel.
  std::optional<c10::Device> device;
  std::vector<std::variant<Allocation, Held, Release, Call, Launch>> steps;
  size_t harmless;
  std::vector<Value> results;

  // Replaces a call's arguments, which are on top of the stack, with its results.
  // `done` counts the steps that have run.
  void replay(const Backend& backend, const Signature& call, Words registers, size_t arguments,
              c10::Stack& stack, size_t& done) const {
    // These had all run by the time that the tracer saw a call.
    c10::impl::ExcludeDispatchKeyGuard below(c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                             c10::autocast_dispatch_keyset);
    Frame frame{backend, *device, program, registers};
    for (const auto* operand : call.operands) frame.tensors.push_back(*operand);
    for (; done < steps.size(); ++done) {
      std::visit([&](const auto& each) { each.run(frame); }, steps[done]);
    }
    torch::jit::drop(stack, arguments);
    for (const auto& result : results) stack.push_back(result.of(frame));
  }
};

}  // namespace flagreg
