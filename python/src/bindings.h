// What the parts of graphopt._core share. The module is private: python/graphopt wraps it.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <exception>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "graphopt/ir/arg.h"
#include "ir/internal/support/status.h"

namespace graphopt::python {

namespace nb = nanobind;

// Runs a bound function without the GIL. It must touch no Python object.
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

// Becomes an exception of graphopt._errors on its way out of a bound function.
struct Failure : std::exception {
  explicit Failure(absl::Status failed) : status(std::move(failed)) {}
  absl::Status status;
};

inline void OrThrow(const absl::Status& status) {
  if (!status.ok()) throw Failure(status);
}

template <typename T>
T OrThrow(absl::StatusOr<T> result) {
  OrThrow(result.status());
  return *std::move(result);
}

// The value of an enum, up to `last`, that has this name.
template <typename Enum>
Enum Choose(std::string_view option, std::string_view word, Enum last) {
  std::vector<std::string> words;
  for (int i = 0; i <= static_cast<int>(last); ++i) {
    if (words.emplace_back(ToString(static_cast<Enum>(i))) == word) return static_cast<Enum>(i);
  }
  throw Failure(Invalid(option, ": expected one of ", Join(words), ", found '", word, "'"));
}

// Python names dtypes as PyTorch and NumPy do: "bfloat16".
DType DTypeNamed(const std::string& name);
std::string NameOf(DType dtype);
nb::tuple ToPython(const Ints& ints);
// Only for a constant.
nb::object ToPython(const Arg& arg);

void BindTensors(nb::module_& module);
void BindGraphs(nb::module_& module);
void BindRules(nb::module_& module);
void BindTracedRules(nb::module_& module);
void BindExecutables(nb::module_& module);
void BindAudits(nb::module_& module);

}  // namespace graphopt::python
