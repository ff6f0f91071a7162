// The C++ half of backports.py, which builds and loads it.
// It needs -fno-access-control, because the dispatcher keeps an op's table private.

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

namespace {

// A copy of the kernel that serves a key, which outlives that kernel's registration.
struct Handle {
  c10::OperatorHandle op;
  c10::DispatchKey key;
  c10::KernelFunction kernel;
  std::vector<c10::RegistrationHandleRAII> alias;
};

// Calls a kernel with its own op, which a backend's fallback looks at.
struct Forward final : c10::OperatorKernel {
  explicit Forward(const Handle& handle) : handle(handle) {}

  void operator()(const c10::OperatorHandle&, c10::DispatchKeySet keyset, c10::Stack* stack) {
    handle.kernel.callBoxed(handle.op, keyset, stack);
  }

  const Handle& handle;
};

// A device with one stream and no queue, whose module in Python does the rest.
struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return c10::kPrivateUse1; }
  c10::Device getDevice() const override { return {type(), 0}; }
  c10::Device exchangeDevice(c10::Device) const override { return getDevice(); }
  void setDevice(c10::Device) const override {}
  void uncheckedSetDevice(c10::Device) const noexcept override {}
  c10::DeviceIndex deviceCount() const noexcept override { return 1; }
  c10::Stream getStream(c10::Device device) const noexcept override {
    return c10::Stream(c10::Stream::DEFAULT, device);
  }
  c10::Stream getNewStream(c10::Device device, int) const override { return getStream(device); }
  c10::Stream exchangeStream(c10::Stream stream) const noexcept override { return stream; }
  void record(void**, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
};

struct Hooks final : at::PrivateUse1HooksInterface {
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
};

}  // namespace

extern "C" void flagreg_register_device() {
  c10::impl::DeviceGuardImplRegistrar(c10::kPrivateUse1, new Guard);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
}

// Returns null if nothing serves the key.
extern "C" Handle* flagreg_get(const char* name, const char* overload, int dispatch_key) {
  auto op = c10::Dispatcher::singleton().findSchemaOrThrow(name, overload);
  auto key = static_cast<c10::DispatchKey>(dispatch_key);
  if (!op.hasComputedKernelForDispatchKey(key)) {
    return nullptr;
  }
  return new Handle{op, key, op.operatorDef_->op.lookup(c10::DispatchKeySet(key)), {}};
}

// Defines an op with the same schema that runs the kernel, so that Python can call it.
extern "C" void flagreg_define(Handle* handle, const char* name) {
  auto& dispatcher = c10::Dispatcher::singleton();
  auto forward = c10::KernelFunction::makeFromBoxedKernel(
      c10::BoxedKernel::makeFromFunctor(std::make_unique<Forward>(*handle)));
  handle->alias.push_back(dispatcher.registerDef(handle->op.schema().cloneWithName(name, ""), name));
  handle->alias.push_back(dispatcher.registerImpl(
      {name, ""}, handle->key, std::move(forward), std::nullopt, nullptr, name));
}

extern "C" void flagreg_free(Handle* handle) {
  delete handle;
}

extern "C" void flagreg_swap_memory(c10::StorageImpl* storage, c10::StorageImpl* other) {
  size_t size = storage->nbytes();
  storage->set_nbytes(other->nbytes());
  other->set_nbytes(size);
  storage->set_data_ptr_noswap(other->set_data_ptr(storage->set_data_ptr({})));
}
