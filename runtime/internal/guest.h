// A graph that runs as a guest of another program, its host: in the host's memory, on its stream,
// and with the host running the ops that graphopt does not. Everything goes by position.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "graphopt/ir/sizes.h"
#include "graphopt/runtime/run_into.h"
#include "ir/internal/support/status.h"

namespace graphopt {

class OwnMemory;
class Program;
struct LoadedPlan;

// A tensor as the host sees it. Strides count elements, and are not negative.
struct Layout {
  TensorType type;
  Ints strides;

  // The number of elements from the first in memory to the last.
  int64_t span() const;
  // Whether the elements fill that once, in some order of the dims.
  bool IsDense() const;
  bool operator==(const Layout&) const = default;
};

// All that differs between two plans of a graph.
struct Shapes {
  SizeBindings sizes = {};
  // Of the inputs that are not row-major, by position. One that is written must be dense.
  std::map<int, Ints> strides = {};

  bool operator==(const Shapes&) const = default;
};

// What a host must know of one plan. A block is a piece of memory, and block i is input i.
struct Contract {
  struct Block {
    int64_t size_bytes = 0;
    // Of the tensor that it is, unless it is scratch memory, which must be aligned to 256 bytes.
    std::optional<Layout> layout = {};
  };
  // A tensor that fills a block, though perhaps with another layout than the block's. The block of
  // a host step's result is -1 if nothing reads that.
  struct Handed {
    int block;
    Layout layout;
  };
  struct HostStep {
    std::vector<Handed> operands;
    std::vector<Handed> results;
  };

  std::vector<Block> blocks;
  std::vector<Handed> outputs;  // those that are tensors. Each has a block of its own
  std::vector<HostStep> host_steps;
  PlanSummary summary;
};

// On a GPU, a tensor must be aligned to 16 bytes.
class Host {
 public:
  virtual ~Host() = default;
  virtual absl::StatusOr<void*> Allocate(int block) = 0;
  // No later step uses the block, though queued ones may. It may be an input, or a host step's
  // result.
  virtual void Release(int /*block*/) {}
  // Comes before each step, with the bytes that it moves. While `may_stop`, no input has been
  // written, and an error ends the run.
  virtual absl::Status BeforeStep(int64_t /*bytes*/, bool /*may_stop*/) { return absl::OkStatus(); }
};

struct GuestOptions {
  RunOptions run = {};
  // Set if graphopt.opaque nodes are the host's to run. It says for each whether the op may keep or
  // alias its operands, which are then tensors of their own, as outputs are. None may write one.
  std::optional<std::vector<bool>> keeping_calls = {};
  // For a host that has its own generator and its own way to fail: a graph that draws takes its key
  // as a last input, and on a GPU a failed check is a device assert.
  bool follows_host = false;
  // For weights that the host may write between runs. A plan either reads them all in every run, or
  // if it computes from any of them ahead of time, has a copy of them all.
  bool borrows_weights = false;
};

// Gives the graph its own copy of every weight.
void OwnWeights(Graph& graph);

// Any number of threads may use it, but runs that share state must not overlap.
class Guest {
 public:
  static absl::StatusOr<std::unique_ptr<Guest>> Make(const Graph& graph, const Registry& registry,
                                                     const GuestOptions& options);
  explicit Guest(std::unique_ptr<Program> program);
  ~Guest();

  // With the input for its key, if it draws. The host gives each input that has a value and no
  // data.
  const Graph& graph() const;
  Device device() const;
  std::vector<std::string> warnings() const;
  absl::StatusOr<std::shared_ptr<const Contract>> PlanFor(const Shapes& shapes);

  // As Executable's.
  absl::StatusOr<TensorMap> GetState();
  absl::Status SetState(const TensorMap& state);

  // One run. With a stream, the host's memory is on the GPU. Without one it is not, and a plan for
  // a GPU works on copies.
  class Run {
   public:
    Run(Guest& guest, std::shared_ptr<const Contract> contract, Host& host,
        std::optional<CudaStream> stream);
    Run(const Run&) = delete;
    Run& operator=(const Run&) = delete;
    ~Run();

    // For each input before the first Advance(), and for a host step's results before the next.
    void Give(int block, void* address);
    // Takes the steps up to the next host step, and gives its number, or up to the end and gives
    // -1. Its operands, or the outputs, are then in their blocks. It waits for a GPU only for a
    // verdict that is no device assert, or for copies.
    absl::StatusOr<int> Advance();

   private:
    absl::Status TakeOnCopies(size_t end, const std::vector<Contract::Handed>& handed);

    Guest& guest_;
    const std::shared_ptr<const LoadedPlan> plan_;
    Host& host_;
    const std::optional<CudaStream> stream_;
    std::vector<void*> addresses_;  // by block, in the host's memory
    size_t next_ = 0;
    std::unique_ptr<OwnMemory> copies_;
    std::vector<int> given_;  // since the last Advance(), if there are copies
  };

 private:
  std::unique_ptr<Program> program_;
  std::unique_ptr<OwnMemory> spare_copies_;
};

}  // namespace graphopt
