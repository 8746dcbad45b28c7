#include "ir/internal/formats/pt2_convention.h"

#include <algorithm>
#include <map>
#include <ranges>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "ir/internal/support/json.h"

namespace graphopt {
namespace {

constexpr std::string_view kCpu = "cpu";
constexpr std::string_view kUserOutput = "user_output";
constexpr const char* kRecipe = "fp8.recipe";
constexpr std::string_view kCustomRecipe = "graphopt.recipe";
constexpr std::string_view kNamedTuple = "torch.named_tuple.";

std::string InputKey(const Input& input, std::string_view trait) {
  return Cat("torch.input.", input.name, ".", trait);
}

std::string OutputKey(size_t index, std::string_view trait) {
  return Cat("torch.output.", index, ".", trait);
}

bool RequiresGradByDefault(const Graph& graph, const Input& input) {
  return input.kind == Input::Kind::kParameter && IsFloat(graph.type(input.value).dtype);
}

std::vector<std::string> SplitAtCommas(const std::string& text) {
  return absl::StrSplit(text, ',', absl::SkipEmpty());
}

std::string Lookup(const Graph& graph, const std::string& key, std::string_view usual = "") {
  const auto found = graph.metadata().find(key);
  return found == graph.metadata().end() ? std::string(usual) : found->second;
}

bool RequiresGrad(const Graph& graph, const Input& input) {
  const std::string said = Lookup(graph, InputKey(input, "requires_grad"));
  return said.empty() ? RequiresGradByDefault(graph, input) : said == "true";
}

std::string TreeNode(std::string_view type, std::string_view context, std::string_view children) {
  return Cat(R"({"type": )", type, R"(, "context": )", context, R"(, "children_spec": [)", children,
             "]}");
}

std::string Tuple(std::string_view children) {
  return TreeNode(R"("builtins.tuple")", R"("null")", children);
}

std::string FlatTuple(size_t leaves) {
  return Tuple(Join(std::vector(leaves, TreeNode("null", "null", ""))));
}

absl::StatusOr<size_t> CountLeaves(std::string_view spec) {
  JsonDocument document;
  GO_ASSIGN_OR_RETURN(const Json root, ParseJson(spec, document));
  GO_ASSIGN_OR_RETURN(std::vector<Json> pending, root.Items());
  if (pending.size() != 2) return Invalid("expected a version and a tree");
  pending.erase(pending.begin());
  size_t leaves = 0;
  while (!pending.empty()) {
    const Json tree = pending.back();
    pending.pop_back();
    leaves += tree["type"] ? 0 : 1;
    GO_ASSIGN_OR_RETURN(const std::vector<Json> children, tree["children_spec"].Items());
    pending.insert(pending.end(), children.begin(), children.end());
  }
  return leaves;
}

absl::StatusOr<std::string> ReadSpec(const Graph& graph, const std::string& key, size_t leaves,
                                     std::string_view flat) {
  std::string spec = Lookup(graph, key, Cat("[1, ", flat, "]"));
  GO_ASSIGN_OR_RETURN(const size_t count, At(CountLeaves(spec), "metadata '", key, "'"));
  if (count == leaves) return spec;
  return Invalid("metadata '", key, "' nests ", count, " values, but the graph has ", leaves,
                 "; remove it to get a flat convention");
}

absl::Status ReadNesting(const Graph& graph, Convention& convention) {
  const auto passed =
      static_cast<size_t>(std::ranges::count_if(graph.inputs(), [](const Input& in) {
        return in.kind == Input::Kind::kUser || in.kind == Input::Kind::kFixed;
      }));
  const size_t returned = graph.outputs().size();
  const std::string no_keywords = TreeNode(R"("builtins.dict")", R"("[]")", "");
  GO_ASSIGN_OR_RETURN(
      convention.in_spec,
      ReadSpec(graph, "torch.in_spec", passed, Tuple(Cat(FlatTuple(passed), ", ", no_keywords))));
  GO_ASSIGN_OR_RETURN(convention.out_spec,
                      ReadSpec(graph, "torch.out_spec", returned, FlatTuple(returned)));
  convention.flat = !graph.metadata().contains("torch.in_spec");
  if (!convention.flat)
    convention.forward_arg_names = SplitAtCommas(Lookup(graph, "torch.forward_arg_names"));
  for (const auto& [key, fields] : graph.metadata()) {
    if (key.starts_with(kNamedTuple))
      convention.named_tuples.emplace_back(key.substr(kNamedTuple.size()), SplitAtCommas(fields));
  }
  return absl::OkStatus();
}

// A rewrite may have given one of two tied weights other elements.
bool StillTied(const Input& a, const Input& b) {
  return a.data && b.data && a.data.type() == b.data.type() && a.strides == b.strides &&
         (a.data.data() == b.data.data() || std::ranges::equal(a.data.bytes(), b.data.bytes()));
}

}  // namespace

void KeepConvention(const Convention& convention, Graph& graph) {
  const auto keep = [&](const std::string& key, std::string_view value,
                        std::string_view usual = "") {
    if (!value.empty() && value != usual) graph.metadata()[key] = value;
  };
  keep("torch.device", convention.device, kCpu);
  keep("torch.in_spec", convention.in_spec);
  keep("torch.out_spec", convention.out_spec);
  keep("torch.forward_arg_names", Join(convention.forward_arg_names, ","));
  for (const auto& [type, fields] : convention.named_tuples)
    keep(Cat(kNamedTuple, type), Join(fields, ","));
  // The rest of the custom metadata is the user's, and may be anything.
  JsonDocument document;
  if (const absl::StatusOr<Json> custom = ParseJson(convention.custom, document); custom.ok())
    keep(kRecipe, (*custom)[kCustomRecipe].String().value_or(""));

  for (size_t i = 0; i < convention.inputs.size(); ++i) {
    const Input& input = graph.inputs()[i];
    const Convention::InputTraits& traits = convention.inputs[i];
    if (!input.value) continue;
    keep(InputKey(input, "device"), traits.device, convention.device);
    if (traits.requires_grad != RequiresGradByDefault(graph, input))
      keep(InputKey(input, "requires_grad"), traits.requires_grad ? "true" : "false");
    keep(InputKey(input, "tied_to"), graph.inputs()[traits.tied_to].name, input.name);
  }
  for (size_t i = 0; i < convention.outputs.size(); ++i) {
    const Convention::OutputTraits& traits = convention.outputs[i];
    keep(OutputKey(i, "device"), traits.device, convention.device);
    keep(OutputKey(i, "kind"), traits.kind, kUserOutput);
    keep(OutputKey(i, "target"), traits.target);
    if (traits.is_number) keep(OutputKey(i, "is_number"), "true");
    if (traits.shared_input)
      keep(OutputKey(i, "shares_input"), graph.inputs()[*traits.shared_input].name);
    keep(OutputKey(i, "shares_output"), Cat(traits.shared_output), Cat(i));
  }
}

bool IsFrozen(const Graph& graph) {
  auto parameters = graph.inputs() | std::views::filter([](const Input& input) {
                      return input.kind == Input::Kind::kParameter;
                    });
  const auto is_trained = [&](const Input& input) { return RequiresGrad(graph, input); };
  return !parameters.empty() && std::ranges::none_of(parameters, is_trained);
}

absl::StatusOr<Convention> ConventionOf(const Graph& graph) {
  Convention convention;
  GO_RETURN_IF_ERROR(ReadNesting(graph, convention));
  convention.device = Lookup(graph, "torch.device", kCpu);
  if (const std::string recipe = Lookup(graph, kRecipe); !recipe.empty()) {
    JsonWriter json;
    json.Object([&] { json.Field(kCustomRecipe, recipe); });
    convention.custom = json.text();
  }

  std::map<std::string, int> inputs;
  for (const Input& input : graph.inputs()) {
    const auto index = static_cast<int>(convention.inputs.size());
    const auto twin = inputs.find(Lookup(graph, InputKey(input, "tied_to")));
    const bool tied = twin != inputs.end() && StillTied(input, graph.inputs()[twin->second]);
    convention.inputs.push_back({Lookup(graph, InputKey(input, "device"), convention.device),
                                 RequiresGrad(graph, input),
                                 tied ? convention.inputs[twin->second].tied_to : index});
    if (input.value) inputs[input.name] = index;
  }

  convention.outputs.resize(graph.outputs().size());
  for (size_t i = 0; i < convention.outputs.size(); ++i) {
    Convention::OutputTraits& output = convention.outputs[i];
    output.device = Lookup(graph, OutputKey(i, "device"), convention.device);
    output.kind = Lookup(graph, OutputKey(i, "kind"), kUserOutput);
    output.is_number = Lookup(graph, OutputKey(i, "is_number")) == "true";
    output.target = Lookup(graph, OutputKey(i, "target"));
    const auto input = inputs.find(Lookup(graph, OutputKey(i, "shares_input")));
    if (input != inputs.end()) output.shared_input = convention.inputs[input->second].tied_to;
    const std::string key = OutputKey(i, "shares_output");
    if (!absl::SimpleAtoi(Lookup(graph, key, Cat(i)), &output.shared_output) ||
        output.shared_output < 0 || std::cmp_greater(output.shared_output, i)) {
      return Invalid("metadata '", key, "' must be the number of an earlier output");
    }
  }
  return convention;
}

}  // namespace graphopt
