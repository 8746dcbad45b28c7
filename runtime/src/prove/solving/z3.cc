#include "runtime/src/prove/solving/z3.h"

#include <dlfcn.h>

#include <mutex>

#include "ir/internal/support/status.h"
#include "runtime/src/prove/terms/term.h"

namespace graphopt::prove {

// From z3_api.h, so that building needs no part of Z3.
struct Z3Library {
  void* (*make_context)(void* config) = nullptr;
  void (*delete_context)(void* context) = nullptr;
  void (*set_error_handler)(void* context, void* handler) = nullptr;
  const char* (*evaluate)(void* context, const char* commands) = nullptr;
};

namespace {

// Z3 does not count all of its work.
constexpr int kMostMilliseconds = 30'000;
constexpr int64_t kMostWastedEffort = 60'000'000;

// It is never unloaded.
absl::StatusOr<Z3Library> LoadZ3() {
  void* library = dlopen("libz3.so.4", RTLD_NOW | RTLD_LOCAL);
  Z3Library z3;
  const auto find = [&]<typename F>(F& function, const char* name) {
    return library != nullptr && (function = reinterpret_cast<F>(dlsym(library, name))) != nullptr;
  };
  if (find(z3.make_context, "Z3_mk_context") && find(z3.delete_context, "Z3_del_context") &&
      find(z3.set_error_handler, "Z3_set_error_handler") &&
      find(z3.evaluate, "Z3_eval_smtlib2_string"))
    return z3;
  return absl::FailedPreconditionError(
      Cat("proofs need Z3, which is the package libz3-4 on Debian and Ubuntu: ", dlerror()));
}

}  // namespace

absl::StatusOr<std::unique_ptr<Z3>> Z3::Open() {
  static const auto* const kLibrary = new absl::StatusOr<Z3Library>(LoadZ3());
  GO_RETURN_IF_ERROR(kLibrary->status());
  return std::unique_ptr<Z3>(new Z3(**kLibrary));
}

Z3::Z3(const Z3Library& library) : library_(library), context_(nullptr) {}

Z3::~Z3() {
  if (context_ != nullptr) library_.delete_context(context_);
}

std::string Z3::Send(const std::string& commands) {
  if (context_ == nullptr) {
    context_ = library_.make_context(nullptr);
    library_.set_error_handler(context_, nullptr);
  }
  std::string reply = library_.evaluate(context_, commands.c_str());
  while (reply.ends_with('\n')) reply.pop_back();
  return reply;
}

const Answer& Z3::Solve(const std::string& script, std::string_view tactic, int64_t effort,
                        const std::vector<std::string>& wanted) {
  const std::string question =
      Cat("(set-option :rlimit ", effort, ")\n(push)\n", script, "(check-sat-using (try-for ",
          tactic, " ", kMostMilliseconds, "))\n");
  const auto [entry, is_new] = answers_.try_emplace(question);
  Answer& answer = entry->second;
  if (!is_new) return answer;
  // Z3's options belong to the whole process.
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  const std::string reply = Send(question);
  answer.kind = reply == "unsat" ? Answer::Kind::kNone
                : reply == "sat" ? Answer::Kind::kSome
                                 : Answer::Kind::kUnknown;
  for (const std::string& name : wanted) {
    if (answer.is_some()) answer.values.push_back(Send(Cat("(eval ", name, " :completion true)")));
  }
  Send("(pop)");
  if (answer.kind == Answer::Kind::kUnknown && (wasted_effort_ += effort) > kMostWastedEffort)
    throw TooMuchWork{};
  return answer;
}

}  // namespace graphopt::prove
