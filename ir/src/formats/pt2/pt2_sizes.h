// The symbolic sizes of a .pt2 file.
#pragma once

#include <functional>
#include <map>
#include <set>
#include <string>
#include <string_view>

#include "ir/internal/sizes/size_expr.h"
#include "ir/internal/support/json.h"

namespace graphopt {

class Pt2Sizes {
 public:
  // Finds each symbol's range, and its example in the sizes of the program's tensors.
  absl::Status Declare(const Json& program);

  // Takes {"as_int": n}, {"as_bool": b} or {"as_expr": ...}. Unimplemented if it is no integer
  // expression that we can compute exactly, or names a symbol outside `only`.
  absl::StatusOr<int64_t> Read(const Json& size, const std::set<Symbol>* only = nullptr) const;

  const SymbolScope& symbols() const { return symbols_; }

 private:
  SymbolScope symbols_;
  SymbolHolds holds_;
  // Most sizes of a file are the same few texts.
  mutable std::map<std::string, int64_t, std::less<>> known_;
};

}  // namespace graphopt
