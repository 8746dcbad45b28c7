// The higher-order ops of a .pt2 file whose subgraphs are read in their place.
#include <algorithm>
#include <array>
#include <utility>

#include "ir/internal/ops/signature.h"
#include "ir/internal/support/lexer.h"
#include "ir/src/formats/pt2/pt2_reader.h"

namespace graphopt {
namespace {

// The name that an input of a subgraph, or a result of a node, defines.
Json NameIn(const Json& arg) {
  const Json held = arg.Choice().value_or(Json(nullptr));
  return held["name"] ? held["name"] : held["as_name"];
}

// The ops of a node's subgraphs, at any depth, that could not be read in place.
std::set<std::string_view> UnknownOpsIn(const Json& node, const Importer& importer) {
  const auto items = [](const Json& list) { return list.Items().value_or(std::vector<Json>{}); };
  std::set<std::string_view> unknown;
  for (std::vector<Json> pending = {node}; !pending.empty();) {
    const Json outer = pending.back();
    pending.pop_back();
    for (const Json& input : items(outer["inputs"])) {
      for (const Json& inner : items(input["arg"]["as_graph"]["graph"]["nodes"])) {
        const std::string_view target = inner["target"].String().value_or("");
        constexpr std::string_view kOps = "torch.ops.";
        const std::vector<Json> outputs = items(inner["outputs"]);
        const bool scalar = outputs.size() == 1 && outputs[0].Choice().value_or(inner)["as_name"];
        if (target.ends_with(".cond") || target.find(".wrap_with_") != std::string_view::npos) {
          pending.push_back(inner);
        } else if (target.starts_with(kOps) && !scalar && !importer.Knows(target)) {
          unknown.insert(target.substr(kOps.size()));
        }
      }
    }
  }
  return unknown;
}

}  // namespace

absl::StatusOr<Args> Pt2Reader::Inline(const Json& graph, const Args& operands, int depth) {
  if (depth >= kMaxNesting)
    return Invalid("subgraphs are nested deeper than the limit of ", kMaxNesting);
  Scope outer = std::move(scope_);
  GO_RETURN_IF_ERROR(EnterGraph(graph));
  GO_ASSIGN_OR_RETURN(const std::vector<Json> inputs, graph["inputs"].Items());
  if (inputs.size() != operands.size()) return Invalid("a subgraph's inputs do not fit its call");
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (const auto name = NameIn(inputs[i]).String(); name.ok()) scope_.names[*name] = operands[i];
  }
  GO_RETURN_IF_ERROR(ReadNodes(depth + 1));
  GO_ASSIGN_OR_RETURN(const std::vector<Json> outputs, graph["outputs"].Items());
  Args results;
  for (const Json& output : outputs) {
    GO_ASSIGN_OR_RETURN(results.emplace_back(), ReadArg(output));
  }
  NoteNames();
  scope_ = std::move(outer);
  return results;
}

absl::Status Pt2Reader::NameResults(const Json& node, const Args& results) {
  GO_ASSIGN_OR_RETURN(std::vector<Json> outputs, node["outputs"].Items());
  const bool listed = outputs.size() == 1 && outputs[0]["as_tensors"];
  if (listed) {
    GO_ASSIGN_OR_RETURN(outputs, outputs[0]["as_tensors"].Items());
  }
  // A block that is there for its effects gives None, or nothing.
  for (size_t i = 0; i < outputs.size(); ++i) {
    const auto name = (listed ? outputs[i]["name"] : NameIn(outputs[i])).String();
    if (name.ok() && i >= results.size())
      return Invalid("a subgraph's outputs do not fit its call");
    if (name.ok()) GO_RETURN_IF_ERROR(Define(*name, results[i]));
  }
  return absl::OkStatus();
}

// The subgraph follows (enabled), or for autocast (device, dtype, enabled, cache_enabled).
absl::Status Pt2Reader::ReadWrapper(const Json& node, bool autocast, int depth) {
  GO_ASSIGN_OR_RETURN(const std::vector<Json> inputs, node["inputs"].Items());
  const size_t position = autocast ? 4 : 1;
  if (inputs.size() <= position) return Invalid("expected a subgraph");
  Args operands;
  for (size_t i = position + 1; i < inputs.size(); ++i) {
    GO_ASSIGN_OR_RETURN(operands.emplace_back(), ReadArg(inputs[i]["arg"]));
  }
  if (autocast) {
    importer_.EnterAutocast(std::string(inputs[0]["arg"]["as_string"].String().value_or("")),
                            inputs[2]["arg"]["as_bool"].Bool().value_or(true));
  }
  const Json body = inputs[position]["arg"]["as_graph"];
  const std::string outer = importer_.scope;
  Append(importer_.scope, body["name"].String().value_or(""), "/");
  GO_ASSIGN_OR_RETURN(const Args results, Inline(body["graph"], operands, depth));
  importer_.scope = outer;
  if (autocast) importer_.LeaveAutocast();
  return NameResults(node, results);
}

// cond(predicate, true graph, false graph, operands)
absl::Status Pt2Reader::ReadCond(const Json& node, RecordedCall& call, int depth) {
  GO_RETURN_IF_ERROR(ReadResults(node, call));
  // An unknown op may have effects, so it must not run in the branch that is not taken.
  if (const auto unknown = UnknownOpsIn(node, importer_); !unknown.empty())
    return ReadUnknown(node, call, Unimplemented("it holds ", Join(unknown)));
  std::set<Symbol> symbols;
  for (const ValueId result : call.results) {
    for (const int64_t size : result ? importer_.recorded(result).type().shape : Ints{})
      CollectSymbols(size, symbols);
  }
  if (!std::ranges::includes(sized_, symbols))
    return ReadUnknown(node, call, Unimplemented("its branches give different shapes"));

  GO_ASSIGN_OR_RETURN(const std::vector<Json> inputs, node["inputs"].Items());
  if (inputs.size() != 4) return Invalid("expected a predicate, two subgraphs and their operands");
  GO_ASSIGN_OR_RETURN(const Arg predicate, ReadArg(inputs[0]["arg"]));
  GO_ASSIGN_OR_RETURN(const Json list, inputs[3]["arg"].Choice());
  GO_ASSIGN_OR_RETURN(const std::vector<Json> items, list.Items());
  Args operands;
  for (const Json& item : items) {
    const Json name = item["name"] ? item["name"] : item["as_name"];
    GO_ASSIGN_OR_RETURN(operands.emplace_back(), name ? Lookup(name) : ReadArg(item));
  }
  std::array<Args, 2> branches;
  for (const size_t i : {0, 1}) {
    GO_RETURN_IF_ERROR(importer_.EnterBranch(predicate, i == 0));
    GO_ASSIGN_OR_RETURN(branches[i],
                        Inline(inputs[1 + i]["arg"]["as_graph"]["graph"], operands, depth));
    importer_.LeaveBranch();
  }
  return importer_.JoinBranches(predicate, branches[0], branches[1], call.results);
}

}  // namespace graphopt
