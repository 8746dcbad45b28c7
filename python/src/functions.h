// A graph that Python calls by position, with its own arrays and in their allocator's memory.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "python/src/arrays.h"

namespace graphopt::python {

// A plan, for arguments of certain shapes and strides.
struct Binding {
  std::shared_ptr<const Contract> contract;
  // By argument: the bytes from its first element to its last, and whether the plan needs a copy.
  std::vector<int64_t> spans;
  std::vector<bool> copied;
  std::vector<nb::object> makers;     // by block, once they are needed
  std::vector<nb::object> constants;  // by output: null for a tensor
  // What Hooks.recognizer gave, once it is asked, and the symbols' values in that call.
  nb::object recognizes;
  std::vector<int64_t> sizes;
};

// Its arguments are the graph's inputs that have a value and no data. Use it with the GIL held.
class Function {
 public:
  struct Argument {
    int input;
    DType dtype;
    bool written;
  };

  // `hooks` is a graphopt._plans.Hooks.
  Function(std::unique_ptr<Guest> guest, nb::object hooks);

  Guest& guest() const { return *guest_; }
  const nb::object& hooks() const { return hooks_; }
  const std::vector<Argument>& arguments() const { return arguments_; }
  const std::string& NameOf(size_t argument) const {
    return guest_->graph().inputs()[arguments_[argument].input].name;
  }
  bool writes() const { return writes_; }
  const std::vector<Symbol>& symbols() const { return symbols_; }
  // Of the latest call, or else of the example sizes.
  const std::shared_ptr<Binding>& latest() const { return latest_; }
  const PlanSummary& plan() const { return latest_->contract->summary; }

  // Plans the example sizes, with the strides that the graph records.
  void PlanExamples();
  // The signature is the library's address, the number of symbols whose values are given, those
  // values, and then each argument as Library::Read() gives it.
  std::shared_ptr<Binding> BindingFor(const std::vector<int64_t>& signature);

 private:
  std::shared_ptr<Binding> Bind(const std::vector<Layout>& layouts, SizeBindings sizes);

  const std::unique_ptr<Guest> guest_;
  const nb::object hooks_;
  const std::vector<Symbol> symbols_;
  std::vector<Argument> arguments_;
  bool writes_ = false;
  std::map<std::vector<int64_t>, std::shared_ptr<Binding>> bindings_;
  std::shared_ptr<Binding> latest_;
};

}  // namespace graphopt::python
