// A plan: the launches, library calls and host steps of one run, and the memory that they use.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "graphopt/ir/graph.h"
#include "graphopt/runtime/executable.h"
#include "runtime/src/plan/work.h"

namespace graphopt {

struct Step {
  Work work;
  // The plan's buffer for each of the work's own, and then those that its Selection asks for.
  std::vector<int> buffers;
  std::vector<int> written;
  std::string description;
  std::string fallback = {};
  std::string kind = {};  // as in PlanSummary, or empty for a step that is not listed there
  Traffic traffic = {};
  Launcher start = {};
  size_t launches = 1;  // among which its work is shared
};

struct Buffer {
  enum class Kind : uint8_t {
    kSupplied,   // an input that comes with each run
    kWeight,     // an input with data that no run writes
    kState,      // an input that runs write
    kResult,     // a tensor that the host gets, as an output or as an operand of its own step
    kGiven,      // a result of a host step
    kConstant,   // computed during setup
    kTemporary,  // lives for a part of a run
    kScratch,    // a temporary that must have kBufferAlignment
    kZeroed,     // for Selection::zeroed_bytes, and kept with the plan
    kInPlace,    // a new state that is written straight over the old
    kUnused,
  };

  Kind kind = Kind::kTemporary;
  int64_t size_bytes = 0;
  // For the first three kinds and kInPlace. Buffer number i belongs to input number i.
  int input = -1;
  // The buffer in whose memory it lies, and where. Without one, it is a block of its own.
  int block = -1;
  int64_t offset = 0;
  // Whether a host step sees it, so that it must be a kResult unless it is an input's memory.
  bool handed = false;

  bool IsTemporary() const { return kind == Kind::kTemporary || kind == Kind::kScratch; }
};

struct Plan {
  struct Result {
    int buffer;
    TensorType type;
  };
  // The blocks that a run gives back to its host, and then those that it asks for.
  struct Exchange {
    std::vector<int> released;
    std::vector<int> acquired;
  };

  std::vector<Buffer> buffers;
  std::vector<Step> setup;
  std::vector<Step> steps;
  std::vector<Result> results;  // in the order of the graph's Interface
  // One before each step, and one after the last.
  std::vector<Exchange> exchanges;
  // The first step that writes an input, or the number of steps. The verdict comes before it, and
  // so does every allocation but those for host steps.
  size_t first_write = 0;
  int64_t peak_bytes = 0;
  std::vector<std::string> refused;  // as in PlanSummary
};

struct PlanOptions {
  // Whether the host's allocator is quick, and shared with other work. Large buffers are then
  // blocks of their own, held only while needed, and each output is a tensor of its own. Otherwise
  // the temporaries lie in one block, which the host keeps from run to run.
  bool borrows = false;
  // By host step: whether it may keep or alias its operands, which must then be as outputs are.
  std::vector<bool> keeping_calls = {};
  // False if so many plans are expected that none should hold constants that no weight goes into.
  bool keeps_patterns = true;
  // False if a weight must be read where it lies, although no run writes it.
  bool packs_weights = true;
};

// For each node that stands in for one that a library refused: what was done, and why.
using Fallbacks = std::map<NodeId, std::string>;

// Whether a plan can be made for a node, given that it is left after lowering.
bool IsCoreOp(const Graph& graph, NodeId node);

// `graph` holds only core ops and host steps. Its checks, and the large ops that the target cannot
// do, are first rewritten in it. The plan's launchers need Backend::Prepare().
absl::StatusOr<Plan> MakePlan(Graph& graph, Target& target, const PlanOptions& options = {});

// Fills in all but the device.
PlanSummary Summarize(const Plan& plan);

}  // namespace graphopt
