// Graphs to text. text_parser.cc reads it back.
#include <unordered_map>
#include <unordered_set>

#include "absl/strings/escaping.h"
#include "graphopt/ir/io.h"
#include "graphopt/ir/sizes.h"
#include "ir/internal/formats/formats.h"
#include "ir/internal/ops/declared.h"
#include "ir/internal/ops/ops.h"
#include "ir/internal/support/lexer.h"

namespace graphopt {
namespace {

Arg Quoted(std::string_view text) { return std::string(text); }

class Printer {
 public:
  Printer(const Graph& graph, const std::vector<std::string>& names, const PrintOptions& options)
      : graph_(graph), names_(names), options_(options) {}

  std::string Statement(NodeId node) const {
    std::vector<std::string> results;
    for (int i = 0; i < graph_.num_results(node); ++i) {
      const ValueId result = graph_.result(node, i);
      results.push_back(options_.types ? Cat(Name(result), ": ", graph_.type(result))
                                       : Name(result));
    }
    std::string text =
        Cat(Join(results), results.empty() ? "" : " = ",
            StoredName(graph_, node, graph_.op_def(node).short_name), "(", Arguments(node), ")");
    const Origin origin = graph_.origin(node);
    if (options_.origins && !origin.source.empty()) Append(text, " @ ", Quoted(origin.source));
    if (options_.origins && !origin.rule.empty()) Append(text, " by ", Quoted(origin.rule));
    return text;
  }

  std::string Run() {
    if (options_.stored) Append(out_, "version ", kFormatVersion, "\n");
    for (const auto* op : DeclarationsIn(graph_, options_.stored))
      Append(out_, "op ", Quoted(op->schema), op->collective ? " collective\n" : "\n");
    for (const Symbol& symbol : SymbolsOf(graph_)) {
      Append(out_, "symbol ", symbol.name, " in [", symbol.min, ", ",
             symbol.max == INT64_MAX ? "inf" : Cat(symbol.max), "] = ", symbol.example, "\n");
    }
    PrintInputs();
    for (NodeId node = graph_.first(); node; node = graph_.next(node)) {
      Append(out_, "  ", Statement(node), "\n");
    }
    for (const WriteBack& write : graph_.write_backs()) {
      Append(out_, "  write ", SpellName(graph_.inputs()[write.input].name), " = ",
             Name(write.value), "\n");
    }
    std::vector<std::string> outputs;
    for (const Output& output : graph_.outputs()) {
      outputs.push_back(Text(output.arg) + Strides(output.strides));
    }
    Append(out_, "  return", outputs.empty() ? "" : " ", Join(outputs), "\n}\n");
    if (options_.stored) PrintMetadata();
    return std::move(out_);
  }

 private:
  std::string Name(ValueId value) const { return SpellName(names_[value.index]); }

  static std::string Strides(const Ints& strides) {
    return strides.empty() ? "" : Cat(" strides ", strides);
  }

  std::string Text(const Arg& arg) const {
    if (arg.is_value()) return Name(arg.value());
    if (arg.kind() != Arg::Kind::kValues) return ToString(arg);
    std::vector<std::string> names;
    for (const ValueId value : arg.values()) names.push_back(Name(value));
    return Cat("[", Join(names), "]");
  }

  std::string Declaration(const Input& input) const {
    if (!input.value) return Cat(SpellName(input.name), " = ", input.fixed);
    std::string text =
        Cat(SpellName(input.name), ": ", graph_.type(input.value), Strides(input.strides));
    if (input.kind != Input::Kind::kUser) {
      Append(text, " = ", KindName(input.kind), "(", Quoted(input.target),
             input.persistent ? "" : ", persistent=False", ")");
    }
    return text;
  }

  void PrintInputs() {
    std::vector<std::string> inputs;
    for (const Input& input : graph_.inputs()) inputs.push_back(Declaration(input));
    constexpr size_t kLineWidth = 90;
    const std::string line = Join(inputs);
    Append(out_, "graph(", line.size() <= kLineWidth ? line : "\n    " + Join(inputs, ",\n    "),
           ") {\n");
  }

  // Leading tensors, numbers and lists go by position, the rest by keyword; defaults are left out.
  std::string Arguments(NodeId node) const {
    std::vector<std::string> parts;
    bool by_keyword = false;
    const std::vector<Param>& params = graph_.op_def(node).params;
    for (int i = 0; i < std::ssize(params); ++i) {
      const Arg arg = graph_.arg(node, i);
      by_keyword = by_keyword || params[i].default_value || params[i].kind == Param::Kind::kDType ||
                   params[i].kind == Param::Kind::kBool;
      if (params[i].default_value == arg) continue;
      parts.push_back(by_keyword ? Cat(SpellName(params[i].name), "=", Text(arg)) : Text(arg));
    }
    return Join(parts);
  }

  void PrintMetadata() {
    for (const auto& [key, value] : graph_.metadata()) {
      Append(out_, "metadata ", Quoted(key), " ", Quoted(value), "\n");
    }
  }

  const Graph& graph_;
  const std::vector<std::string>& names_;
  const PrintOptions& options_;
  std::string out_;
};

bool WriteData(const Graph& graph, const ByteSink& write) {
  // Base64 takes three bytes at a time.
  constexpr size_t kChunkBytes = 3 << 18;
  Pieces weights;
  for (const Input& input : graph.inputs()) {
    if (input.data) weights.emplace_back(input.data);
  }
  PageReleaser releaser(std::move(weights));
  for (const Input& input : graph.inputs()) {
    if (!input.data) continue;
    if (!write(Cat("data ", SpellName(input.name), " \""))) return false;
    const std::string_view bytes = BytesOf(input.data);
    for (size_t offset = 0; offset < bytes.size(); offset += kChunkBytes) {
      const std::string_view chunk = bytes.substr(offset, kChunkBytes);
      if (!write(absl::Base64Escape({chunk.data(), chunk.size()}))) return false;
      releaser.Used(chunk);
    }
    if (!write("\"\n")) return false;
  }
  return true;
}

}  // namespace

std::string_view KindName(Input::Kind kind) {
  switch (kind) {
    case Input::Kind::kParameter: return "parameter";
    case Input::Kind::kBuffer: return "buffer";
    case Input::Kind::kConstant: return "constant";
    default: return "input";
  }
}

std::vector<std::string> UniqueNames(const Graph& graph) {
  std::vector<std::string> names(graph.value_id_limit());
  std::unordered_set<std::string> taken;
  for (const Symbol& symbol : SymbolsOf(graph)) taken.insert(symbol.name);
  for (const Input& input : graph.inputs()) {
    taken.insert(input.name);
    if (input.value) names[input.value.index] = input.name;
  }
  // Given names go first, so that a made-up one never displaces them.
  std::vector<ValueId> unnamed;
  for (NodeId node = graph.first(); node; node = graph.next(node)) {
    for (int i = 0; i < graph.num_results(node); ++i) {
      const ValueId value = graph.result(node, i);
      if (!graph.name(value).empty() && taken.emplace(graph.name(value)).second) {
        names[value.index] = graph.name(value);
      } else {
        unnamed.push_back(value);
      }
    }
  }
  std::unordered_map<std::string, int> suffixes;
  for (const ValueId value : unnamed) {
    std::string stem(graph.name(value));
    if (stem.empty()) {
      const OpDef& def = graph.op_def(graph.producer(value));
      stem = def.name.starts_with("aten.") ? def.short_name.substr(0, def.short_name.find('.'))
                                           : def.short_name.substr(def.short_name.rfind('.') + 1);
    }
    std::string& name = names[value.index] = stem;
    while (!taken.insert(name).second) name = Cat(stem, "_", ++suffixes[stem]);
  }
  return names;
}

std::string PrintGraph(const Graph& graph, const PrintOptions& options) {
  std::string text = Printer(graph, UniqueNames(graph), options).Run();
  if (options.stored) {
    WriteData(graph, [&](std::string_view more) {
      text += more;
      return true;
    });
  }
  return text;
}

bool WriteGraphText(const Graph& graph, const ByteSink& write) {
  return write(Printer(graph, UniqueNames(graph), {.stored = true}).Run()) &&
         WriteData(graph, write);
}

std::string PrintNode(const Graph& graph, NodeId node, const std::vector<std::string>& names) {
  return Printer(graph, names, {.types = false, .origins = false}).Statement(node);
}

}  // namespace graphopt
