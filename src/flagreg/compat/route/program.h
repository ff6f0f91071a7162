// A program of compat/symbolic/program.py. A register holds an integer, or a float's bits.
#pragma once

#include <torch/csrc/utils/pybind.h>

#include <bit>
#include <cmath>

#include "signature.h"

namespace flagreg {

using Registers = c10::SmallVector<int64_t, 512>;
// A register's place. Every number of a trace has one, constants too.
using Slot = uint32_t;

class Program {
 public:
  explicit Program(py::handle source) {
    for (auto value : source.attr("registers")) constant(value);
    shared_ = registers_.size();
    auto names = py::make_tuple("eq", "same", "ne", "lt", "le", "feq", "fne", "flt", "fle", "add",
                                "sub", "mul", "floordiv", "mod", "or_", "fadd", "fsub", "fmul",
                                "ftruediv", "float", "floor");
    for (auto each : source.attr("instructions")) {
      auto [name, left, right, result] = each.cast<std::tuple<py::str, Slot, Slot, Slot>>();
      instructions_.push_back({Code(names.attr("index")(name).cast<int>()), left, right, result});
    }
  }

  static bool is_register(py::handle number) {
    return !PyLong_Check(number.ptr()) && py::hasattr(number, "at");
  }

  // Takes a number or a `Register`.
  Slot slot(py::handle number) {
    return is_register(number) ? number.attr("at").cast<Slot>() : constant(number);
  }

  std::vector<Slot> slots(py::handle numbers) {
    std::vector<Slot> found;
    for (auto number : numbers) found.push_back(slot(number));
    return found;
  }

  bool is_float(Slot slot) const { return is_float_[slot]; }

  // What the registers hold for an exact trace, which has no instructions.
  Words constants() const { return registers_; }

  // Returns false if a guard fails.
  bool run(Words numbers, Registers& registers) const {
    registers.assign(numbers.begin(), numbers.end());
    registers.append(registers_.begin() + numbers.size(), registers_.end());
    for (const auto& [code, left, right, result] : instructions_) {
      if (!step(code, registers[left], registers[right], registers[result])) return false;
    }
    return true;
  }

  py::list for_python(Words registers) const {
    py::list found;
    for (size_t at = 0; at < shared_; ++at) {
      auto word = registers[at];
      found.append(is_float(at) ? py::cast(std::bit_cast<double>(word)) : py::cast(word));
    }
    return found;
  }

 private:
  // In the order of `names`.
  enum Code {
    kEq, kSame, kNe, kLt, kLe, kFloatEq, kFloatNe, kFloatLt, kFloatLe, kAdd, kSub, kMul, kFloorDiv,
    kMod, kOr, kFloatAdd, kFloatSub, kFloatMul, kFloatDiv, kToFloat, kFloor
  };
  struct Instruction {
    Code code;
    Slot left, right, result;
  };

  Slot constant(py::handle number) {
    is_float_.push_back(PyFloat_Check(number.ptr()));
    registers_.push_back(is_float_.back() ? std::bit_cast<int64_t>(number.cast<double>())
                                          : number.cast<int64_t>());
    return registers_.size() - 1;
  }

  // As Python would do it. A result that no register can hold fails, as a guard does.
  static bool step(Code code, int64_t a, int64_t b, int64_t& result) {
    auto x = std::bit_cast<double>(a), y = std::bit_cast<double>(b);
    auto give = [&](double value) {
      result = std::bit_cast<int64_t>(value);
      return std::isfinite(value);
    };
    switch (code) {
      case kEq:
      case kSame: return a == b;
      case kNe: return a != b;
      case kLt: return a < b;
      case kLe: return a <= b;
      case kFloatEq: return x == y;
      case kFloatNe: return x != y;
      case kFloatLt: return x < y;
      case kFloatLe: return x <= y;
      case kAdd: return !__builtin_add_overflow(a, b, &result);
      case kSub: return !__builtin_sub_overflow(a, b, &result);
      case kMul: return !__builtin_mul_overflow(a, b, &result);
      case kFloorDiv:
      case kMod: {
        if (b == 0 || (a == INT64_MIN && b == -1)) return false;
        bool is_rounded_up = a % b != 0 && (a < 0) != (b < 0);
        result = code == kMod ? a % b + is_rounded_up * b : a / b - is_rounded_up;
        return true;
      }
      case kOr: result = a | b; return true;
      case kFloatAdd: return give(x + y);
      case kFloatSub: return give(x - y);
      case kFloatMul: return give(x * y);
      case kFloatDiv: return give(x / y);
      case kToFloat: return give(double(a));
      case kFloor:
        if (!(x >= -0x1p63 && x < 0x1p63)) return false;
        result = int64_t(std::floor(x));
        return true;
    }
    return false;
  }

  std::vector<int64_t> registers_;
  size_t shared_;  // how many of them Python knows
  std::vector<bool> is_float_;
  std::vector<Instruction> instructions_;
};

}  // namespace flagreg
