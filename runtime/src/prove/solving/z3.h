// Z3, which is loaded by the first proof, and spoken to in SMT-LIB.
#pragma once

#include <memory>
#include <string>
#include <unordered_map>
#include <vector>

#include "absl/status/statusor.h"

namespace graphopt::prove {

struct Answer {
  enum class Kind : uint8_t { kNone, kSome, kUnknown };

  Kind kind = Kind::kUnknown;
  // For kSome, the values that were asked for, as Z3 prints them.
  std::vector<std::string> values = {};

  bool is_none() const { return kind == Kind::kNone; }
  bool is_some() const { return kind == Kind::kSome; }
};

class Z3 {
 public:
  // FailedPrecondition if the library is not installed.
  static absl::StatusOr<std::unique_ptr<Z3>> Open();
  Z3(const Z3&) = delete;
  Z3& operator=(const Z3&) = delete;
  ~Z3();

  // Whether some values satisfy the script. `effort` is in Z3's own steps, so that the answer does
  // not depend on the machine. Throws TooMuchWork once many questions have gone unanswered.
  const Answer& Solve(const std::string& script, std::string_view tactic, int64_t effort,
                      const std::vector<std::string>& wanted);

 private:
  explicit Z3(const struct Z3Library& library);
  std::string Send(const std::string& commands);

  const Z3Library& library_;
  void* context_;
  std::unordered_map<std::string, Answer> answers_;
  int64_t wasted_effort_ = 0;
};

}  // namespace graphopt::prove
