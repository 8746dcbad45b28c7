// Finds Thunder's functions in text as people paste it. Indentation counts for nothing.
#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "ir/src/formats/thunder/python.h"

namespace graphopt::thunder {

// What the comments say of each name, such as "cuda:0 f32[2, 3]".
using Annotations = std::map<std::string, std::string, std::less<>>;

struct Statement {
  int line = 0;
  Expr target = {};
  Expr value = {};
  Annotations annotations = {};
  // The comments beneath a call, which compute the same in simpler symbols.
  std::vector<Statement> body = {};
  // Why the body could not be read, which matters only if it is needed.
  absl::Status body_error = {};
};

struct Function {
  int line = 0;
  std::string name;
  // With their stars.
  std::vector<std::string> params;
  Annotations annotations;
  std::vector<Statement> statements;
  Statement result;
};

// Gives the forward and backward functions, and skips the prose and other code around them.
absl::StatusOr<std::vector<Function>> ReadListing(std::string_view text,
                                                  std::string_view file_name);

// Gives the comments beneath one line of code the nesting with which Thunder printed them.
absl::StatusOr<std::vector<Statement>> Nest(std::vector<Statement> lines);

}  // namespace graphopt::thunder
