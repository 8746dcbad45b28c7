// What the functions that add nodes share.
#pragma once

#include <utility>

#include "graphopt/patterns/match.h"
#include "ir/internal/ops/ops.h"

namespace graphopt {

// These add no node if the tensor is already as wanted.
inline absl::StatusOr<Arg> AddReshape(Match& match, const Arg& tensor, const Ints& shape) {
  if (match.graph().type(tensor.value()).shape == shape) return tensor;
  return match.Add(IdOf(Op::kReshape), {tensor, shape});
}
inline absl::StatusOr<Arg> AddCast(Match& match, const Arg& tensor, DType dtype) {
  if (match.graph().type(tensor.value()).dtype == dtype) return tensor;
  return match.Add(IdOf(Op::kCast), {tensor, dtype});
}

// Keeps the first error, so that calls can be nested. From then on it adds nothing, and gives None.
class MatchWriter {
 public:
  explicit MatchWriter(Match& match) : match_(match) {}

  Arg operator()(Op op, Args args) { return (*this)(IdOf(op), std::move(args)); }
  Arg operator()(OpId op, Args args) {
    return status_.ok() ? Keep(match_.Add(op, std::move(args))) : Arg();
  }
  // As AddCast(), but it also takes None.
  Arg Cast(const Arg& tensor, DType dtype) {
    return status_.ok() && tensor.is_value() ? Keep(AddCast(match_, tensor, dtype)) : Arg();
  }

  const Graph& graph() const { return match_.graph(); }
  const absl::Status& status() const { return status_; }

 private:
  Arg Keep(absl::StatusOr<Arg> added) {
    status_ = added.status();
    return std::move(added).value_or(Arg());
  }

  Match& match_;
  absl::Status status_;
};

}  // namespace graphopt
