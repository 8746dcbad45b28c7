// Patterns and replacements written as C++ functions.
#pragma once

#include <concepts>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "graphopt/ir/arg.h"

namespace graphopt {

// A constant, a named unknown, or an op applied to terms. Using one term twice means one node.
class Term {
 public:
  template <typename T>
    requires std::convertible_to<T, Arg>
  Term(T constant) : Term(Kind::kConstant, ToString(Arg(std::move(constant))), {}) {}

  static Term Named(std::string name) { return {Kind::kName, std::move(name), {}}; }
  // Arguments are in schema order. Those left out take their defaults.
  static Term Call(std::string op, std::vector<Term> args) {
    return {Kind::kCall, std::move(op), std::move(args)};
  }
  // The value of a Tensor[] parameter.
  static Term List(std::vector<Term> items) { return {Kind::kList, "", std::move(items)}; }
  // One result of a call that has several.
  Term operator[](int result) const { return {Kind::kResult, std::to_string(result), {*this}}; }

 private:
  friend class TermPrinter;
  enum class Kind : uint8_t { kConstant, kName, kCall, kList, kResult };
  struct Parts {
    Kind kind;
    std::string text;
    std::vector<Term> children;
  };

  Term(Kind kind, std::string text, std::vector<Term> children)
      : parts_(std::make_shared<const Parts>(Parts{kind, std::move(text), std::move(children)})) {}

  std::shared_ptr<const Parts> parts_;
};

// The roots of a pattern, or their replacements.
using Terms = std::vector<Term>;

}  // namespace graphopt
