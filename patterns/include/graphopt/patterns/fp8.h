// Turning the linear layers of a graph into FP8 matmuls. docs/fp8.md has the formulas.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "graphopt/ir/graph.h"
#include "graphopt/patterns/optimize.h"

namespace graphopt {

struct Fp8Options {
  // Where a scale comes from: earlier steps if it still suits, the tensor, its row or column, its
  // block of 32, or its block of 128, which for a weight is a square.
  enum class Recipe : uint8_t { kDelayed, kCurrent, kRowwise, kMxfp8, kBlockwise };
  // kHybrid gives gradients e5m2. kAuto is kHybrid for one scale a tensor, and else kE4m3.
  enum class Format : uint8_t { kAuto, kE4m3, kHybrid };
  enum class AmaxAlgorithm : uint8_t { kMax, kMostRecent };
  enum class MxRounding : uint8_t { kRceil, kFloor };

  static constexpr Recipe kLastRecipe = Recipe::kBlockwise;
  static constexpr int kMaxMargin = 64;
  static constexpr int kMaxHistoryLength = 1 << 20;

  Recipe recipe = Recipe::kCurrent;
  Format format = Format::kAuto;
  // Globs over the names of layers. A glob that matches none is an error. A router is converted
  // only if a glob in `only` spells its own name.
  std::vector<std::string> only = {};
  std::vector<std::string> skip = {};
  // Globs over the names of inputs. What depends on these, or on tangent*, is a gradient.
  std::vector<std::string> gradient_inputs = {};

  // For kDelayed. A hint leaves room for the amax to grow by 2^margin, or by 8 if that is less.
  int margin = 0;
  int history_length = 1024;
  AmaxAlgorithm amax_algorithm = AmaxAlgorithm::kMax;

  // For kMxfp8.
  MxRounding mx_rounding = MxRounding::kRceil;

  // Whether the products that give the weights' gradients stay in the model's own dtype.
  bool keep_weight_gradients = false;
};

std::string ToString(Fp8Options::Recipe recipe);
std::string ToString(Fp8Options::Format format);
std::string ToString(Fp8Options::AmaxAlgorithm algorithm);
std::string ToString(Fp8Options::MxRounding rounding);

struct Fp8Report {
  enum class Role : uint8_t { kForward, kInputGradient, kWeightGradient };

  struct Product {
    std::string node;    // the name of its result
    std::string source;  // its source lines, if known
    std::string layer;   // empty if it belongs to none
    Role role = Role::kForward;
    // Of a converted one: its operands in FP8, and whether that took zeros to make up their sizes.
    TensorType a = {};
    TensorType b = {};
    bool padded = false;
    // Of a skipped one.
    std::string reason = {};
    // Of a converted one: how it departs from the recipe, if it does.
    std::string note = {};
  };

  // Every matrix product of the graph is in one of these.
  std::vector<Product> converted;
  std::vector<Product> skipped;
};

std::string ToString(Fp8Report::Role role);

// Changes what the graph computes, as a lossy rule does. The delayed recipe adds buffers named
// fp8.*, and their write-backs. Call Optimize() next, which fuses the casts. After an error the
// graph is as it was.
absl::StatusOr<Fp8Report> ConvertToFp8(Graph& graph, const Fp8Options& options);

// Replaces each FP8 cast of weights that no run writes by its data and scales, as constants, and
// removes the weights that this leaves unused. A graph with gradients keeps its parameters and
// buffers. Gives the number of weights that now have an FP8 copy.
absl::StatusOr<int64_t> StoreFp8Weights(Graph& graph, const ConstantEvaluator& evaluate);

}  // namespace graphopt
