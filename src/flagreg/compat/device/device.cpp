// A PrivateUse1 device over a vendor's runtime library: memory, streams, generators and views.
// It computes nothing. flagreg/runtime/ registers the copies and the fallback, in Python.

#include <ATen/Context.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/ops/resize_native.h>
#include <ATen/ops/set_native.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/csrc/utils/pybind.h>
#include <torch/library.h>

#include "autocast.h"
#include "generator.h"
#include "pool.h"

namespace flagreg {
namespace {

// Copies in order with the current stream. It returns once the host's memory may be used again,
// unless the copy is `non_blocking` and that memory is pinned.
void copy(void* to, const void* from, size_t bytes, int kind, Index index, bool non_blocking) {
  if (!bytes) return;
  OnDevice on(index);
  if (!(runtime.MemcpyAsync && runtime.has_streams())) {
    runtime.DeviceSynchronize();
    runtime.Memcpy(to, from, bytes, kind);
    return runtime.DeviceSynchronize();
  }
  auto stream = Streams::current(index);
  const void* on_host = kind == kToDevice ? from : kind == kToHost ? to : nullptr;
  bool may_return =
      !on_host || (non_blocking && runtime.has_pinning() && pinned.used_on(on_host, stream));
  runtime.MemcpyAsync(to, from, bytes, kind, Streams::handle(stream));
  if (!may_return) Streams::synchronize(stream);
}

constexpr int kWithin = 3;

c10::DataPtr allocated(Pool& pool, size_t bytes, c10::StreamId stream, c10::Device device) {
  if (!bytes) return {nullptr, device};
  auto* block = pool.take(bytes, stream);
  return {block->address, block, Pool::give_back, device};
}

c10::DataPtr allocated_on(Index index, size_t bytes) {
  return allocated(*pools[index], bytes, Streams::current(index).id(), {kDevice, index});
}

void record_stream(const c10::DataPtr& memory, c10::Stream stream) {
  if (memory.get_deleter() == Pool::give_back)
    pools[memory.device().index()]->used_on(memory.get(), stream);
}

std::pair<size_t, size_t> free_and_total(Index index) {
  OnDevice on(index);
  std::pair<size_t, size_t> found;
  runtime.MemGetInfo(&found.first, &found.second);
  return found;
}

void empty_cache() {
  for (Index index = 0; index < runtime.devices; ++index) pools[index]->empty_cache();
  pinned.empty_cache();
}

// The methods lack `override` where torch 2.7 has nothing for them to override.
#ifdef FLAGREG_HAS_DEVICE_ALLOCATOR
struct Allocator final : c10::DeviceAllocator {
  void emptyCache(c10::MempoolId_t) override { empty_cache(); }
#else
struct Allocator final : c10::Allocator {
#endif
  c10::DataPtr allocate(size_t bytes) override { return allocated_on(current_device, bytes); }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    copy(to, from, bytes, kWithin, current_device, false);
  }
  bool initialized() { return true; }
  void recordStream(const c10::DataPtr& memory, c10::Stream stream) {
    record_stream(memory, stream);
  }
  Stats getDeviceStats(Index index) { return pools[checked(index)]->stats(); }
  void resetAccumulatedStats(Index index) { pools[checked(index)]->reset_stats(false); }
  void resetPeakStats(Index index) { pools[checked(index)]->reset_stats(true); }
  std::pair<size_t, size_t> getMemoryInfo(Index index) { return free_and_total(index); }
};

struct PinnedAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override { return allocated(pinned, bytes, 0, c10::kCPU); }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
};

Allocator& allocator = *new Allocator;
PinnedAllocator& pinned_allocator = *new PinnedAllocator;
std::vector<at::Generator>& default_generators = *new std::vector<at::Generator>;

struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kDevice; }
  Index deviceCount() const noexcept override { return runtime.devices; }
  c10::Device getDevice() const override { return {kDevice, current_device}; }
  void setDevice(c10::Device device) const override { set_device(device.index()); }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    if (device.has_index() && device.index() != current_device) {
      runtime.SetDevice.status(current_device = device.index());
    }
  }
  c10::Device exchangeDevice(c10::Device device) const override {
    auto before = getDevice();
    if (device != before) setDevice(device);
    return before;
  }
  void synchronizeDevice(Index index) const override { synchronize_device(index); }

  c10::Stream getStream(c10::Device device) const noexcept override {
    return Streams::current(device.index());
  }
  c10::Stream getDefaultStream(c10::Device device) const override {
    return Streams::standard(device.index());
  }
  c10::Stream getNewStream(c10::Device device, int) const override {
    return Streams::next(device.index());
  }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool) const override {
    return Streams::next(device.index());
  }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    auto before = Streams::current(stream.device_index());
    Streams::make_current(stream);
    return before;
  }
  void* getStreamNativeHandle(c10::Stream stream) const { return Streams::handle(stream); }
  bool queryStream(const c10::Stream& stream) const override { return Streams::query(stream); }
  void synchronizeStream(const c10::Stream& stream) const override { Streams::synchronize(stream); }
  void recordDataPtrOnStream(const c10::DataPtr& memory, const c10::Stream& stream) const override {
    record_stream(memory, stream);
  }

  // An event that was never recorded is null.
  static Event& as_event(void* event) { return *static_cast<Event*>(event); }
  void record(void** event, const c10::Stream& stream, Index, c10::EventFlag) const override {
    if (!*event) *event = new Event(stream.device_index());
    as_event(*event).record(stream);
  }
  void destroyEvent(void* event, Index) const noexcept override {
    delete static_cast<Event*>(event);
  }
  void block(void* event, const c10::Stream& stream) const override {
    if (event) as_event(event).block(stream);
  }
  bool queryEvent(void* event) const override { return !event || as_event(event).query(); }
  void synchronizeEvent(void* event) const override {
    if (event) as_event(event).synchronize();
  }
  double elapsedTime(void* start, void* end, Index) const override {
    TORCH_CHECK(start && end, "both events must be recorded first");
    return as_event(start).milliseconds_until(as_event(end));
  }
};

void resize_storage(const c10::Storage& storage, size_t bytes) {
  TORCH_CHECK(storage.resizable(), "Trying to resize storage that is not resizable");
  auto index = storage.device().index();
  auto memory = allocated_on(index, bytes);
  copy(memory.get(), storage.data(), std::min(bytes, storage.nbytes()), kWithin, index, false);
  record_stream(storage.data_ptr(), Streams::current(index));
  storage.set_data_ptr_noswap(std::move(memory));
  storage.set_nbytes(bytes);
}

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const { return true; }
  bool isAvailable() const { return true; }
  bool hasPrimaryContext(Index) const override { return true; }
  Index deviceCount() const override { return runtime.devices; }
  Index getCurrentDevice() const override { return current_device; }
  void setCurrentDevice(Index index) const override { set_device(index); }
  Index exchangeDevice(Index index) const override {
    return Guard().exchangeDevice({kDevice, index}).index();
  }
  Index maybeExchangeDevice(Index index) const override { return exchangeDevice(index); }
  const at::Generator& getDefaultGenerator(Index index) const override {
    return default_generators[checked(index)];
  }
  at::Generator getNewGenerator(Index index) const override {
    return at::make_generator<Generator>(checked(index));
  }
  bool isPinnedPtr(const void* address) const override { return pinned.used_on(address, {}); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t bytes) const override {
    resize_storage(storage, bytes);
  }
};

using Sizes = c10::IntArrayRef;
template <class T>
using Maybe = std::optional<T>;
constexpr c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

c10::DeviceGuard guard_for(Maybe<c10::Layout> layout, Maybe<c10::Device> device, Maybe<bool> pin) {
  TORCH_CHECK(layout.value_or(c10::kStrided) == c10::kStrided,
              "this device has only strided tensors");
  TORCH_CHECK(!pin.value_or(false), "Only dense CPU tensors can be pinned");
  return c10::DeviceGuard({kDevice, checked(device ? device->index() : -1)});
}

at::Tensor empty(Sizes sizes, Maybe<c10::ScalarType> dtype, Maybe<c10::Layout> layout,
                 Maybe<c10::Device> device, Maybe<bool> pin, Maybe<c10::MemoryFormat> format) {
  auto guard = guard_for(layout, device, pin);
  return at::detail::empty_generic(sizes, &allocator, kKeys, c10::dtype_or_default(dtype), format);
}

at::Tensor empty_strided(Sizes sizes, Sizes strides, Maybe<c10::ScalarType> dtype,
                         Maybe<c10::Layout> layout, Maybe<c10::Device> device, Maybe<bool> pin) {
  auto guard = guard_for(layout, device, pin);
  return at::detail::empty_strided_generic(sizes, strides, &allocator, kKeys,
                                           c10::dtype_or_default(dtype));
}

// The CPU's kernels would grow a storage with the host's `memcpy`, so it is grown for them.
void make_room(const c10::Storage& storage, Sizes sizes, Sizes strides, size_t itemsize,
               int64_t offset) {
  at::detail::check_size_nonnegative(sizes);
  if (offset < 0 || storage.device_type() != kDevice || !c10::multiply_integers(sizes)) return;
  size_t bytes = strides.empty()
                     ? at::detail::computeStorageNbytesContiguous(sizes, itemsize, offset)
                     : at::detail::computeStorageNbytes(sizes, strides, itemsize, offset);
  if (bytes > storage.nbytes()) resize_storage(storage, bytes);
}

const at::Tensor& resize(const at::Tensor& self, Sizes sizes, Maybe<c10::MemoryFormat> format) {
  if (self.sizes() != sizes) {
    make_room(self.storage(), sizes, {}, self.itemsize(), self.storage_offset());
  }
  return at::native::resize_(self, sizes, format);
}

at::Tensor& set_part(at::Tensor& self, c10::Storage storage, int64_t offset, Sizes sizes,
                     Sizes strides) {
  make_room(storage, sizes, strides, self.itemsize(), offset);
  return at::native::set_storage_cpu_(self, std::move(storage), offset, sizes, strides);
}

at::Tensor& set_empty(at::Tensor& self) {
  return self.set_(empty({0}, self.scalar_type(), {}, self.device(), {}, {}).storage());
}

void as_on_cpu(const c10::OperatorHandle& op, c10::Stack* stack) {
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
}

// `views` are the ops whose CPU kernels only change sizes and strides.
void start(const Symbols& symbols, const std::vector<std::string>& views) {
  runtime.bind(symbols);
  runtime.devices = std::min(runtime.devices, kMostDevices - 1);
  for (Index index = 0; index < runtime.devices; ++index) {
    pools[index] = new Pool(index);
    default_generators.push_back(at::make_generator<Generator>(index));
    default_generators.back().seed();
  }
  c10::SetAllocator(kDevice, &allocator);
  c10::impl::DeviceGuardImplRegistrar(kDevice, new Guard);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  at::globalContext().lazyInitDevice(kDevice);

  auto& aten = *new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::PrivateUse1,
                                   __FILE__, __LINE__);
  aten.impl("empty.memory_format", TORCH_FN(empty));
  aten.impl("empty_strided", TORCH_FN(empty_strided));
  aten.impl("resize_", TORCH_FN(resize));
  aten.impl("set_", TORCH_FN(set_empty));
  aten.impl("set_.source_Storage", TORCH_FN(at::native::set_));
  aten.impl("set_.source_Storage_storage_offset", TORCH_FN(set_part));
  aten.impl("record_stream", [](at::Tensor& self, c10::Stream stream) {
    record_stream(self.storage().data_ptr(), stream);
  });
  for (const auto& name : views)
    aten.impl(name.c_str(), torch::CppFunction::makeFromBoxedFunction<as_on_cpu>());
  register_autocast();
}

// As `Driver::current_stream` in route/cuda.h.
int current_stream(int32_t index, void** handle) {
  *handle = Streams::handle(Streams::current(index));
  return 0;
}

}  // namespace
}  // namespace flagreg

PYBIND11_MODULE(flagreg_device, module) {
  using namespace flagreg;
  using Unlocked = py::call_guard<py::gil_scoped_release>;
  auto pointer = [](uintptr_t address) { return reinterpret_cast<void*>(address); };

  module.def("start", start);
  module.def("device_count", [] { return runtime.devices; });
  module.def("current_device", [] { return int(current_device); });
  module.def("set_device", [](int index) { set_device(std::min(index, kMostDevices - 1)); });
  module.def("synchronize", [](int index) { synchronize_device(index); }, Unlocked());
  module.def("default_generator", [](int index) { return Hooks().getDefaultGenerator(index); });
  module.def(
      "stream_handle",
      [](int index, Maybe<c10::StreamId> id) {
        auto stream = id ? c10::Stream(c10::Stream::UNSAFE, {kDevice, Index(index)}, *id)
                         : Streams::current(index);
        return reinterpret_cast<uintptr_t>(Streams::handle(stream));
      },
      py::arg("index"), py::arg("id") = py::none());
  module.attr("current_stream_address") = reinterpret_cast<uintptr_t>(&current_stream);

  module.def(
      "copy",
      [=](uintptr_t to, uintptr_t from, size_t bytes, int kind, int index, bool non_blocking) {
        copy(pointer(to), pointer(from), bytes, kind, index, non_blocking);
      },
      Unlocked());
  module.def(
      "zero",
      [=](uintptr_t address, size_t bytes, int index) {
        OnDevice on(index);
        runtime.DeviceSynchronize();  // `Memset` is on no stream
        runtime.Memset(pointer(address), 0, bytes);
        runtime.DeviceSynchronize();
      },
      Unlocked());

  module.def("empty_cache", empty_cache, Unlocked());
  module.def("free_and_total", [](int index) { return free_and_total(index); });
  module.def("reset_peaks", [](int index) { allocator.resetPeakStats(index); });
  module.def("memory_stats", [](int index) {
    auto stats = allocator.getDeviceStats(index);
    std::map<std::string, int64_t> found{{"num_ooms", stats.num_ooms},
                                         {"num_alloc_retries", stats.num_alloc_retries}};
    for (auto [name, stat] : {std::pair{"allocated_bytes", stats.allocated_bytes[0]},
                              {"reserved_bytes", stats.reserved_bytes[0]}}) {
      found[c10::str(name, ".all.current")] = stat.current;
      found[c10::str(name, ".all.peak")] = stat.peak;
    }
    return found;
  });
}
