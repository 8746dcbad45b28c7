// What a torch.export program has beside its calls: a signature, guards and Python's numbers. The
// reader of .pt2 files and that of live FX graphs both build on this.
#pragma once

#include <map>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "ir/internal/formats/pt2_convention.h"
#include "ir/internal/import/importer.h"
#include "ir/internal/sizes/size_expr.h"

namespace graphopt {

class ProgramImporter : public Importer {
 public:
  explicit ProgramImporter(Graph& graph) : Importer(graph), built_(graph) {}

  // Its device is spelled as PyTorch does: "cuda:0".
  ValueId DeclareTensor(RecordedTensor tensor);

  // `kind` is PyTorch's word, such as "user_input" or "buffer". For `storage`, see AddInput().
  absl::Status AddTensorInput(std::string_view kind, Input input, ValueId tensor,
                              const std::string& storage, bool requires_grad);
  absl::Status AddFixedInput(const std::string& name, const Arg& value);
  // What the model's Python assumed of the inputs. It comes after them all.
  absl::Status AddInputGuard(std::string_view text, const SymbolScope& symbols);

  // For a call of "_operator.add" or the like, that gives a number which is no size.
  absl::StatusOr<ValueId> AddNumber(const RecordedCall& call, std::string_view name, DType dtype);

  // `kind` is PyTorch's word, such as "user_output" or "buffer_mutation". `target` is the weight or
  // the input that a mutation or a gradient is for.
  absl::Status AddResult(std::string_view kind, const std::string& target, const Arg& arg);
  // Finishes the graph, and keeps the calling convention. Of that, `nesting` has what is no trait
  // of a tensor.
  absl::Status FinishProgram(Convention nesting);

 private:
  const Ints* ShapeAt(std::span<const std::string> path) const;

  Graph& built_;
  std::string device_ = "cpu";
  std::set<Symbol> input_symbols_;
  std::vector<Convention::InputTraits> input_traits_;
  std::vector<Convention::OutputTraits> output_traits_;
  std::vector<ValueId> input_tensors_;  // a default id for a fixed input
  // Positions among the inputs: by name, by target, and the first of each storage.
  std::map<std::string, int> user_inputs_;
  std::map<std::string, int> weights_;
  std::map<Purifier::TensorId, int> first_inputs_;
  // The input that each tensor is written to, and the first output of each storage.
  std::map<ValueId, int> written_to_;
  std::map<Purifier::TensorId, int> first_outputs_;
};

}  // namespace graphopt
