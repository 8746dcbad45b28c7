// The importer, for the FX graphs that Python walks. Ids here name recorded tensors.
#include <nanobind/stl/map.h>

#include "ir/internal/core/dtypes.h"
#include "ir/internal/core/lineage.h"
#include "ir/internal/formats/program_importer.h"
#include "python/src/views.h"

namespace graphopt::python {
namespace {

using Arguments = std::vector<Argument>;
using Results = std::vector<std::optional<uint32_t>>;
using Names = std::vector<std::string>;
// A qualified name, whether it is persistent, the elements, and their storage and offset in it.
using Weight = std::tuple<std::string, bool, Tensor, std::string, int64_t>;

class BoundImporter {
 public:
  explicit BoundImporter(const std::string& default_dtype) {
    importer_.default_dtype = DTypeNamed(default_dtype);
  }

  uint32_t Declare(const std::string& name, const std::string& dtype, const Sizes& shape,
                   const Sizes& strides, int64_t offset, const std::string& device) {
    const StridedView layout{IntsOf(shape), IntsOf(strides), offset};
    RecordedTensor tensor{name,
                          DTypeNamed(dtype),
                          {Evaluate(layout.shape), Evaluate(layout.strides), Evaluate(offset)},
                          device};
    if (tensor.layout != layout) tensor.symbolic = layout;
    OrThrow(CheckType(tensor.type()));
    if (shape.size() != strides.size()) throw Failure(Invalid("bad strides ", layout.strides));
    return Counted(importer_.DeclareTensor(std::move(tensor)));
  }

  void AddInput(uint32_t tensor, const std::string& kind, bool requires_grad,
                const std::optional<Weight>& weight) {
    Input input;
    std::string storage;
    if (weight) {
      int64_t offset = 0;
      std::tie(input.target, input.persistent, input.data, storage, offset) = *weight;
      importer_.SetOffset(Checked(tensor), offset);
    }
    OrThrow(importer_.AddTensorInput(kind, input, Checked(tensor), storage, requires_grad));
  }

  void AddFixedInput(const Argument& input) {
    OrThrow(importer_.AddFixedInput(std::get<0>(input), Decode(input, 0)));
  }

  void AddInputGuard(const std::string& text, const SymbolScope& symbols) {
    OrThrow(importer_.AddInputGuard(text, symbols));
  }

  bool Knows(const std::string& target) const { return importer_.Knows(target); }

  std::string TryCall(const std::string& target, const Arguments& args, int positional,
                      const Results& results, const std::string& source) {
    return OrThrow(importer_.TryCall({target, Named(args), positional, Checked(results), source}));
  }

  uint32_t AddNumber(const std::string& target, const Arguments& args, const std::string& name,
                     const std::string& dtype, const std::string& source) {
    const RecordedCall call{target, Named(args), 0, {}, source};
    return Counted(OrThrow(importer_.AddNumber(call, name, DTypeNamed(dtype))));
  }

  void AddUnknown(const std::string& target, const std::string& text, const Ids& operands,
                  const Ids& results, const Sizes& sizes, const std::string& source,
                  const std::string& reason) {
    OrThrow(importer_.AddUnknownCall(
        {target, text, Checked(operands), Checked(results), IntsOf(sizes), source, reason}));
  }

  void SetLastUse(uint32_t tensor, int64_t position) {
    importer_.SetLastUse(Checked(tensor), position);
  }
  void SetPosition(int64_t position) { importer_.SetPosition(position); }
  void TrackTensors() { StartLineage(draft_.edit()); }
  void SetScope(const std::string& scope) { importer_.scope = scope; }
  void EnterAutocast(const std::string& device, bool enabled) {
    importer_.EnterAutocast(device, enabled);
  }
  void LeaveAutocast() { importer_.LeaveAutocast(); }

  void EnterBranch(const Argument& predicate, bool when) {
    OrThrow(importer_.EnterBranch(Decode(predicate, limit_), when));
  }
  void LeaveBranch() { importer_.LeaveBranch(); }
  void JoinBranches(const Argument& predicate, const Arguments& if_true, const Arguments& if_false,
                    const Results& results) {
    const auto unnamed = [&](const Arguments& given) {
      Args args;
      for (const Argument& arg : given) args.push_back(Decode(arg, limit_));
      return args;
    };
    OrThrow(importer_.JoinBranches(Decode(predicate, limit_), unnamed(if_true), unnamed(if_false),
                                   Checked(results)));
  }

  // The argument's name is its target.
  void AddOutput(const std::string& kind, const Argument& output) {
    OrThrow(importer_.AddResult(kind, std::get<0>(output), Decode(output, limit_)));
  }

  Draft Finish(const std::string& in_spec, const std::string& out_spec, const Names& arg_names,
               const std::map<std::string, Names>& named_tuples, const std::string& custom) {
    Convention nesting;
    nesting.in_spec = in_spec;
    nesting.out_spec = out_spec;
    nesting.forward_arg_names = arg_names;
    nesting.named_tuples.assign(named_tuples.begin(), named_tuples.end());
    nesting.custom = custom;
    OrThrow(importer_.FinishProgram(std::move(nesting)));
    return draft_;
  }

 private:
  uint32_t Counted(ValueId tensor) {
    limit_ = tensor.index + 1;
    return tensor.index;
  }

  ValueId Checked(uint32_t tensor) const {
    if (tensor >= limit_) throw Failure(Invalid("there is no tensor ", tensor));
    return {tensor};
  }

  template <typename Id>
  std::vector<ValueId> Checked(const std::vector<Id>& tensors) const {
    std::vector<ValueId> ids;
    ids.reserve(tensors.size());
    for (const std::optional<uint32_t> tensor : tensors)
      ids.push_back(tensor ? Checked(*tensor) : ValueId{});
    return ids;
  }

  std::vector<NamedArg> Named(const Arguments& args) const {
    std::vector<NamedArg> named;
    named.reserve(args.size());
    for (const Argument& arg : args) named.push_back({std::get<0>(arg), Decode(arg, limit_)});
    return named;
  }

  Draft draft_;
  ProgramImporter importer_{draft_.edit()};
  uint32_t limit_ = 0;
};

}  // namespace

void BindImporter(nb::module_& module) {
  nb::class_<BoundImporter>(module, "Importer")
      .def(nb::init<std::string>(), nb::arg("default_dtype"))
      .def("declare", &BoundImporter::Declare)
      .def("add_input", &BoundImporter::AddInput, nb::arg("tensor"), nb::arg("kind") = "user_input",
           nb::arg("requires_grad") = false, nb::arg("weight") = nb::none())
      .def("add_fixed_input", &BoundImporter::AddFixedInput)
      .def("add_input_guard", &BoundImporter::AddInputGuard)
      .def("knows", &BoundImporter::Knows)
      .def("try_call", &BoundImporter::TryCall)
      .def("add_number", &BoundImporter::AddNumber)
      .def("add_unknown", &BoundImporter::AddUnknown)
      .def("set_last_use", &BoundImporter::SetLastUse)
      .def("set_position", &BoundImporter::SetPosition)
      .def("track_tensors", &BoundImporter::TrackTensors)
      .def("set_scope", &BoundImporter::SetScope)
      .def("enter_autocast", &BoundImporter::EnterAutocast)
      .def("leave_autocast", &BoundImporter::LeaveAutocast)
      .def("enter_branch", &BoundImporter::EnterBranch)
      .def("leave_branch", &BoundImporter::LeaveBranch)
      .def("join_branches", &BoundImporter::JoinBranches)
      .def("add_output", &BoundImporter::AddOutput)
      .def("finish", &BoundImporter::Finish, nb::arg("in_spec") = "", nb::arg("out_spec") = "",
           nb::arg("arg_names") = Names(), nb::arg("named_tuples") = std::map<std::string, Names>(),
           nb::arg("custom") = "");
}

}  // namespace graphopt::python
