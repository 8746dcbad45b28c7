// The module, and how errors leave it.
#include "python/src/bindings.h"

namespace graphopt::python {
namespace {

void Translate(const std::exception_ptr& exception, void* /*payload*/) {
  try {
    std::rethrow_exception(exception);
  } catch (const Failure& failure) {
    const absl::Status& status = failure.status;
    const char* name = absl::IsInvalidArgument(status) ? "InvalidError"
                       : absl::IsUnimplemented(status) ? "UnsupportedError"
                                                       : "Error";
    // A message may quote a damaged file.
    const nb::object message = nb::bytes(status.message().data(), status.message().size())
                                   .attr("decode")("utf-8", "backslashreplace");
    PyErr_SetObject(nb::module_::import_("graphopt._errors").attr(name).ptr(), message.ptr());
  }
}

}  // namespace
}  // namespace graphopt::python

NB_MODULE(_core, module) {
  namespace python = graphopt::python;
  // PyTorch's caches hold compiled graphs until the process ends.
  nanobind::set_leak_warnings(false);
  nanobind::register_exception_translator(python::Translate);
  module.attr("version") = GRAPHOPT_VERSION;
  python::BindTensors(module);
  python::BindGraphs(module);
  python::BindRules(module);
  python::BindTracedRules(module);
  python::BindExecutables(module);
  python::BindAudits(module);
}
