#include "python/src/functions.h"

#include <algorithm>
#include <utility>

#include "ir/internal/core/views.h"
#include "ir/internal/sizes/size_expr.h"
#include "runtime/internal/interface.h"

namespace graphopt::python {
namespace {

// As many as the runtime keeps plans.
constexpr size_t kKeptBindings = 64;

}  // namespace

Function::Function(std::unique_ptr<Guest> guest, nb::object hooks)
    : guest_(std::move(guest)), hooks_(std::move(hooks)), symbols_(SymbolsOf(guest_->graph())) {
  const Graph& graph = guest_->graph();
  for (int i = 0; i < std::ssize(graph.inputs()); ++i) {
    const Input& input = graph.inputs()[i];
    if (!Interface::IsSupplied(input)) continue;
    arguments_.push_back({i, graph.type(input.value).dtype, graph.IsWritten(input.value)});
    writes_ = writes_ || arguments_.back().written;
  }
}

void Function::PlanExamples() {
  const Graph& graph = guest_->graph();
  std::vector<Layout> layouts;
  for (const Argument& argument : arguments_) {
    const Input& input = graph.inputs()[argument.input];
    Layout& layout = layouts.emplace_back(
        Layout{{argument.dtype, Evaluate(graph.type(input.value).shape)}, Evaluate(input.strides)});
    if (layout.strides.size() != layout.type.shape.size())
      layout.strides = StridedView::Dense(layout.type.shape).strides;
  }
  SizeBindings sizes;
  for (const Symbol& symbol : symbols_) sizes[symbol.name] = symbol.example;
  latest_ = Bind(layouts, std::move(sizes));
}

std::shared_ptr<Binding> Function::BindingFor(const std::vector<int64_t>& signature) {
  if (const auto known = bindings_.find(signature); known != bindings_.end())
    return latest_ = known->second;
  const int64_t* next = signature.data() + 1;
  SizeBindings sizes;
  for (int64_t i = 0, count = *next++; i < count; ++i) sizes[symbols_.at(i).name] = *next++;
  std::vector<Layout> layouts;
  // BindSizes reads only types, but skips a tensor without memory.
  const auto unread = std::make_shared<std::byte>();
  TensorMap types;
  for (const Argument& argument : arguments_) {
    const int64_t rank = *next++;
    const TensorType type{argument.dtype, Ints(next, next + rank)};
    if (sizes.empty()) types[NameOf(layouts.size())] = Tensor::Borrowing(type, unread);
    layouts.push_back({type, Ints(next + rank, next + 2 * rank)});
    next += 2 * rank;
  }
  if (sizes.empty()) sizes = OrThrow(BindSizes(guest_->graph(), types));
  std::shared_ptr<Binding> binding = Bind(layouts, std::move(sizes));
  if (bindings_.size() >= kKeptBindings) bindings_.clear();
  return latest_ = bindings_[signature] = std::move(binding);
}

std::shared_ptr<Binding> Function::Bind(const std::vector<Layout>& layouts, SizeBindings sizes) {
  const Graph& graph = guest_->graph();
  auto binding = std::make_shared<Binding>();
  Shapes shapes{std::move(sizes)};
  for (size_t i = 0; i < layouts.size(); ++i) {
    const auto& [type, strides] = layouts[i];
    const Ints shape =
        Evaluate(graph.type(graph.inputs()[arguments_[i].input].value).shape, shapes.sizes);
    if (shape != type.shape) {
      throw Failure(Invalid("input '", NameOf(i), "': expected ", TensorType{type.dtype, shape},
                            ", found ", type));
    }
    binding->spans.push_back(layouts[i].span() * SizeBytes(type.dtype));
    binding->copied.push_back(arguments_[i].written && !layouts[i].IsDense());
    if (binding->copied.back() || StridedView{shape, strides}.IsDense()) continue;
    Ints& own = shapes.strides[arguments_[i].input] = strides;
    for (size_t dim = 0; dim < shape.size(); ++dim) own[dim] = shape[dim] == 1 ? 0 : own[dim];
  }
  std::vector<std::string> warnings;
  {
    const nb::gil_scoped_release released;
    binding->contract = OrThrow(guest_->PlanFor(shapes));
    warnings = guest_->warnings();
  }
  hooks_.attr("planned")(warnings);
  binding->makers.resize(binding->contract->blocks.size());
  for (const Output& output : graph.outputs()) {
    binding->constants.push_back(
        output.arg.is_value() ? nb::object() : ToPython(EvaluateArg(output.arg, shapes.sizes)));
  }
  return binding;
}

}  // namespace graphopt::python
