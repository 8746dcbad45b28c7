#include "python/src/views.h"

#include <nanobind/stl/map.h>

#include <array>
#include <bit>
#include <numeric>

#include "ir/internal/formats/python_sizes.h"
#include "ir/internal/ops/declared.h"
#include "ir/internal/ops/opaque.h"
#include "ir/internal/ops/signature.h"
#include "ir/internal/sizes/size_expr.h"
#include "patterns/internal/traced_rule.h"

namespace graphopt::python {
namespace {

// By Arg::Kind.
constexpr std::array<const char*, 9> kKinds = {"none",  "value", "bool", "int",   "float",
                                               "dtype", "ints",  "str",  "values"};

TensorType TypeFrom(const Type& type) { return {DTypeNamed(type.first), IntsOf(type.second)}; }

uint32_t AddInput(Draft& draft, const std::string& name, const Type& type,
                  const std::optional<Tensor>& data, const Sizes& strides, bool is_weight) {
  const Input input{.name = name,
                    .kind = data || is_weight ? Input::Kind::kParameter : Input::Kind::kUser,
                    .strides = IntsOf(strides),
                    .data = data.value_or(Tensor())};
  return OrThrow(draft.edit().AddInput(input, TypeFrom(type))).index;
}

// Gives the outputs of `function` that are values. The new nodes take the name and the source.
Ids AddInlined(Draft& draft, const View& function, const Ids& operands, const std::string& name,
               const std::string& source) {
  Graph& graph = draft.edit();
  const NodeId last = graph.last();
  const std::vector<ValueId> results = OrThrow(
      Inline(function.graph(), OutputValues(function.graph()), draft.Values(operands), graph));
  for (NodeId node = graph.last(); node != last; node = graph.previous(node))
    graph.SetOrigin(node, {source, ""});
  for (const ValueId result : results) {
    if (graph.name(result).empty()) graph.SetName(result, name);
  }
  return IdsOf(results);
}

uint32_t AddUnknown(Draft& draft, const std::string& target, const Ids& operands,
                    const std::string& text, const Sizes& sizes, const std::vector<Type>& results,
                    const std::vector<Sizes>& strides) {
  OpaqueCall call{target, draft.Values(operands), text, IntsOf(sizes)};
  for (const Sizes& of_one : strides) call.strides.push_back(IntsOf(of_one));
  for (const Type& type : results) call.results.push_back(TypeFrom(type));
  return OrThrow(AddOpaque(draft.edit(), call)).index;
}

nb::tuple UnknownCallOf(const View& view, uint32_t node) {
  if (OpOf(view.graph(), view.Node(node)) != Op::kOpaque)
    throw Failure(Invalid("node ", node, " is not a call of an unknown op"));
  const OpaqueCall call = ReadOpaque(view.graph(), {node});
  nb::list strides;
  for (const Ints& of_one : call.strides) strides.append(ToPython(of_one));
  return nb::make_tuple(call.target, IdsOf(call.operands), call.call, ToPython(call.sizes),
                        strides);
}

// Gives the results. The last argument is the strides.
Ids AddDeclared(Draft& draft, const std::string& schema, const std::vector<Argument>& given,
                const std::vector<Type>& results) {
  Graph& graph = draft.edit();
  const OpId op = OrThrow(Declare(graph, OrThrow(SpecOfSchema(schema))));
  Args args;
  for (const Argument& arg : given) args.push_back(Decode(arg, graph.value_id_limit()));
  ResultTypes types;
  for (const Type& type : results) types.push_back(TypeFrom(type));
  const NodeId node = OrThrow(graph.AddNodeAs(op, std::move(args), types));
  Ids ids(types.size());
  std::iota(ids.begin(), ids.end(), graph.result(node).index);
  return ids;
}

void BindView(nb::module_& module) {
  nb::class_<View>(module, "View")
      .def("device",
           [](const View& self) {
             const auto found = self.graph().metadata().find("torch.device");
             return found == self.graph().metadata().end() ? "cpu" : found->second;
           })
      .def("nodes", [](const View& self) { return IdsOf(self.graph().nodes()); })
      .def("inputs",
           [](const View& self) {
             Ids ids;
             for (const Input& input : self.graph().inputs()) {
               if (input.value) ids.push_back(input.value.index);
             }
             return ids;
           })
      .def("outputs", [](const View& self) { return IdsOf(OutputValues(self.graph())); })
      .def("write_backs",
           [](const View& self) {
             std::map<int, uint32_t> values;
             for (const WriteBack& write : self.graph().write_backs())
               values[write.input] = write.value.index;
             return values;
           })
      .def("symbols",
           [](const View& self) {
             std::vector<std::string> names;
             for (const Symbol& symbol : SymbolsOf(self.graph())) names.push_back(symbol.name);
             return names;
           })
      .def("unknown_call", &UnknownCallOf)
      .def("declared_target",
           [](const View& self, uint32_t node) {
             const Declaration* declaration = DeclarationOf(self.graph(), self.Node(node));
             return declaration != nullptr ? declaration->target : "";
           })
      .def("type",
           [](const View& self, uint32_t value) {
             const TensorType& type = self.graph().type(self.Value(value));
             return nb::make_tuple(NameOf(type.dtype), ToPython(type.shape));
           })
      .def("type_text", [](const View& self,
                           uint32_t id) { return ToString(self.graph().type(self.Value(id))); })
      .def("name",
           [](const View& self, uint32_t id) {
             const Input* input = self.graph().input(self.Value(id));
             return input != nullptr ? input->name : std::string(self.graph().name({id}));
           })
      .def("producer",
           [](const View& self, uint32_t value) {
             const NodeId node = self.graph().producer(self.Value(value));
             return node ? std::optional(node.index) : std::nullopt;
           })
      .def("users",
           [](const View& self, uint32_t value) {
             const Graph& graph = self.graph();
             std::vector<std::optional<uint32_t>> users;
             for (UseId use = graph.first_use(self.Value(value)); use; use = graph.next_use(use))
               users.push_back(graph.user(use) ? std::optional(graph.user(use).index)
                                               : std::nullopt);
             return users;
           })
      .def("op", [](const View& self,
                    uint32_t node) { return self.graph().op_def(self.Node(node)).name; })
      .def("origin",
           [](const View& self, uint32_t node) {
             const Origin origin = self.graph().origin(self.Node(node));
             return std::pair(std::string(origin.source), std::string(origin.rule));
           })
      .def("args",
           [](const View& self, uint32_t node) {
             std::vector<Argument> args;
             for (const Param& param : self.graph().op_def(self.Node(node)).params)
               args.push_back(Encode(param.name, self.graph().arg({node}, std::ssize(args))));
             return args;
           })
      .def("spell",
           [](const View& self, uint32_t node, size_t index) {
             return ToString(self.graph().args(self.Node(node)).at(index));
           })
      .def("results", [](const View& self, uint32_t node) {
        Ids ids(self.graph().num_results(self.Node(node)));
        for (int i = 0; i < std::ssize(ids); ++i) ids[i] = self.graph().result({node}, i).index;
        return ids;
      });
}

void BindDraft(nb::module_& module) {
  nb::class_<Draft, View>(module, "Draft")
      .def(nb::init())
      .def(nb::init<Graph>())
      .def("copy", [](const Draft& self) { return Draft(self.graph()); })
      .def("graph", [](const Draft& self) { return self.graph(); })
      .def("set_metadata", [](Draft& self, const std::string& key,
                              const std::string& text) { self.edit().metadata()[key] = text; })
      .def("add_input", &AddInput, nb::arg("name"), nb::arg("type"), nb::arg("data") = nb::none(),
           nb::arg("strides") = Sizes(), nb::arg("is_weight") = false)
      .def("add_inlined", &AddInlined)
      .def("add_unknown", &AddUnknown, nb::arg("target"), nb::arg("operands"), nb::arg("call"),
           nb::arg("sizes"), nb::arg("results"), nb::arg("strides") = std::vector<Sizes>())
      .def(
          "add_output",
          [](Draft& self, uint32_t value, const Sizes& strides) {
            if (!strides.empty() &&
                strides.size() != self.graph().type(self.Value(value)).shape.size())
              throw Failure(Invalid("expected a stride for each dim, found ", IntsOf(strides)));
            self.edit().AddOutput({self.Value(value), IntsOf(strides)});
          },
          nb::arg("value"), nb::arg("strides") = Sizes())
      .def("add_write_back",
           [](Draft& self, int input, uint32_t value) {
             OrThrow(self.edit().AddWriteBack({input, self.Value(value)}));
           })
      .def(
          "label",
          [](Draft& self, uint32_t node, const std::string& name,
             const std::optional<std::string>& source) {
            self.edit().SetOrigin(self.Node(node), {source.value_or(name), ""});
            for (int i = 0; i < self.graph().num_results({node}); ++i)
              self.edit().SetName(self.graph().result({node}, i), name);
          },
          nb::arg("node"), nb::arg("name"), nb::arg("source") = nb::none())
      .def("add_declared", &AddDeclared)
      .def("canonicalize", [](Draft& self) { OrThrow(Canonicalize(self.edit())); })
      .def("respell", [](Draft& self) { OrThrow(Respell(self.edit())); })
      .def("computes",
           [](const Draft& self, const View& other, const Ids& arguments, const Ids& values) {
             return OrThrow(Computes(self.graph(), other.graph(), other.Values(arguments),
                                     other.Values(values)));
           })
      .def("agrees", [](const Draft& self, const Draft& other) {
        return SameOutputs(self.graph(), other.graph());
      });
}

// An operation is its number in SizeOp.
void BindSizes(nb::module_& module) {
  // The sizes that it gives are valid while it lives.
  struct Symbols {
    SymbolHolds holds;
  };
  nb::class_<Symbols>(module, "Symbols")
      .def(nb::init())
      .def("size",
           [](Symbols& self, const std::string& name, int64_t min, int64_t max, int64_t example) {
             return OrThrow(SizeOf({name, min, max, example}, self.holds));
           });
  module.def("parse_size", [](const std::string& text, const SymbolScope& symbols) {
    const absl::StatusOr<int64_t> size = ParsePythonSize(text, symbols);
    if (!size.ok()) throw Failure(Unimplemented(size.status().message()));
    return *size;
  });
  module.def("size_of_call", [](const std::string& function, const std::vector<int64_t>& operands,
                                int64_t recorded) {
    return SizeOfCall(function, Ints(operands.begin(), operands.end()), recorded);
  });
  module.def("is_symbolic", [](int64_t size) { return IsSymbolic(size); });
  module.def("combine_sizes", [](uint8_t op, int64_t a, int64_t b) {
    const int64_t size = op <= static_cast<uint8_t>(SizeOp::kLess)
                             ? Combine(static_cast<SizeOp>(op), a, b)
                             : kBadSize;
    if (size == kBadSize) throw Failure(Unimplemented(WhyBadSize(a, b).message()));
    return size;
  });
  module.def("size_parts", [](int64_t size) {
    if (!IsSymbolic(size) || size == kBadSize) throw Failure(Invalid("expected a symbolic size"));
    const SizeParts parts = PartsOf(size);
    if (const Symbol* symbol = parts.symbol)
      return nb::make_tuple(symbol->name, symbol->min, symbol->max, symbol->example);
    if (TakesFloat(parts.op))
      return nb::make_tuple(static_cast<int>(parts.op), parts.a, std::bit_cast<double>(parts.b));
    return nb::make_tuple(static_cast<int>(parts.op), parts.a, parts.b);
  });
}

}  // namespace

Argument Encode(const std::string& name, const Arg& arg) {
  const char* kind = kKinds.at(static_cast<size_t>(arg.kind()));
  if (arg.is_value()) return {name, kind, nb::cast(arg.value().index)};
  return {name, kind,
          arg.kind() == Arg::Kind::kValues ? nb::cast(IdsOf(arg.values())) : ToPython(arg)};
}

Arg Decode(const Argument& argument, uint32_t id_limit) {
  const auto& [name, kind, held] = argument;
  const auto checked = [&](uint32_t id) {
    if (id >= id_limit) throw Failure(Invalid("there is no value ", id));
    return ValueId{id};
  };
  if (kind == "value") return checked(nb::cast<uint32_t>(held));
  if (kind == "bool") return nb::cast<bool>(held);
  if (kind == "int") return nb::cast<int64_t>(held);
  if (kind == "float") return nb::cast<double>(held);
  if (kind == "dtype") return DTypeNamed(nb::cast<std::string>(held));
  if (kind == "str") return nb::cast<std::string>(held);
  if (kind == "ints") return IntsOf(nb::cast<Sizes>(held));
  if (kind != "values") return {};
  const auto ids = nb::cast<Ids>(held);
  std::vector<ValueId> values(ids.size());
  std::ranges::transform(ids, values.begin(), checked);
  return values;
}

void BindViews(nb::module_& module) {
  BindView(module);
  BindDraft(module);
  BindSizes(module);
  BindImporter(module);
  module.attr("empty_schema") = std::string(kEmptySchema);
  module.def("is_dtype", [](const std::string& name) { return ParseDType(name).has_value(); });
}

}  // namespace graphopt::python
