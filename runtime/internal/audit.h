// Whether FP8 is safe and worth it in a model, and where not. docs/audit.md defines each figure.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "graphopt/ir/sizes.h"
#include "graphopt/runtime/executable.h"
#include "patterns/internal/fp8_products.h"

namespace graphopt {

class JsonWriter;

// Rounding alone gives normally distributed values an error of 0.04, or 0.06 with e5m2.
inline constexpr double kUsualAuditTolerance = 0.15;

struct AuditOptions {
  // Its recipe is the one that was asked for. The others are tried with its other fields.
  Fp8Options fp8 = {};
  RunOptions run = {};
  // Whether a GPU's grouped products are PyTorch's kernels, as under torch.compile.
  bool host_multiplies_groups = false;
};

// What is kept for each recipe has the order of Fp8Options::Recipe. Times are predictions.
struct Audit {
  struct Operand {
    std::string part;  // "input", "weight" or "grad"
    // Shares of its values that are not zero.
    double underflow = 0;
    double saturated = 0;
  };
  struct Outcome {
    // Absent if the recipe leaves the product as it is, or if it never had a finite result.
    std::optional<double> error = {};
    double norm_error = 0;
    std::array<Operand, 2> operands = {};
    double seconds = 0;
  };
  struct Product {
    Fp8Report::Role role = Fp8Report::Role::kForward;
    std::string source;
    double plain_seconds = 0;
    std::vector<Outcome> outcomes = {};
  };
  struct Layer {
    std::string name;
    std::vector<Product> products = {};
    double plain_seconds = 0;
    std::vector<double> seconds = {};

    // Of its worst product.
    double Error(size_t recipe) const;
  };
  struct NonFinite {
    std::string tensor;
    std::string source;
    std::string holds;  // "nan", "inf" or "-inf"
    int64_t call = 0;   // from 1
  };
  struct Advice {
    size_t recipe = 0;
    std::vector<std::string> inaccurate = {};
    std::vector<std::string> too_small = {};
    double seconds = 0;
    // If not, `skip` leaves out only the inaccurate layers, for whoever wants FP8 all the same.
    bool gains = false;
    std::vector<std::string> skip = {};  // globs
  };

  std::vector<std::string> recipes;
  size_t asked = 0;
  double tolerance = 0;
  int64_t calls = 0;  // of the code that ran most often
  std::vector<Layer> layers;
  std::map<std::string, std::string> left_out;  // why, by layer
  std::optional<NonFinite> non_finite;
  // Of all calls: without FP8, and with every layer converted.
  double plain_seconds = 0;
  std::vector<double> seconds;
  Advice advice;
  std::vector<std::string> notes;
  // The advice as the user is to paste it, which the caller spells.
  std::string options;
};

// Of a tensor of floats in one run. Both bounds are NaN if it holds one.
struct TensorRange {
  std::string name;
  std::string source;
  double least = 0;
  double most = 0;
  bool is_input = false;
  // The earlier ranges of its operands, by position, and the numbers among its op's arguments.
  std::vector<size_t> operands = {};
  std::vector<double> numbers = {};
};

// Gathers an audit from a host that runs the unconverted graphs, and shows it their tensors.
class Auditor {
 public:
  struct Probe {
    ValueId result;                 // of a product
    std::vector<ValueId> operands;  // what Measure() takes
  };

  Auditor(const Registry& registry, AuditOptions options);
  Auditor(const Auditor&) = delete;
  Auditor& operator=(const Auditor&) = delete;
  ~Auditor();

  // Gives the graph's number. A host can show only the `known` values, and the inputs.
  absl::StatusOr<int> AddGraph(const Graph& graph, const Fp8Host* host = nullptr,
                               const std::vector<ValueId>& known = {});
  std::vector<Probe> probes(int graph) const;
  // As the graph names them, also those that are left out.
  std::vector<std::string> layers(int graph) const;
  // One graph may run with the weights of several modules. Gives the number of such an instance.
  int AddInstance(int graph);

  // `number` counts from 1, also over the calls that another graph of the same code served.
  void CountCall(int instance, const SizeBindings& sizes, int64_t number);
  absl::Status Measure(int instance, size_t probe, const SizeBindings& sizes,
                       const std::vector<Tensor>& operands);
  // In the order in which they were computed.
  void NoteRanges(int instance, const std::vector<TensorRange>& ranges);

  // Of the instances in `names`, which may give their layers other names. Layers of one name are
  // one.
  using Names = std::map<int, std::map<std::string, std::string>>;
  absl::StatusOr<Audit> Finish(const Names& names, double tolerance);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

// Runs a graph of plain sizes `steps` times, each from the state that the last one left.
absl::StatusOr<Audit> AuditGraph(const Graph& graph, const Registry& registry,
                                 const TensorMap& inputs, int64_t steps, double tolerance,
                                 const AuditOptions& options);

// Its last line is the options.
std::string ToString(const Audit& audit);
void WriteAuditJson(const Audit& audit, JsonWriter& json);

}  // namespace graphopt
