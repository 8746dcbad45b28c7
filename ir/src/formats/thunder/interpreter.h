// Steps through one function of a trace, and adds what it would compute to a graph.
#pragma once

#include <functional>
#include <string>
#include <string_view>

#include "ir/src/formats/thunder/builder.h"
#include "ir/src/formats/thunder/listing.h"

namespace graphopt::thunder {

// Gives the input that a part of an argument becomes when the function names it. `path` is the
// argument's text, followed by the part's position if it is an item.
using MakeInput = std::function<absl::StatusOr<Object>(
    const std::string& name, const std::string& path, const Annotation& annotation)>;

// Gives what the function returns. There is one of `args` for each parameter.
absl::StatusOr<Object> Interpret(Builder& builder, const Function& function, const Objects& args,
                                 const MakeInput& make_input, std::string_view file_name);

}  // namespace graphopt::thunder
