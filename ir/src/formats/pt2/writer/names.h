// Names for the variables of the Python code that PyTorch generates from a program.
#pragma once

#include <string>
#include <string_view>
#include <unordered_map>
#include <unordered_set>

namespace graphopt::pt2 {

// Every name that it gives is a distinct identifier.
class Names {
 public:
  // The hint itself where Python allows, since callers know inputs by name. Inputs come first.
  std::string ForInput(std::string_view hint);
  std::string ForValue(std::string_view hint);
  void Reserve(std::string_view name) { taken_.emplace(name); }

 private:
  std::unordered_set<std::string> taken_;
  std::unordered_map<std::string, int> suffixes_;
};

// Whether ExportedProgram.module() renames an input, which then cannot be a mutation's target.
bool IsRenamedByModule(std::string_view name);

}  // namespace graphopt::pt2
