// The program that a graph was read from: its calls in order, and what they do to its tensors.
#pragma once

#include <deque>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "ir/internal/formats/pt2_convention.h"
#include "ir/src/formats/pt2/pt2_reading.h"

namespace graphopt::pt2 {

struct Original {
  struct Block;
  struct Call : Pt2Reading::Call {
    JsonValue* json = nullptr;
    std::string target = {};
    int64_t time = 0;
    std::vector<uint32_t> operands = {};
    std::vector<uint32_t> results = {};
    const Block* block = nullptr;
    Block* body = nullptr;  // of no_grad or autocast
    // Whether it is a known op that does nothing but give its results and update statistics.
    bool is_plain = false;
    // It would be plain, but that it computes its result in place, as `scores += mask` does.
    bool is_plain_in_place = false;
    // It is a dropout that a rule took into another op. It goes if nothing reads it any more.
    bool is_absorbed_draw = false;
    // It counts on where a weight lay in its storage.
    bool is_outdated = false;
    // It may copy nothing now, and still be needed for inputs with other strides.
    bool sets_layout = false;
    // It looks at the elements of its operands, and not only at their types.
    bool reads_data = true;
    // It calls a declared op, and is then plain. What it writes in place becomes its `versions`.
    bool is_declared = false;
    std::vector<uint32_t> versions = {};
    // It does so through auto_functionalized, where a call in place would do.
    bool is_functionalized = false;
  };
  struct Block {
    JsonValue* json = nullptr;
    std::vector<Call*> calls = {};
    size_t first_operand = 0;  // among the inputs of its call
    bool has_gradients = true;
    bool has_autocast = false;
  };
  struct Tensor : Pt2Reading::Tensor {
    const Call* call = nullptr;  // null for an input
    bool is_view = false;
    // Whether autograd may track it, or else whether it comes from something that autograd tracks.
    bool differentiable = false;
    bool stopped = false;
    bool reaches_output = false;  // with its gradient
    // For a storage as a declared op has left it: the tensor whose name it goes by.
    std::optional<uint32_t> version_of = {};
    // It never holds its own value, since a later call's write was made ahead of it.
    bool is_overtaken = false;

    int64_t time() const { return call == nullptr ? -1 : call->time; }
  };
  struct Storage {
    std::vector<int64_t> writes = {};  // times, in order
    // Some call addresses its memory, so each tensor must stay where it is in that.
    bool addressed = false;
    bool is_input = false;
    // It is written without the offset and the gaps that it may have had.
    bool is_weight = false;
    int outputs = 0;
    bool differentiable = false;  // so far, through a write
    std::vector<uint32_t> tensors = {};
    int64_t first_use = INT64_MAX;    // even if only of its type
    std::vector<int64_t> reads = {};  // times, in order
    // It may be the memory of another storage too.
    bool is_shared = false;
    // The first of the program's calls that may give its memory to another storage, or the reverse.
    int64_t first_alias = INT64_MAX;
  };

  // Whether a tensor that was made then is still the same just before `time`.
  bool IsIntact(const Tensor& tensor, int64_t time) const;
  bool IsIntact(uint32_t storage, int64_t since, int64_t time) const;
  bool MayChangeAfter(uint32_t storage, int64_t time) const;

  Graph graph;                    // as it was read
  std::deque<Block> blocks = {};  // the whole graph first
  std::deque<Call> calls = {};    // their times count from 1
  std::map<uint32_t, Tensor> tensors = {};
  std::map<uint32_t, Storage> storages = {};
  std::map<const JsonValue*, std::unordered_map<std::string, uint32_t>> names = {};
  int64_t num_outputs = 0;  // that are no mutations
  std::vector<uint32_t> outputs = {};
};

// `graph` is what has become of the program. A parameter that it lacks is taken for a constant.
absl::StatusOr<std::unique_ptr<Original>> Study(JsonValue& program, const Graph& graph,
                                                const Convention& convention);

bool IsDetach(const Original::Call& call);

}  // namespace graphopt::pt2
