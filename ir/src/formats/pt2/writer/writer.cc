// Writes a graph as the archive that torch.export.load reads.
#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "ir/internal/core/lineage.h"
#include "ir/internal/formats/formats.h"
#include "ir/internal/ops/declared.h"
#include "ir/internal/ops/opaque.h"
#include "ir/src/formats/pt2/writer/calls.h"
#include "ir/src/formats/pt2/writer/hand_back/hand_back.h"
#include "ir/src/formats/pt2/writer/layouts.h"
#include "ir/src/formats/pt2/writer/signature.h"
#include "ir/src/formats/stored_tensor.h"
#include "ir/src/support/zip.h"

namespace graphopt {
namespace pt2 {
namespace {

// Any name serves. A fixed one makes equal graphs give equal files.
constexpr std::string_view kRoot = "model/";

using Files = std::map<std::string, Bytes>;  // by their paths below the root

bool IsWeight(const Input& input) { return input.value && input.kind != Input::Kind::kUser; }

absl::Status CheckOps(const Graph& graph) {
  std::set<std::string_view> fused;
  std::set<std::string_view> executed;
  for (NodeId node = graph.first(); node; node = graph.next(node)) {
    if (CanWrite(graph, node)) continue;
    const Op op = OpOf(graph, node);
    (op == Op::kQuantize || op == Op::kQuantizeAmax || op == Op::kDequantize ? fused : executed)
        .insert(TargetOf(graph, node));
  }
  if (!executed.empty()) {
    return Unimplemented("PyTorch has no form of ", Join(executed),
                         "; write the graph as it was before lowering");
  }
  return fused.empty() ? absl::OkStatus()
                       : Invalid("PyTorch has no ", Join(fused), "; call LowerFusedOps() first");
}

absl::Status CheckInputsAndOutputs(const Graph& graph) {
  std::set<std::string_view> targets;
  for (const Input& input : graph.inputs()) {
    const bool plain = input.fixed.is_none() || input.fixed.is_number() ||
                       input.fixed.kind() == Arg::Kind::kString;
    if (!input.value && (!plain || IsSymbolicArg(input.fixed))) {
      return Unimplemented("input '", input.name, "' is ", input.fixed,
                           ", but PyTorch fixes only plain numbers, strings and None");
    }
    if (!IsWeight(input)) continue;
    if (!input.data) return Invalid("the weight '", input.name, "' has no data");
    if (input.target.empty() || !targets.insert(input.target).second)
      return Invalid("the weight '", input.name, "' needs a qualified name of its own");
  }
  for (const Output& output : graph.outputs()) {
    if (!output.arg.is_value() && !output.arg.is_none() && !output.arg.is_number()) {
      return Unimplemented("an output is ", output.arg,
                           ", but PyTorch loads only tensors, numbers and None");
    }
  }
  return absl::OkStatus();
}

absl::Status WriteNodes(Program& program, const Graph& graph, Bindings& bindings) {
  for (NodeId node = graph.first(); node; node = graph.next(node)) {
    TensorIds results;
    if (OpOf(graph, node) == Op::kOpaque) {
      GO_ASSIGN_OR_RETURN(
          results, At(WriteUnknownCall(program, graph, node, bindings), TargetOf(graph, node)));
    } else if (DeclarationOf(graph, node) != nullptr) {
      const auto is_free = [&](TensorId tensor, ValueId /*version*/) {
        const Memory& memory = program.MemoryOf(tensor);
        return !memory.read_only && !memory.vacated && bindings.ReadAfter(node, tensor).empty();
      };
      GO_ASSIGN_OR_RETURN(
          results, At(WriteDeclaredCall(program, graph, node, bindings.ArgsOf(node), is_free),
                      TargetOf(graph, node)));
    } else {
      results = WriteNode(program, graph, node, bindings.ArgsOf(node));
    }
    for (int i = 0; i < graph.num_results(node); ++i)
      bindings.Bind(graph.result(node, i), results[i]);
  }
  return absl::OkStatus();
}

// The state dict's tensors, or else the others, with the file that lists them.
absl::Status AddWeights(const Program& program, const Graph& graph, const Signature& signature,
                        bool in_state_dict, Files& members) {
  const std::string_view kind = in_state_dict ? "weights" : "constants";
  const std::string folder = Cat("data/", kind, "/");
  Members config;
  // Tied weights have one base, and share its file.
  std::map<TensorId, std::string> files;
  int number = 0;
  for (int i = 0; i < std::ssize(graph.inputs()); ++i) {
    const Input& input = graph.inputs()[i];
    const bool is_parameter = input.kind == Input::Kind::kParameter;
    if (!IsWeight(input) || in_state_dict != (is_parameter || (input.kind == Input::Kind::kBuffer &&
                                                               input.persistent))) {
      continue;
    }
    const ProgramTensor& tensor = program[signature.input(i)];
    const auto [file, added] = files.try_emplace(tensor.base);
    if (added) {
      // Other programs keep their weights in the same folder.
      while (file->second.empty() || members.contains(folder + file->second))
        file->second = Cat(in_state_dict ? "weight_" : "tensor_", number++);
      Tensor stored = input.data;
      if (!HasStrides(tensor.layout, {})) {
        const StridedView in_order = RowMajor(stored.shape()).Permuted(*DenseOrder(tensor.layout));
        GO_ASSIGN_OR_RETURN(stored, TensorFromStorage(input.data, stored.dtype(), in_order));
      }
      members[folder + file->second] = stored;
    }
    config.emplace_back(input.target, Object({{"path_name", Quoted(file->second)},
                                              {"is_param", Flag(is_parameter)},
                                              {"use_pickle", Flag(false)},
                                              {"tensor_meta", TensorMetaJson(tensor)}}));
  }
  members[Cat(folder, "model_", kind, "_config.json")] = Tagged("config", Object(config));
  return absl::OkStatus();
}

// Every node in the graph's own spelling.
absl::StatusOr<std::string> WriteAnew(const Graph& graph, const Convention& convention) {
  GO_RETURN_IF_ERROR(CheckThatSharingIsKnown(graph));
  Names names;
  Program program(convention.device, names);
  Signature signature(program, graph, convention);
  Bindings bindings(program, graph);
  for (int i = 0; i < std::ssize(graph.inputs()); ++i) {
    if (const ValueId value = graph.inputs()[i].value)
      bindings.Bind(value, Move(program, signature.input(i), program.device()));
  }
  GO_RETURN_IF_ERROR(WriteNodes(program, graph, bindings));
  const std::string module = signature.Finish(bindings);
  GO_RETURN_IF_ERROR(program.sizes().status());
  // The versions are those that torch 2.14 writes. Only its training dialect has in-place ops.
  return Object({{"graph_module", module},
                 {"opset_version", R"({"aten":10})"},
                 {"range_constraints", RangeConstraintsJson(SymbolsOf(graph))},
                 {"schema_version", R"({"major":8,"minor":20})"},
                 {"verifiers", List({Quoted(program.functional() ? "ATEN" : "TRAINING")})}});
}

absl::StatusOr<std::string> WriteProgram(const Graph& graph, std::vector<std::string>* notes) {
  GO_RETURN_IF_ERROR(CheckOps(graph));
  GO_RETURN_IF_ERROR(CheckInputsAndOutputs(graph));
  GO_ASSIGN_OR_RETURN(const Convention convention, ConventionOf(graph));
  std::vector<std::string> unread;
  std::optional<std::string> program =
      HandBack(graph, convention, notes == nullptr ? unread : *notes);
  return program ? *std::move(program) : WriteAnew(graph, convention);
}

absl::StatusOr<Pieces> Encode(const Graph& graph, std::vector<std::string>* notes) {
  Files files = LineageOf(graph) == nullptr ? Files() : LineageOf(graph)->files;
  GO_ASSIGN_OR_RETURN(files["models/model.json"], WriteProgram(graph, notes));
  GO_ASSIGN_OR_RETURN(const Convention convention, ConventionOf(graph));
  Names names;
  Program program(convention.device, names);
  const Signature signature(program, graph, convention);
  for (const bool in_state_dict : {true, false})
    GO_RETURN_IF_ERROR(AddWeights(program, graph, signature, in_state_dict, files));
  files.insert({{"data/sample_inputs/model.pt", ""},
                {"archive_format", "pt2"},
                {"archive_version", "0"},
                {".data/version", "6\n"},
                {"byteorder", "little"}});
  std::vector<ZipMember> members;
  members.reserve(files.size());
  for (const auto& [path, bytes] : files) members.push_back({Cat(kRoot, path), bytes});
  return EncodeZip(members);
}

}  // namespace
}  // namespace pt2

absl::StatusOr<std::string> DescribeForPyTorch(const Graph& graph,
                                               std::vector<std::string>* notes) {
  return pt2::WriteProgram(graph, notes);
}

absl::StatusOr<Pieces> EncodePt2(const Graph& graph, std::vector<std::string>* notes) {
  GO_ASSIGN_OR_RETURN(const Graph whole, WithWeightsToHandBack(graph));
  return pt2::Encode(whole, notes);
}

}  // namespace graphopt
