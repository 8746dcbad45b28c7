// The program that is being written: PyTorch's tensors, with their strides and the memory that they
// share, and the calls that make them.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "graphopt/ir/arg.h"
#include "ir/internal/core/views.h"
#include "ir/src/formats/pt2/writer/json_text.h"
#include "ir/src/formats/pt2/writer/names.h"
#include "ir/src/formats/pt2/writer/size_calls.h"

namespace graphopt::pt2 {

// Here a ValueId, also inside an Arg, names a tensor of the program and not a value of the graph.
using TensorId = ValueId;
using TensorIds = std::vector<TensorId>;

// How well the strides that PyTorch will give a tensor are known.
enum class Trust : uint8_t {
  kGuess,
  kExpected,  // if callers pass the recorded strides
  kCertain,
};

struct ProgramTensor {
  std::string name;
  DType dtype = DType::kF32;
  StridedView layout;  // over the storage of `base`
  Trust trust = Trust::kGuess;
  std::string device = {};
  TensorId base = {};  // the tensor that it views, or itself
  // The first tensor whose memory it may share through known ops alone.
  TensorId origin = {};
  // Whether autograd may track it, and whether that is recorded, as it is for inputs.
  bool differentiable = false;
  bool requires_grad = false;
  // For a permute, its operand and dims.
  TensorId unpermuted = {};
  Ints dims = {};
  // The last unknown op that could write it in place, or before which it was made as a copy.
  NodeId exposed_to = {};
  TensorId copy_of = {};

  TensorType type() const { return {dtype, layout.shape}; }
};

// What is known of tensors that may share a storage.
struct Memory {
  static constexpr int kNobody = -1;
  static constexpr int kSeveral = -2;

  std::vector<ValueId> values;  // of the graph, that were bound to these tensors
  // The input, or group of outputs, through which a caller reaches it.
  int owner = kNobody;
  bool read_only = false;    // it is an input's, and the graph does not write that
  bool overwritten = false;  // by a write-back
  // It holds tensors that unknown ops may get again, although `values` no longer says so.
  bool vacated = false;
};

struct Argument {
  std::string name;
  Arg arg;
  // How to write it, if `arg` does not say: "as_device" or the like.
  std::string json = {};
};

struct ProgramCall {
  std::string target;  // "torch.ops.aten.add.Tensor"
  std::vector<Argument> args;
  // A default id for a result that is None.
  TensorIds results;
  bool returns_list = false;
  // A call that is pure is left out if nothing reads its results.
  bool pure = true;
  // The JSON of the results, if they are not all alike.
  std::string outputs = {};
};

class Program {
 public:
  Program(std::string device, Names& names) : device_(std::move(device)), names_(names) {}
  Program(const Program&) = delete;
  Program& operator=(const Program&) = delete;

  const std::string& device() const { return device_; }
  Names& names() { return names_; }
  SizeCalls& sizes() { return sizes_; }

  // `tensor.name` is a hint, except for an input, whose name must come from names(). Without a
  // `base` it has memory of its own.
  TensorId AddTensor(ProgramTensor tensor, bool is_input = false);
  // References last only until the next tensor is added.
  ProgramTensor& operator[](TensorId tensor) { return tensors_[tensor.index]; }
  const ProgramTensor& operator[](TensorId tensor) const { return tensors_[tensor.index]; }
  Memory& MemoryOf(TensorId tensor) { return memories_[FirstSharing(tensor).index].memory; }
  // The earliest tensor that may share its storage, which is the same for all that may.
  TensorId FirstSharing(TensorId tensor);
  void NoteSharing(TensorId a, TensorId b);
  // A known op gave `result`, which may be a view of `operand`.
  void NotePossibleView(TensorId result, TensorId operand);

  void AddCall(const ProgramCall& call);
  // `json` is a node, whose names for sizes came from sizes().
  void AddNode(std::string json, TensorIds operands, TensorIds results, bool pure);
  // Calls a pure op of ATen, such as "permute.default", that gives one tensor.
  TensorId Call(std::string_view op, std::vector<Argument> args, ProgramTensor result);

  std::string NameJson(TensorId tensor) const {
    return Tagged("name", Quoted((*this)[tensor].name));
  }
  // An argument of a call or of the program.
  std::string ToJson(const Arg& arg);
  std::string ArgumentJson(const Argument& argument) {
    return argument.json.empty() ? ToJson(argument.arg) : argument.json;
  }
  // The "graph" of model.json.
  std::string Finish(const std::vector<std::string>& inputs, const std::vector<Argument>& outputs);
  // For a caller that makes the graph itself: the nodes since it last asked.
  std::vector<std::string> TakeNodes();
  size_t num_tensors() const { return tensors_.size(); }
  // A call may write one of its operands.
  void NoteWriting() {
    functional_ = false;
    relaid_.clear();
  }
  // The tensors that were given other strides since the last write.
  std::map<std::pair<TensorId, Ints>, TensorId>& relaid() { return relaid_; }
  bool functional() const { return functional_; }

 private:
  struct MemorySet {
    uint32_t parent;
    Memory memory;
  };
  struct Node {
    std::string json;
    TensorIds operands;
    TensorIds results;
    bool pure;
  };

  void AddSizeCalls();

  std::string device_;
  Names& names_;
  SizeCalls sizes_{names_};
  std::vector<ProgramTensor> tensors_;
  std::vector<MemorySet> memories_;  // one for each tensor, joined as disjoint sets
  std::vector<Node> nodes_;
  std::map<std::pair<TensorId, Ints>, TensorId> relaid_;
  bool functional_ = true;
};

// "add_" for "aten.add_.Tensor", and "map_impl" for "torch.ops.higher_order.map_impl".
std::string_view OpName(std::string_view target);
std::string DeviceJson(std::string_view device);
std::string TensorMetaJson(const ProgramTensor& tensor);

}  // namespace graphopt::pt2
