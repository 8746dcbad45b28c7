// Writes the pure form of a declared op as the call that PyTorch has, which writes in place.
#include <algorithm>
#include <set>
#include <utility>

#include "ir/internal/ops/declared.h"
#include "ir/internal/ops/signature.h"
#include "ir/src/formats/pt2/writer/calls.h"
#include "ir/src/formats/pt2/writer/hand_back/edits.h"
#include "ir/src/formats/pt2/writer/layouts.h"

namespace graphopt::pt2 {
namespace {

class DeclaredCall {
 public:
  DeclaredCall(Program& program, const Graph& graph, NodeId node, Args args)
      : program_(program),
        graph_(graph),
        node_(node),
        def_(graph.op_def(node)),
        declaration_(*DeclarationOf(def_)),
        args_(std::move(args)),
        strides_(args_.back().ints()) {
    args_.pop_back();
  }

  absl::StatusOr<TensorIds> Run(MayOverwrite may_overwrite) {
    int own = graph_.num_results(node_);
    for (const int position : declaration_.written)
      own -= static_cast<int>(ValuesIn(args_[position]).size());
    if (const std::string why = declaration_.WhyNotCallable(); !why.empty())
      return Unimplemented(why);
    if (!declaration_.Gives(own)) return Invalid("its schema does not give ", own, " tensors");

    std::multiset<TensorId> memories;
    for (const Arg& arg : args_) {
      for (const TensorId tensor : ValuesIn(arg)) memories.insert(program_.FirstSharing(tensor));
    }
    TensorIds versions;
    for (int i = 0; i < std::ssize(args_); ++i) {
      const bool writes = std::ranges::count(declaration_.written, i) > 0;
      args_[i] = *MapValues(args_[i], [&](TensorId tensor) -> absl::StatusOr<TensorId> {
        const Ints strides = NextStrides(program_[tensor].layout.shape);
        if (!writes) return ToRead(tensor, strides);
        const bool in_place =
            memories.count(program_.FirstSharing(tensor)) == 1 &&
            may_overwrite(tensor, graph_.result(node_, own + static_cast<int>(versions.size())));
        return ToWrite(
            in_place ? InPlace(tensor, strides) : CopyWithStrides(program_, tensor, strides),
            versions);
      });
    }

    TensorIds results;
    for (int i = 0; i < own; ++i) results.push_back(AddResult(graph_.result(node_, i)));
    program_.AddCall({.target = "torch.ops." + declaration_.target,
                      .args = Arguments(),
                      .results = results,
                      .pure = versions.empty(),
                      .outputs = OutputsJson(results)});
    if (!versions.empty()) program_.NoteWriting();
    results.insert(results.end(), versions.begin(), versions.end());
    return results;
  }

 private:
  // Those of the next operand or result, or none for row-major.
  Ints NextStrides(const Ints& shape) {
    if (strides_.empty()) return {};
    const auto* const first = strides_.begin() + std::exchange(taken_, taken_ + shape.size());
    const Ints strides(first, first + shape.size());
    return HasStrides({shape, strides}, {}) ? Ints{} : strides;
  }

  // To ask for a row-major tensor costs nothing where it is one.
  TensorId ToRead(TensorId tensor, const Ints& strides) {
    return strides.empty() ? ForReading(program_, tensor, {})
                           : WithStrides(program_, tensor, strides, Trust::kExpected);
  }

  // A write to memory that others know must reach that very memory.
  TensorId InPlace(TensorId tensor, const Ints& strides) {
    const bool is_known = program_.MemoryOf(tensor).owner != Memory::kNobody;
    return WithStrides(program_, tensor, strides,
                       is_known || !strides.empty() ? Trust::kExpected : Trust::kCertain);
  }

  // Autograd would keep the history of elements that are gone.
  TensorId ToWrite(TensorId tensor, TensorIds& versions) {
    const TensorId detached = Detach(program_, tensor);
    versions.push_back(program_.MemoryOf(tensor).owner != Memory::kNobody ? tensor : detached);
    return detached;
  }

  // Only a program knows which layout the kernel gives.
  TensorId AddResult(ValueId value) {
    const bool is_recorded = graph_.origin(node_).rule.empty();
    ProgramTensor result =
        Fresh(graph_.type(value), is_recorded ? Trust::kExpected : Trust::kGuess);
    if (Ints strides = NextStrides(result.layout.shape); !strides.empty())
      result.layout.strides = std::move(strides);
    result.name = graph_.name(value).empty() ? OpName(declaration_.target) : graph_.name(value);
    return program_.AddTensor(std::move(result));
  }

  std::vector<Argument> Arguments() const {
    std::vector<Argument> arguments;
    for (int i = 0; i < std::ssize(args_); ++i) {
      const Param& param = def_.params[i];
      const bool verbatim = std::ranges::count(declaration_.verbatim, i) > 0;
      // That stands for the schema's default, whatever it is.
      if (verbatim && args_[i].is_none() && param.default_value) continue;
      Argument& argument = arguments.emplace_back(Argument{param.name, args_[i]});
      if (args_[i].is_none()) continue;
      if (verbatim && IsJsonArgument(args_[i].text())) argument.json = args_[i].text();
      if (param.kind == Param::Kind::kBools)
        argument.json =
            Tagged("as_bools", List(args_[i].ints(), [](int64_t flag) { return Flag(flag != 0); }));
    }
    return arguments;
  }

  std::string OutputsJson(const TensorIds& results) {
    std::vector<std::string> outputs;
    auto next = results.begin();
    for (const Declaration::Result kind : declaration_.results) {
      if (kind == Declaration::Result::kTensor) {
        outputs.push_back(program_.ToJson(*next++));
      } else {
        const auto first = std::exchange(
            next, next + (std::ssize(results) + 1 - std::ssize(declaration_.results)));
        outputs.push_back(program_.ToJson(TensorIds(first, next)));
      }
    }
    return List(outputs);
  }

  Program& program_;
  const Graph& graph_;
  NodeId node_;
  const OpDef& def_;
  const Declaration& declaration_;
  Args args_;
  Ints strides_;
  size_t taken_ = 0;
};

absl::Status CheckVerbatim(const Graph& graph, NodeId node) {
  for (const int position : DeclarationOf(graph, node)->verbatim) {
    const Arg arg = graph.arg(node, position);
    if (arg.is_none() || !IsJsonArgument(arg.text())) continue;
    JsonDocument document;
    const absl::StatusOr<Json> json = ParseJson(arg.text(), document);
    if (!json.ok() || !json->Choice().ok() || !NamesIn(*json).empty()) {
      return Invalid("expected an argument's JSON, as a .pt2 has it, for '",
                     graph.op_def(node).params[position].name, "', found ", arg);
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<TensorIds> WriteDeclaredCall(Program& program, const Graph& graph, NodeId node,
                                            Args args, MayOverwrite may_overwrite) {
  GO_RETURN_IF_ERROR(CheckVerbatim(graph, node));
  if (IsEmptyBuffer(graph, node))
    return TensorIds{
        Empty(program, graph.type(graph.result(node)), args.back().ints(), program.device())};
  return DeclaredCall(program, graph, node, std::move(args)).Run(may_overwrite);
}

}  // namespace graphopt::pt2
