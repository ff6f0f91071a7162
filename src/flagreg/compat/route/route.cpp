// The compiled route: a kernel in front of each Python one, which remembers what that decided.
// It knows no policy. It needs -fno-access-control, because the dispatcher keeps its tables
// private.

#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>

#include "flags.h"
#include "table.h"
#include "trace.h"

namespace torch {
void translate_exception_to_python(const std::exception_ptr&);  // its header is slow to compile
}  // namespace torch

namespace flagreg {
namespace {

using namespace py::literals;
using SharedTrace = std::shared_ptr<const Trace>;

// The traces that serve many signatures of one family, the newest first. See replay/families.py.
struct Family {
  static constexpr size_t kMostTraces = 32;

  std::vector<SharedTrace> traces;
  mutable std::atomic<int64_t> hits = 0;
};

// What the routes of one activation share. Like them, it is never freed: a call may be in flight.
struct Decisions {
  Backend backend;
  size_t capacity;
  // Without a driver: they give the current device's index, and what `Driver::eager_stream` does.
  py::object current_device, eager_stream;

  // They are apart so that signatures which never repeat cannot push the traces out.
  Table<SharedTrace> traces;
  Table<bool> diverted;
  // By the signature's hash alone. A collision costs only time, and a list's signature is long.
  Table<bool> seen, left_to_python;
  Table<std::shared_ptr<const Family>> families;
  std::atomic<int64_t> pauses = 0, generation = 0, replays = 0, questions = 0;

  void clear() {
    ++generation;
    traces.clear();
    diverted.clear();
    seen.clear();
    left_to_python.clear();
    families.clear();
  }

  std::pair<c10::DeviceIndex, int64_t> device_and_stream(bool asks_stream) const {
    if (backend.driver && backend.type == c10::kCUDA) {
      auto index = c10::impl::getDeviceGuardImpl(backend.type)->getDevice().index();
      return {index, asks_stream ? backend.driver->eager_stream(index) : 0};
    }
    py::gil_scoped_acquire gil;
    auto index = current_device().cast<int>();
    return {index, asks_stream ? eager_stream(index).cast<int64_t>() : 0};
  }
};

// A call that has no decision, while its Python kernel runs.
struct Question {
  Decisions& decisions;
  const c10::OperatorHandle& op;
  c10::DispatchKey key;
  int64_t tag, generation;
  const Signature& signature;
  c10::DeviceIndex device;
  // What its replay raised, which `take` raises again.
  std::optional<py::error_already_set> error;
  bool is_taken = false;

  template <class Value>
  void answer(Table<Value> Decisions::* table, Words words, Value value) {
    if (generation != decisions.generation) return;
    (decisions.*table).put(words, std::move(value), decisions.capacity);
  }

  void add_to_family(SharedTrace trace) {
    if (!trace) return;
    auto grown = std::make_shared<Family>();
    if (auto old = decisions.families.find(signature.family())) {
      grown->traces = (*old)->traces;
      grown->hits = (*old)->hits.load();
    }
    grown->traces.insert(grown->traces.begin(), std::move(trace));
    if (grown->traces.size() > Family::kMostTraces) grown->traces.pop_back();
    answer<std::shared_ptr<const Family>>(&Decisions::families, signature.family(), grown);
  }
};

thread_local Question* question = nullptr;

c10::KernelFunction kernel_of(const c10::OperatorHandle& op, c10::DispatchKey key) {
  if (!op.hasComputedKernelForDispatchKey(key)) return {};
  return op.operatorDef_->op.lookup(c10::DispatchKeySet(key));
}

class Route {
 public:
  // Takes the op's present kernel as the previous one.
  Route(Decisions& decisions, c10::OperatorHandle op, c10::DispatchKey key, int64_t tag,
        bool asks_stream, std::vector<bool> has_numbers)
      : decisions_(decisions),
        op_(op),
        key_(key),
        tag_(tag),
        asks_stream_(asks_stream),
        has_numbers_(std::move(has_numbers)),
        previous_(kernel_of(op, key)) {}

  // Goes in front of the op's present kernel, which is Python's.
  void install(std::string owner) {
    struct : c10::WarningHandler {
      void process(const c10::Warning&) override {}
    } quiet;
    c10::WarningUtils::WarningHandlerGuard overriding(&quiet);
    python_ = kernel_of(op_, key_);
    auto kernel = c10::BoxedKernel::makeFromFunctor(std::make_unique<Forward>(*this));
    registration_ = c10::Dispatcher::singleton().registerImpl(
        op_.operator_name(), key_, c10::KernelFunction::makeFromBoxedKernel(std::move(kernel)),
        std::nullopt, nullptr, std::move(owner));
  }

  void remove() { registration_.reset(); }

 private:
  struct Forward final : c10::OperatorKernel {
    explicit Forward(const Route& route) : route(route) {}
    void operator()(const c10::OperatorHandle&, c10::DispatchKeySet keys, c10::Stack* stack) {
      route.run(keys, stack);
    }
    const Route& route;
  };

  void run(c10::DispatchKeySet keys, c10::Stack* stack) const {
    if (decisions_.pauses) return ask(nullptr, keys, stack);
    auto [device, stream] = decisions_.device_and_stream(asks_stream_);
    Signature call;
    call.add(reinterpret_cast<intptr_t>(this));
    call.add(keys.raw_repr());
    call.add(device);
    call.add(stream);
    for (auto word : flags(at::globalContext())) call.add(word);
    auto arguments = torch::jit::last(*stack, has_numbers_.size());
    if (!call.describe(arguments, has_numbers_)) return ask(nullptr, keys, stack);

    if (auto trace = decisions_.traces.find(call.whole())) {
      return replay(**trace, (*trace)->program.constants(), call, keys, stack);
    }
    if (auto family = decisions_.families.find(call.family())) {
      Registers registers;
      for (const auto& trace : (*family)->traces) {
        if (!trace->program.run(call.numbers(), registers)) continue;
        (*family)->hits.fetch_add(1, std::memory_order_relaxed);
        return trace->device ? replay(*trace, registers, call, keys, stack) : divert(keys, stack);
      }
    }
    if (decisions_.diverted.find(call.without_floats()) || decisions_.diverted.find(call.whole())) {
      return divert(keys, stack);
    }
    if (decisions_.left_to_python.find(hash(call.whole()))) return ask(nullptr, keys, stack);
    ++decisions_.questions;
    Question asked{decisions_, op_, key_, tag_, decisions_.generation, call, device};
    ask(&asked, keys, stack);
  }

  void divert(c10::DispatchKeySet keys, c10::Stack* stack) const {
    // See `Op.previous` for what a mode does to a kernel that is written in Python.
    if (c10::impl::TorchDispatchModeTLS::stack_len()) return ask(nullptr, keys, stack);
    previous_.callBoxed(op_, keys, stack);
  }

  // After an error, Python makes the call afresh. If an operand may have changed, it gets the error
  // in place of running the kernel, and decides whether to fall back.
  void replay(const Trace& trace, Words registers, const Signature& call, c10::DispatchKeySet keys,
              c10::Stack* stack) const {
    decisions_.replays.fetch_add(1, std::memory_order_relaxed);
    size_t done = 0;
    std::optional<py::error_already_set> error;
    try {
      return trace.replay(decisions_.backend, call, registers, has_numbers_.size(), *stack, done);
    } catch (const std::exception&) {
      if (done == trace.steps.size()) throw;
      py::gil_scoped_acquire gil;
      torch::translate_exception_to_python(std::current_exception());
      if (error.emplace().matches(PyExc_Exception) && done < trace.harmless) error.reset();
    }
    Question failed{decisions_, op_, key_, tag_, decisions_.generation, call, -1, error};
    ask(error ? &failed : nullptr, keys, stack);
  }

  void ask(Question* asked, c10::DispatchKeySet keys, c10::Stack* stack) const {
    struct Restore {
      Question* outer;
      ~Restore() { question = outer; }
    } restore{std::exchange(question, asked)};
    python_.callBoxed(op_, keys, stack);
  }

  Decisions& decisions_;
  c10::OperatorHandle op_;
  c10::DispatchKey key_;
  int64_t tag_;
  bool asks_stream_;
  std::vector<bool> has_numbers_;  // for each argument
  c10::KernelFunction previous_, python_;
  std::optional<c10::RegistrationHandleRAII> registration_;
};

c10::OperatorHandle find_op(const std::pair<std::string, std::string>& name) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(name.first.c_str(), name.second.c_str());
}

std::vector<Value> values(py::sequence objects, Program& program,
                          const std::vector<c10::Argument>& declared) {
  TORCH_CHECK(objects.size() == declared.size(), "a trace does not match its op's schema");
  std::vector<Value> found;
  for (const auto& each : declared)
    found.emplace_back(objects[found.size()], program, each.real_type(), each.N());
  return found;
}

Allocation allocation(py::handle step, Program& program) {
  auto dtype = torch::jit::toIValue(step.attr("dtype"), c10::ScalarTypeType::get(), {});
  return {Layout(step.attr("layout"), program), dtype.toScalarType()};
}

Call call(py::handle step, Program& program) {
  auto op = find_op(step.attr("op").attr("name").cast<std::pair<std::string, std::string>>());
  Call made{op, values(step.attr("arguments"), program, op.schema().arguments()), {}};
  for (auto result : step.attr("results")) {
    made.results.emplace_back();
    if (!result.is_none()) made.results.back() = allocation(result, program);
  }
  return made;
}

Launch launch(py::handle step, Program& program) {
  Launch made{step.attr("run"), {}};
  py::object packed = step.attr("packed");
  if (packed.is_none()) return made;
  auto field = [&](const char* name, auto& to) {
    to = packed.attr(name).cast<std::decay_t<decltype(to)>>();
  };
  auto& to = made.packed.emplace();
  field("function", to.function);
  field("threads", to.threads);
  field("shared_bytes", to.shared_bytes);
  field("data", to.bytes);
  field("places", to.places);
  to.grid = program.slots(packed.attr("grid"));
  for (auto each : packed.attr("addresses")) {
    auto [place, tensor, offset, is_map] =
        each.cast<std::tuple<size_t, size_t, py::object, bool>>();
    to.addresses.push_back({place, tensor, program.slot(offset), is_map});
  }
  for (auto each : packed.attr("numbers")) {
    auto [place, size, number] = each.cast<std::tuple<size_t, size_t, py::object>>();
    auto slot = program.slot(number);
    to.numbers.push_back({place, size, slot, program.is_float(slot)});
  }
  return made;
}

// Returns null for a trace that does not fit the call as this side sees it.
SharedTrace converted(py::handle source, const Question& asked) try {
  if (source.is_none()) return nullptr;
  Trace trace{Program(source.attr("program")), source.attr("device").cast<c10::Device>()};
  if (trace.device->index() != asked.device) return nullptr;
  if (source.attr("operands").cast<size_t>() != asked.signature.operands.size()) return nullptr;
  auto& program = trace.program;
  trace.harmless = source.attr("harmless").cast<size_t>();
  trace.results = values(source.attr("results"), program, asked.op.schema().returns());
  for (auto step : source.attr("steps")) {
    if (py::hasattr(step, "layout"))
      trace.steps.emplace_back(allocation(step, program));
    else if (py::hasattr(step, "tensor"))
      trace.steps.emplace_back(Held{step.attr("tensor").cast<at::Tensor>()});
    else if (py::hasattr(step, "released"))
      trace.steps.emplace_back(Release{step.attr("released").cast<size_t>()});
    else if (py::hasattr(step, "op"))
      trace.steps.emplace_back(call(step, program));
    else
      trace.steps.emplace_back(launch(step, program));
  }
  return {new Trace(std::move(trace)), [](const Trace* old) {
            py::gil_scoped_acquire gil;
            delete old;
          }};
} catch (const std::exception&) {
  return nullptr;
}

template <class T>
using Kept = py::class_<T, std::unique_ptr<T, py::nodelete>>;

}  // namespace

PYBIND11_MODULE(flagreg_route, module) {
  Kept<Route>(module, "Route", py::module_local())
      .def("install", &Route::install)
      .def("remove", &Route::remove);

  Kept<Decisions>(module, "Decisions", py::module_local())
      .def(py::init([](c10::Device device, size_t capacity, py::object current_device,
                       py::object eager_stream, std::optional<std::array<uintptr_t, 4>> driver) {
        auto* made = new Decisions{{device.type()}, capacity, current_device, eager_stream};
        static_assert(sizeof(Driver) == sizeof *driver);
        if (driver) std::memcpy(&made->backend.driver.emplace(), &*driver, sizeof(Driver));
        return made;
      }))
      .def("route",
           [](Decisions& self, std::pair<std::string, std::string> name, int key, int64_t tag,
              bool asks_stream, std::vector<bool> has_numbers) {
             return new Route(self, find_op(name), c10::DispatchKey(key), tag, asks_stream,
                              has_numbers);
           })
      .def("clear", &Decisions::clear)
      .def("pause", [](Decisions& self, int change) { self.pauses += change; })
      .def("set_launch_hooks",
           [](Decisions& self, bool any) { self.backend.has_launch_hooks = any; })
      .def("counts", [](const Decisions& self) {
        return py::dict("replays"_a = self.replays.load(), "questions"_a = self.questions.load(),
                        "traces"_a = self.traces.size(), "diverted"_a = self.diverted.size(),
                        "seen"_a = self.seen.size(), "families"_a = self.families.size());
      });

  // Python's side of a question. Only the caller to which `take` gave a bool may go on.
  module.def("take", [](int64_t tag) -> std::optional<bool> {
    if (!question || question->tag != tag || std::exchange(question->is_taken, true)) return {};
    if (question->error) throw *question->error;
    auto digest = hash(question->signature.whole());
    if (question->decisions.seen.find(digest)) return true;
    question->answer(&Decisions::seen, digest, true);
    return false;
  });
  module.def("family", [] {
    const auto& call = question->signature;
    auto known = question->decisions.families.find(call.family());
    py::list numbers;
    for (auto word : call.numbers()) {
      bool is_int = numbers.size() < call.ints();
      numbers.append(is_int ? py::cast(word) : py::cast(std::bit_cast<double>(word)));
    }
    int64_t hits = known ? (*known)->hits.load() : 0;
    return py::make_tuple(int(question->key), hash(call.family()), hits, numbers);
  });
  module.def("divert", [](bool for_any_float) {
    const auto& call = question->signature;
    auto words = for_any_float ? call.without_floats() : call.whole();
    question->answer(&Decisions::diverted, words, true);
  });
  module.def("keep", [](py::handle source) {
    auto words = question->signature.whole();
    if (auto trace = converted(source, *question)) {
      return question->answer(&Decisions::traces, words, trace);
    }
    question->answer(&Decisions::left_to_python, hash(words), true);
  });
  module.def("divert_family", [](py::handle guards) {
    question->add_to_family(std::make_shared<const Trace>(Trace{Program(guards)}));
  });
  module.def("keep_for_family",
             [](py::handle trace) { question->add_to_family(converted(trace, *question)); });
}

}  // namespace flagreg
