// Symbolic sizes as PyTorch has them: SymPy expressions in types, and calls that compute them from
// the shapes of tensors where they are arguments.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "graphopt/ir/sizes.h"
#include "ir/src/formats/pt2/writer/json_text.h"
#include "ir/src/formats/pt2/writer/names.h"

namespace graphopt::pt2 {

// A size in a recorded type.
std::string SizeJson(int64_t size);
std::string RangeConstraintsJson(const std::vector<Symbol>& symbols);

// Each size is computed once.
class SizeCalls {
 public:
  explicit SizeCalls(Names& names) : names_(names) {}

  // From here on, sizes can be read from this tensor.
  void AddSource(const std::string& tensor, const Ints& shape);

  // What follows "as_sym_int", and "as_sym_bool" for whether a size is other than 0.
  std::string Integer(int64_t size);
  std::string Condition(int64_t size);

  // An argument that is the one element of a tensor, as a Python int or float.
  std::string Item(const std::string& tensor, bool is_float);

  // The nodes that the arguments given out since the last call need.
  std::vector<std::string> TakeCalls() { return std::exchange(calls_, {}); }
  const Members& integer_values() const { return integer_values_; }
  const Members& condition_values() const { return condition_values_; }
  const Members& float_values() const { return float_values_; }
  // An error if a symbol was needed that no source has.
  const absl::Status& status() const { return status_; }

 private:
  std::string Compute(int64_t size);
  std::string Solve(const Symbol& symbol, int64_t size);
  std::string Operand(int64_t size);
  void AddNode(std::string_view target, const Members& args, const std::string& name,
               std::string_view tag);
  std::string AddCall(std::string_view target, const Members& args, int64_t size, bool condition);
  std::string FloatCall(std::string_view target, const std::string& operand,
                        const std::string& number, const std::string& srepr);

  Names& names_;
  std::vector<int64_t> source_order_;
  std::map<int64_t, std::pair<std::string, int>> sources_;
  std::map<int64_t, std::string> integers_;
  std::map<int64_t, std::string> conditions_;
  std::vector<std::string> calls_;
  Members integer_values_;
  Members condition_values_;
  Members float_values_;
  absl::Status status_;
};

}  // namespace graphopt::pt2
