#include "patterns/src/engine/typing.h"

#include "ir/internal/ops/signature.h"
#include "patterns/src/engine/evaluator.h"
#include "patterns/src/engine/folder.h"

namespace graphopt {
namespace {

// Each operand is an input of a graph of its own, so that nothing but its type can matter.
class BareCall final : public FoldingMatch {
 public:
  absl::StatusOr<ValueId> AddOperand(const TensorType& type) {
    return graph_.AddInput(Cat(graph_.inputs().size()), type);
  }

  const Graph& graph() const override { return graph_; }
  const Arg& operator[](std::string_view /*name*/) const override { return none_; }
  std::span<const NodeId> nodes() const override { return {}; }
  bool DependsOn(ValueId value, ValueId source) const override { return value == source; }
  bool explaining() const override { return false; }
  void Explain(std::string /*reason*/) const override {}
  absl::StatusOr<Arg> Add(OpId /*op*/, Args /*args*/) override {
    return Invalid("a type cannot add nodes");
  }
  Folder& folder() const override { return folder_; }

 private:
  Graph graph_;
  Arg none_;
  ConstantEvaluator no_evaluator_;
  mutable Folder folder_{graph_, no_evaluator_, false};
};

}  // namespace

absl::StatusOr<ResultTypes> Typing::operator()(const Call& call) const {
  BareCall bare;
  std::vector<Arg> frame(num_slots);
  for (int i = 0; i + 1 < call.size(); ++i) {
    GO_ASSIGN_OR_RETURN(frame[i], MapValues(call[i], [&](ValueId value) {
                          return bare.AddOperand(call.graph().type(value));
                        }));
  }
  Evaluator evaluator(bare);
  evaluator.symbolic = true;
  for (const Statement& check : checks) {
    if (!check.slots.empty()) {
      GO_RETURN_IF_ERROR(evaluator.Let(check, frame));
      continue;
    }
    GO_ASSIGN_OR_RETURN(const bool holds, At(evaluator.Test(check.expr, frame), check.text));
    if (!holds)
      return Invalid(check.reason.empty() ? evaluator.WhyFalse(check.expr, frame) : check.reason);
  }
  ResultTypes types;
  for (size_t i = 0; i < parts.size(); i += 2) {
    GO_ASSIGN_OR_RETURN(const Arg dtype, evaluator.Evaluate(parts[i], frame));
    GO_ASSIGN_OR_RETURN(const Arg shape, evaluator.Evaluate(parts[i + 1], frame));
    if (dtype.kind() != Arg::Kind::kDType || shape.kind() != Arg::Kind::kInts)
      return Invalid("expected a dtype and a shape after 'gives', found ", dtype, " and ", shape);
    types.push_back({dtype.dtype(), shape.ints()});
  }
  return types;
}

}  // namespace graphopt
