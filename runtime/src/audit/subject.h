// A graph under audit, with what each recipe would make of its products.
#pragma once

#include <array>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "patterns/internal/fp8_products.h"
#include "runtime/src/audit/excerpt.h"

namespace graphopt::audit {

inline constexpr size_t kNumRecipes = static_cast<size_t>(Fp8Options::kLastRecipe) + 1;
// Stands for no recipe, where one is given by its number.
inline constexpr size_t kPlain = kNumRecipes;

class Subject {
 public:
  struct Product {
    ValueId result;
    Fp8Report::Product entry;
    std::array<std::string, 2> parts;
    std::vector<ValueId> operands = {};
  };

  static absl::StatusOr<Subject> Make(const Graph& graph, const Fp8Options& options,
                                      const Fp8Host* host, const std::vector<ValueId>& known);

  // Those that some recipe converts.
  const std::vector<Product>& products() const { return products_; }
  // Why, for each layer that the recipe of the options leaves out in whole or in part.
  const std::map<std::string, std::string>& left_out() const { return left_out_; }

  // Its results are the product as it is, and under the recipe. Nothing if that leaves it.
  absl::StatusOr<std::optional<Excerpt>> ToMeasure(const Product& product, size_t recipe,
                                                   const SizeBindings& sizes) const;
  // These products with their casts, and nothing else.
  absl::StatusOr<Excerpt> ToTime(const std::vector<ValueId>& products, size_t recipe,
                                 const SizeBindings& sizes) const;
  // All but the unknown ops, with these layers converted.
  absl::StatusOr<Excerpt> Whole(const std::set<std::string>& layers, size_t recipe,
                                const SizeBindings& sizes) const;

 private:
  // The graph with the FP8 products beside its own. Its values have their ids.
  struct Version {
    Graph graph;
    std::map<ValueId, ValueId> replacements = {};
  };

  absl::Status AddRecipe(const Fp8Options& options, const Fp8Host* host, bool is_asked);
  ValueTest EndsAround(const std::vector<ValueId>& products) const;
  bool IsConstant(ValueId input) const;

  Graph graph_;
  std::vector<bool> known_;  // by value
  std::vector<Product> products_;
  std::map<std::string, std::string> left_out_;
  // By recipe. A hint changes the time of a cast, and hardly its values, so only these have any.
  std::vector<Version> timed_;
  std::vector<Version> measured_;
};

}  // namespace graphopt::audit
