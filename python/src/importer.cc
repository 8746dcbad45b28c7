// The importer, for the FX graphs that Python walks. Ids here name recorded tensors.
#include "ir/internal/import/importer.h"

#include "ir/internal/core/dtypes.h"
#include "ir/internal/sizes/size_expr.h"
#include "python/src/views.h"

namespace graphopt::python {
namespace {

using Arguments = std::vector<Argument>;
using Results = std::vector<std::optional<uint32_t>>;

class BoundImporter {
 public:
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
    return Counted(importer_.Declare(std::move(tensor)));
  }

  void AddInput(uint32_t tensor) {
    OrThrow(importer_.AddInput({.name = importer_.recorded(Checked(tensor)).name}, {tensor}, ""));
  }

  std::string TryCall(const std::string& target, const Arguments& args, int positional,
                      const Results& results, const std::string& source) {
    RecordedCall call{target, Named(args), positional, {}, source};
    for (const auto& result : results)
      call.results.push_back(result ? Checked(*result) : ValueId{});
    return OrThrow(importer_.TryCall(call));
  }

  uint32_t AddScalar(const std::string& op, const Arguments& args, const std::string& name,
                     const std::string& dtype, const std::string& source) {
    const RecordedCall call{op, Named(args), 0, {}, source};
    return Counted(OrThrow(importer_.AddScalar(op, call, name, DTypeNamed(dtype))));
  }

  void AddOutput(const Argument& output) { OrThrow(importer_.AddOutput(Decode(output, limit_))); }

  Draft Finish() {
    OrThrow(importer_.Finish());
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

  std::vector<NamedArg> Named(const Arguments& args) const {
    std::vector<NamedArg> named;
    named.reserve(args.size());
    for (const Argument& arg : args) named.push_back({std::get<0>(arg), Decode(arg, limit_)});
    return named;
  }

  Draft draft_;
  Importer importer_{draft_.edit()};
  uint32_t limit_ = 0;
};

}  // namespace

void BindImporter(nb::module_& module) {
  nb::class_<BoundImporter>(module, "Importer")
      .def(nb::init())
      .def("declare", &BoundImporter::Declare)
      .def("add_input", &BoundImporter::AddInput)
      .def("try_call", &BoundImporter::TryCall)
      .def("add_scalar", &BoundImporter::AddScalar)
      .def("add_output", &BoundImporter::AddOutput)
      .def("finish", &BoundImporter::Finish);
}

}  // namespace graphopt::python
