// Gives an engine's inputs, results and state their names, and checks what the caller passes.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "graphopt/runtime/executable.h"
#include "runtime/internal/engine.h"

namespace graphopt {

// Checks the first values of carried inputs, and makes those inputs state in the graph's Interface.
absl::Status MarkCarriedInputs(Graph& graph, const TensorMap& carried);

// Its calls are those of Executable, for one shape of the inputs.
class Session {
 public:
  // `graph` is the lowered one. The engine for it must follow before any other call.
  explicit Session(const Graph& graph);
  absl::Status Start(std::unique_ptr<Engine> engine, const TensorMap& carried);

  absl::StatusOr<TensorMap> Run(const TensorMap& inputs, int64_t steps,
                                const Executable::StepCallback& after_step);
  absl::Status RunInto(const TensorMap& inputs, TensorMap& results,
                       std::optional<CudaStream> stream);
  absl::StatusOr<TensorMap> GetState();
  absl::Status SetState(const TensorMap& state);

  absl::StatusOr<BoundEngine> Bind(const TensorMap& inputs);
  std::vector<std::string> warnings() const;

 private:
  struct Slot {
    std::string name;
    size_t position;  // among the graph's inputs, or for a state among the results
    TensorType type;
  };

  absl::StatusOr<std::vector<Tensor>> InOrder(const TensorMap& inputs) const;

  size_t num_inputs_;
  std::vector<Slot> supplied_;
  std::vector<Slot> carried_;
  std::map<std::string, size_t> state_of_input_;
  // By result.
  std::vector<std::string> names_;
  std::vector<TensorType> types_;
  std::vector<bool> visible_;
  std::vector<bool> scalar_outputs_;
  std::unique_ptr<Engine> engine_;
};

}  // namespace graphopt
