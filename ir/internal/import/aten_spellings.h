// How the many ops that PyTorch records map onto the op table.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "graphopt/ir/op_table.h"
#include "ir/internal/core/views.h"

namespace graphopt {

// What PyTorch recorded of a tensor.
struct RecordedTensor {
  std::string name;
  DType dtype = DType::kF32;
  StridedView layout;  // over its storage
  std::string device;
  // If any of it is symbolic, the layout as recorded. `layout` is then that of the example.
  std::optional<StridedView> symbolic = {};

  const StridedView& general_layout() const { return symbolic ? *symbolic : layout; }
  TensorType type() const { return {dtype, general_layout().shape}; }
};

// A storage as an unknown op leaves it.
struct RecordedVersion {
  size_t operand = 0;   // of the op's node
  uint32_t tensor = 0;  // that the storage began as
  uint32_t storage = 0;
  std::string key;  // of its label, if the call names it
};

// A value in `arg` is an index into the importer's recorded tensors.
struct NamedArg {
  std::string name;
  Arg arg;
};

struct Spelling {
  enum class Aliasing : uint8_t {
    kNever,
    kAlways,
    kIfViewable,   // reshape copies only when no strides can express the result
    kIfUnchanged,  // contiguous and to return their operand when it already is what they want
    kIfDense,      // ravel copies whatever is not row-major
  };
  // Where the arguments come from.
  enum class Arguments : uint8_t {
    kAsGiven,
    kResultShape,  // the first operand, and the recorded shape
    kResultDType,  // as given, with the recorded dtype for 'dtype'
    kFill,         // a constant of the recorded type
    kPieces,       // each result is a slice of the first operand
    kListViews,    // each result is the same item of the first operand, in the recorded shape
  };

  OpId op = {};
  Arguments arguments = Arguments::kAsGiven;
  Aliasing aliasing = Aliasing::kNever;
  bool in_place = false;
  // Set before the recorded arguments, which may replace them.
  std::vector<NamedArg> implied = {};
  // For each recorded result, the op's result, or -1 for a workspace. Empty means in order.
  Ints results = {};
  // Whether a training batch norm writes its running statistics.
  bool writes_statistics = false;
  // Our parameter for a recorded argument, by name; an empty one drops the argument. Item N of a
  // list of floats is recorded as "name.N".
  std::vector<std::pair<std::string, std::string>> renamed = {};
  // A parameter that takes the recorded result's last `sized_dims` sizes, whatever was given.
  std::string sized_by_result = {};
  int sized_dims = 0;
  // Whether results that are vectors are cut to their recorded lengths.
  bool crops_vectors = false;
};

// Whether the target is torch.empty or one of its kin. The graph has zeros for their results.
inline bool GivesEmptyTensor(std::string_view target) {
  return target.starts_with("torch.ops.aten.empty") ||
         target.starts_with("torch.ops.aten.new_empty");
}

// For a name that we derive from a recorded one, so a built-in op comes before a user's.
OpId FindRecordedOp(const OpTable& ops, std::string_view name);
// A user's op of the very name that was recorded comes first.
std::optional<Spelling> FindSpelling(const OpTable& ops, std::string_view target);

// The parameter that takes an argument which PyTorch recorded under `name` at `position`.
// Gives nothing for an argument without meaning in a pure graph, and -1 for an unknown one.
std::optional<int> FindRecordedParam(const OpDef& def, std::string_view name, int position);

}  // namespace graphopt
