// The words for the options and roles of fp8.h, as flags and reports spell them.
#include <array>

#include "graphopt/patterns/fp8.h"

namespace graphopt {

std::string ToString(Fp8Options::Recipe recipe) {
  return std::array{"delayed", "current", "rowwise", "mxfp8",
                    "blockwise"}[static_cast<size_t>(recipe)];
}

std::string ToString(Fp8Options::Format format) {
  return std::array{"auto", "e4m3", "hybrid"}[static_cast<size_t>(format)];
}

std::string ToString(Fp8Options::AmaxAlgorithm algorithm) {
  return std::array{"max", "most_recent"}[static_cast<size_t>(algorithm)];
}

std::string ToString(Fp8Options::MxRounding rounding) {
  return std::array{"rceil", "floor"}[static_cast<size_t>(rounding)];
}

std::string ToString(Fp8Report::Role role) {
  return std::array{"forward", "input_gradient", "weight_gradient"}[static_cast<size_t>(role)];
}

}  // namespace graphopt
