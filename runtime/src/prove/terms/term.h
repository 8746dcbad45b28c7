// The formulas that a proof is about. Equal terms are one object, and every function that makes a
// term gives it in a normal form, so most goals end as a comparison of two pointers.
#pragma once

#include <compare>
#include <cstdint>
#include <deque>
#include <set>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/container/inlined_vector.h"
#include "graphopt/ir/types.h"

namespace graphopt::prove {

enum class Sort : uint8_t {
  kBool,
  kInt,
  kReal,
  kDType,
  // What an element is in a proof about bits: an f64, an i64, or one of them once its dtype is
  // known.
  kFloat,
  kBits,
  kOpen,
};

// After each kind, its arguments. What `tag` holds is in brackets.
enum class Kind : uint8_t {
  kConstant,
  kVariable,  // [Role] for an element, its dtype. `number` tells variables apart
  kIndex,     // [its bit in `indices`] the extent. It is a coordinate from 0 up to that
  kBound,     // [level] the same, inside the kReduce that binds it
  kNot,
  kAnd,
  kIf,
  // polynomials.h
  kZero,
  kPositive,
  kSum,       // monomials, with coefficients as `weights`
  kProduct,   // atoms, with exponents as `weights`
  kWhole,     // a sum that stands as an atom, to be divided by
  kQuotient,  // rounded down, by a positive divisor
  kLarger,    // of two ranks
  kFunction,  // [Op] of real numbers
  // dtypes.h
  kTrait,  // [Trait]
  // elements.h
  kRead,    // the dtype and the coordinates. `number` is the tensor
  kOpaque,  // [Opaque] a function of which nothing is known
  kCast,    // two dtypes, of which one is open, and the value
  kApply,   // [Op] an open dtype and the operands. `number` is the op's variant
  // machine.h
  kRound,     // [DType]
  kToFloat,   // [DType] of a signed integer, or with `number` 1 of an unsigned one
  kTruncate,  // [DType]
  kWrap,      // [DType]
  kDecode,    // [DType] the float that has an integer's bits
  kMachine,   // [Op] in f64 or i64
  kCompare,   // [Comparison]
  // reductions.h
  kReduce,  // [Op] the body, and the kBound of each dim
};

enum class Role : uint8_t { kFree, kSize, kRank, kElement };

struct Node;

class Term {
 public:
  Term() = default;
  explicit Term(const Node* node) : node_(node) {}
  Term(int integer) : Term(int64_t{integer}) {}
  Term(int64_t integer);
  // An f64, or in a proof over the reals, a real number.
  Term(double value);

  const Node* operator->() const { return node_; }
  explicit operator bool() const { return node_ != nullptr; }
  // Whether they are the same term. Equal() makes the condition that they have the same value.
  bool operator==(const Term&) const = default;
  std::strong_ordering operator<=>(const Term& other) const;

  template <typename H>
  friend H AbslHashValue(H state, Term term) {
    return H::combine(std::move(state), term.node_);
  }

 private:
  const Node* node_ = nullptr;
};

using Terms = absl::InlinedVector<Term, 5>;
using TermMap = absl::flat_hash_map<Term, Term>;

// What a term depends on. Sizes include ranks, coordinates and choices.
enum Has : uint8_t { kSizes = 1, kDTypes = 2, kValues = 4, kBounds = 8, kAnything = 15 };

struct Node {
  Kind kind = Kind::kConstant;
  Sort sort = Sort::kBool;
  int tag = 0;
  Terms args = {};
  // Wide enough for every i64 and every f64.
  long double number = 0;
  std::vector<long double> weights = {};

  // Make() sets these.
  uint32_t id = 0;
  uint8_t has = 0;
  uint64_t indices = 0;  // the kIndex terms in it
  int height = 0;        // the highest level that a kReduce in it binds
  int size = 1;
  size_t hash = 0;

  bool is(Kind other) const { return kind == other; }
  bool is_constant() const { return kind == Kind::kConstant; }
  bool only_sizes() const { return (has & ~kBounds) == kSizes; }
};

inline std::strong_ordering Term::operator<=>(const Term& other) const {
  return node_->id <=> other.node_->id;
}

// A case of a proof ends by one of these exceptions, and prover.cc catches them all.
struct Stop {};
// No graph is like this, or the rule does not fire on it.
struct Impossible : Stop {};
// Go on with each of these facts in turn.
struct Split : Stop {
  explicit Split(Terms facts) : alternatives(std::move(facts)) {}
  Terms alternatives;
};
struct OutOfReach : Stop {
  explicit OutOfReach(std::string why) : reason(std::move(why)) {}
  std::string reason;
};
struct TooMuchWork {};

// How far a proof goes where it cannot cover everything, and which of those limits it has met.
struct Reach {
  int rank = 0;
  int items = 0;  // of a list of tensors
  bool met_lists = false;
  bool met_numbers = false;
  bool met_any_op = false;
  bool met_near_constants = false;
};

// Owns the terms of one proof. While it lives, it is the current one of its thread.
class Context {
 public:
  explicit Context(bool over_reals);
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;
  ~Context();

  // A number that is the same whenever the same place in a rule is reached in the same way.
  int Place(int parent, const void* where, int item = 0);

  const bool real;
  Reach reach;
  // Whether the pattern is being executed, whose lists may be cut off at `reach`.
  bool in_pattern = false;
  // What the current case knows: values of variables and of conditions. Make() applies it.
  const TermMap* known = nullptr;
  // Over the reals: what must hold for the terms that were made so far to be defined.
  Terms domain;
  int open_indices = 0;
  // Coefficients that agree to 14 digits are one of these.
  std::set<long double> coefficients;
  // For dtypes.cc: its constants, and its answers.
  std::vector<Term> dtypes;
  absl::flat_hash_map<Term, bool> satisfiable;

 private:
  friend class Term;
  friend Term Make(Node node);
  friend Term Bool(bool value);
  friend const std::vector<Term>& VariablesOf(Term term);

  struct ByContent {
    size_t operator()(const Node* node) const { return node->hash; }
    bool operator()(const Node* a, const Node* b) const;
  };

  std::deque<Node> nodes_;
  absl::flat_hash_set<const Node*, ByContent, ByContent> table_;
  std::vector<Term> common_;  // false, true, and the small integers from -1 on
  std::deque<std::vector<Term>> variables_;
  absl::flat_hash_map<std::tuple<int, const void*, int>, int> places_;
  int64_t work_ = 0;
};

Context& Current();

// Sets a variable for as long as it lives.
template <typename T>
class Scoped {
 public:
  Scoped(T& variable, std::type_identity_t<T> value)
      : variable_(variable), old_(std::exchange(variable, std::move(value))) {}
  Scoped(const Scoped&) = delete;
  Scoped& operator=(const Scoped&) = delete;
  ~Scoped() { variable_ = std::move(old_); }

 private:
  T& variable_;
  T old_;
};

// For a node that is already in normal form.
Term Make(Node node);

Term Bool(bool value);
Term Variable(Sort sort, int place, Role role = Role::kFree);
Term Not(Term a);
Term And(const Terms& all);
Term Or(const Terms& any);
Term If(Term condition, Term a, Term b);
// The conditions that make up an And().
Terms Conjuncts(Term condition);

// These take integers, reals, f64s and i64s. Equal() also takes conditions and dtypes.
Term operator+(Term a, Term b);
Term operator-(Term a, Term b);
Term operator-(Term a);
Term operator*(Term a, Term b);
Term operator/(Term a, Term b);
Term Equal(Term a, Term b);
Term Less(Term a, Term b);
inline Term AtMost(Term a, Term b) {
  return a->sort == Sort::kFloat || b->sort == Sort::kFloat ? Or({Less(a, b), Equal(a, b)})
                                                            : Not(Less(b, a));
}

// Its variables, indices and reads, in ascending order.
const std::vector<Term>& VariablesOf(Term term);
// Those of `facts` that share a variable with `seeds`, directly or through one another. Only
// variables that have one of `kinds` count.
Terms Related(const Terms& facts, const Terms& seeds, uint8_t kinds);

// rebuild.cc

// A term like `model` with other arguments, in normal form. Not for a kReduce.
Term Remake(Term model, const Terms& args);
Term Substitute(Term term, const TermMap& replacements);
// With what the current case knows.
Term Simplify(Term term);

}  // namespace graphopt::prove
