// Ops that are known by their PyTorch schema, such as a user's own kernels.
//
// Such an op is a pure function. Its results are its own tensors, and then the new version of each
// tensor that it writes. It dies when unused, but two calls never merge: it may be random without
// saying so.
//
// Its parameters are the schema's, and then `strides`, since a kernel may depend on layouts: those
// of each tensor operand and then of each own result, joined, or none if all are row-major. A
// parameter of a type that Arg lacks is a `str?`, which holds the argument's JSON as a .pt2 has it,
// or else the string that it is.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "graphopt/ir/graph.h"

namespace graphopt {

// A buffer for a declared op to write. Unlike zeros, it promises nothing of its elements.
inline constexpr std::string_view kEmptySchema =
    "graphopt::empty(SymInt[] size, ScalarType dtype) -> Tensor";

inline bool IsJsonArgument(std::string_view text) { return text.starts_with('{'); }

// It is the op's OpSpec::infer.
struct Declaration {
  std::string schema;
  std::string target;        // "acme.mix.default"
  std::vector<int> written;  // positions of parameters
  // Without it, each node needs its types to be given.
  std::function<absl::StatusOr<ResultTypes>(const Call&)> own_results = nullptr;

  // kOther is anything but new tensors: a number, an optional tensor, or an alias of an operand.
  enum class Result : uint8_t { kTensor, kTensors, kOther };
  std::vector<Result> results = {};
  std::vector<int> verbatim = {};  // positions of the parameters that hold JSON
  // Ranks wait for one another in it, so no rewrite moves it past another.
  bool collective = false;

  // Why a call cannot be read from a program or written to one, or nothing.
  std::string WhyNotCallable() const;
  // Whether the schema allows so many own results.
  bool Gives(size_t count) const;

  absl::StatusOr<ResultTypes> operator()(const Call& call) const;
  // The result types of a node: `given`, if that fits the call.
  absl::StatusOr<ResultTypes> Check(const Call& call, const ResultTypes& given) const;
};

// The op is named after its target, behind "torch." if a built-in op has that name.
absl::StatusOr<OpSpec> SpecOfSchema(std::string_view schema);

// Null for any other op.
inline const Declaration* DeclarationOf(const OpDef& def) {
  return def.infer.target<Declaration>();
}
const Declaration* DeclarationOf(const Graph& graph, NodeId node);

// For a name in the namespaces of PyTorch's collectives, such as "_c10d_functional.all_reduce".
bool NamesCollective(std::string_view target);
// Also for an unknown op that has such a name.
bool IsCollective(const Graph& graph, NodeId node);
// Whether the node is a graphopt.empty.
bool IsEmptyBuffer(const Graph& graph, NodeId node);
// Those that the graph's nodes call, each once. To store it, also those that its program calls.
std::vector<const Declaration*> DeclarationsIn(const Graph& graph, bool to_store);

// Gives the op of that name, which it adds to a copy of the table unless it is there.
absl::StatusOr<OpId> Declare(std::shared_ptr<const OpTable>& ops, const OpSpec& spec);
absl::StatusOr<OpId> Declare(Graph& graph, const OpSpec& spec);
// For an op as a stored graph has it.
absl::Status DeclareStored(Graph& graph, std::string_view schema, bool collective);

// Gives the graph a table that begins with the ops of `ops`, and goes on with the declared ops that
// only the graph has. The two tables may differ only in their declared ops.
absl::Status AdoptOps(Graph& graph, const std::shared_ptr<const OpTable>& ops);

}  // namespace graphopt
