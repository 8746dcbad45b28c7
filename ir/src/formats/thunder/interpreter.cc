#include "ir/src/formats/thunder/interpreter.h"

#include <algorithm>
#include <filesystem>
#include <map>
#include <ranges>
#include <set>
#include <utility>

#include "ir/src/formats/thunder/symbols.h"

namespace graphopt::thunder {
namespace {

using Kind = Object::Kind;

// No trace names a collection that is nested deeper. The limit bounds `a = (a, a)`.
constexpr int kMaxCollectionDepth = 4;

bool IsDeeperThan(const Object& object, int depth) {
  return depth < 0 ||
         std::ranges::any_of(
             object.items, [&](const Object& item) { return IsDeeperThan(item, depth - 1); });
}

// Whether a value is what its comment says.
absl::Status Check(std::string_view name, const Object& value, const Annotation& annotation,
                   bool is_computed) {
  if (!annotation.tensor) return absl::OkStatus();
  // A subclass is typed as the tensor that it stands for, and no op can read a workspace.
  if (value.kind == Kind::kSubclass || value.text == kWorkspace) return absl::OkStatus();
  if (value.is_tensor() && value.type() == *annotation.tensor) return absl::OkStatus();
  // Thunder has two slips, both of i64. It calls the count in the gradient of amax a bool, and the
  // saved indices of max_pool floats.
  if (value.is_tensor() && value.type() == TensorType{DType::kI64, annotation.tensor->shape} &&
      (annotation.tensor->dtype == DType::kBool || !is_computed)) {
    return absl::OkStatus();
  }
  return Invalid("'", name, "' is recorded as ", *annotation.tensor, " but is ", value);
}

class Interpreter {
 public:
  Interpreter(Builder& builder, const Function& function, const MakeInput& make_input,
              std::string_view file_name)
      : builder_(builder), function_(function), make_input_(make_input), file_name_(file_name) {
    for (const Statement& statement : function.statements) {
      const Expr& value = statement.value;
      if (value.kind == Expr::Kind::kSubscript) collections_.insert(value.items[0].name);
      if (value.kind == Expr::Kind::kName && statement.target.kind == Expr::Kind::kSequence) {
        collections_.insert(value.name);
      }
    }
  }

  absl::StatusOr<Object> Run(const Objects& args) {
    scopes_.emplace_back();
    const Statement header{.line = function_.line};
    for (size_t i = 0; i < args.size(); ++i) {
      const std::string& param = function_.params[i];
      const std::string name = param.substr(param.find_first_not_of('*'));
      if (name != param) collections_.insert(name);
      const Expr target{.kind = Expr::Kind::kName, .name = name};
      GO_RETURN_IF_ERROR(Place(Assign(header, target, args[i]), header));
    }
    for (const Statement& statement : function_.statements) GO_RETURN_IF_ERROR(Execute(statement));
    const NodeId last = builder_.graph().last();
    absl::StatusOr<Object> result = Evaluate(function_.result.value, environment_);
    GO_RETURN_IF_ERROR(Place(result.status(), function_.result));
    SetOrigins(last, function_.result);
    return result;
  }

 private:
  using Scope = std::map<std::string, Object, std::less<>>;

  absl::Status Place(const absl::Status& status, const Statement& statement) const {
    if (statement.value.kind != Expr::Kind::kCall) {
      return At(status, file_name_, ":", statement.line);
    }
    return At(status, file_name_, ":", statement.line, ": ", statement.value.name);
  }

  void SetOrigins(NodeId after, const Statement& statement) {
    Graph& graph = builder_.graph();
    const std::string source = Cat(base_name_, ":", statement.line);
    for (NodeId node = graph.last(); node != after; node = graph.previous(node)) {
      graph.SetOrigin(node, {source, ""});
    }
  }

  const Object* Find(std::string_view name) const {
    for (const Scope& scope : std::views::reverse(scopes_)) {
      if (const auto found = scope.find(name); found != scope.end()) return &found->second;
    }
    return nullptr;
  }

  absl::StatusOr<Annotation> AnnotationOf(const Statement& statement, std::string_view name) const {
    if (const auto own = statement.annotations.find(name); own != statement.annotations.end()) {
      return ParseAnnotation(own->second);
    }
    // The names inside a body are its own.
    const auto found = function_.annotations.find(name);
    if (found == function_.annotations.end() || scopes_.size() > 1) return Annotation{};
    return ParseAnnotation(found->second);
  }

  // Pairs each name of a target with its part of the value, and checks it.
  absl::Status Match(const Statement& statement, const Expr& target, Object value, Scope& names) {
    const bool is_call = statement.value.kind == Expr::Kind::kCall;
    if (target.kind == Expr::Kind::kSequence) {
      const size_t count = target.items.size();
      if (value.kind == Kind::kArgument) {
        for (size_t i = 0; i < count; ++i) {
          value.items.push_back(Object::Named(Kind::kArgument, Cat(value.text, i)));
        }
      } else if (value.is_tensor() && count == 1 && is_call) {
        value = Object(Kind::kSequence, {value});
      } else if (!value.is_sequence() || value.items.size() < count ||
                 (value.items.size() > count && !value.has_side_results)) {
        return Invalid("expected ", count, " values to unpack, found ", value);
      }
      for (size_t i = 0; i < count; ++i) {
        GO_RETURN_IF_ERROR(Match(statement, target.items[i], std::move(value.items[i]), names));
      }
      return absl::OkStatus();
    }
    if (target.kind != Expr::Kind::kName || target.name == "_") return absl::OkStatus();
    GO_ASSIGN_OR_RETURN(const Annotation annotation, AnnotationOf(statement, target.name));
    if (!annotation.is_collection && !collections_.contains(target.name)) {
      if (value.has_side_results) value = Object(value.items[0]);
      if (value.kind == Kind::kArgument) {
        GO_ASSIGN_OR_RETURN(value, make_input_(target.name, value.text, annotation));
      }
    }
    GO_RETURN_IF_ERROR(Check(target.name, value, annotation, is_call));
    if (IsDeeperThan(value, kMaxCollectionDepth)) {
      return Invalid("'", target.name, "' is nested deeper than ", kMaxCollectionDepth);
    }
    GO_RETURN_IF_ERROR(CountItems(value, named_items_));
    names[target.name] = std::move(value);
    return absl::OkStatus();
  }

  // After a failure no name has changed.
  absl::Status Assign(const Statement& statement, const Expr& target, Object value) {
    Scope names;
    GO_RETURN_IF_ERROR(Match(statement, target, std::move(value), names));
    for (auto& [name, part] : names) {
      if (part.is_tensor()) {
        GO_ASSIGN_OR_RETURN(const ValueId id, builder_.Read(part));
        if (builder_.graph().name(id).empty()) builder_.graph().SetName(id, name);
      }
      scopes_.back()[name] = std::move(part);
    }
    return absl::OkStatus();
  }

  absl::Status Execute(const Statement& statement) {
    environment_.copied_items = 0;
    const NodeId last = builder_.graph().last();
    const int64_t writes = builder_.num_writes();
    absl::StatusOr<Object> value = Evaluate(statement.value, environment_);
    absl::Status status =
        value.ok() ? Assign(statement, statement.target, *std::move(value)) : value.status();
    // A write cannot be taken back, so after one there is no second way.
    if (!status.ok() && statement.value.kind == Expr::Kind::kCall &&
        builder_.num_writes() == writes) {
      GO_RETURN_IF_ERROR(statement.body_error);
      if (!statement.body.empty()) {
        SetOrigins(last, statement);
        return ExecuteBody(statement);
      }
      if (absl::IsUnimplemented(status)) status = PassThrough(statement, status);
    }
    SetOrigins(last, statement);
    return Place(status, statement);
  }

  absl::Status ExecuteBody(const Statement& statement) {
    scopes_.emplace_back();
    for (const Statement& inner : statement.body) GO_RETURN_IF_ERROR(Execute(inner));
    Scope results;
    for (const std::string_view name : NamesIn(statement.target)) {
      const Object* value = Find(name);
      if (value == nullptr) {
        return Place(Invalid("the comments beneath it do not compute '", name, "'"), statement);
      }
      results.emplace(name, *value);
    }
    scopes_.pop_back();
    for (auto& [name, value] : results) {
      const Expr target{.kind = Expr::Kind::kName, .name = name};
      GO_RETURN_IF_ERROR(Place(Assign(statement, target, std::move(value)), statement));
    }
    return absl::OkStatus();
  }

  // For a call that is not understood, for the reason `why`, and has no body.
  absl::Status PassThrough(const Statement& statement, const absl::Status& why) {
    const std::string& symbol = statement.value.name;
    GO_ASSIGN_OR_RETURN(const Objects args, EvaluateItems(statement.value, environment_));
    const std::vector<std::string_view> operands = NamesIn(statement.value);
    std::vector<std::string_view> names;
    ResultTypes types;
    // Such as ltorch.dim(x).
    bool only_asks = statement.target.kind != Expr::Kind::kConstant && !symbol.ends_with('_') &&
                     (symbol.starts_with("ltorch.") || symbol.starts_with("prims."));
    for (const std::string_view name : NamesIn(statement.target)) {
      // Thunder gives a result its operand's name where a symbol changed nothing.
      if (symbol.starts_with("ltorch.") && std::ranges::count(operands, name) > 0) continue;
      GO_ASSIGN_OR_RETURN(const Annotation annotation, AnnotationOf(statement, name));
      if (annotation.number) {
        // Thunder knew this number when it made the trace.
        scopes_.back()[std::string(name)] = *annotation.number;
        only_asks = true;
      } else if (annotation.tensor) {
        names.push_back(name);
        types.push_back(*annotation.tensor);
      } else {
        return Unimplemented(why.message(), ", and the trace has neither a body in comments ",
                             "beneath it nor a type for '", name, "'");
      }
    }
    if (names.empty() && only_asks) return absl::OkStatus();
    GO_ASSIGN_OR_RETURN(const Objects results, builder_.CallUnknown(symbol, args, types));
    for (size_t i = 0; i < names.size(); ++i) {
      const Expr target{.kind = Expr::Kind::kName, .name = std::string(names[i])};
      GO_RETURN_IF_ERROR(Assign(statement, target, results[i]));
    }
    return absl::OkStatus();
  }

  Builder& builder_;
  const Function& function_;
  const MakeInput& make_input_;
  std::string_view file_name_;
  std::string base_name_ = std::filesystem::path(file_name_).filename().string();
  // The names that the function unpacks.
  std::set<std::string, std::less<>> collections_;
  // The function's, and then one for each body that is under way.
  std::vector<Scope> scopes_;
  int64_t named_items_ = 0;
  Environment environment_{[this](std::string_view name) { return Find(name); },
                           [this](const std::string& symbol, const Objects& args) {
                             return CallSymbol(builder_, symbol, args);
                           }};
};

}  // namespace

absl::StatusOr<Object> Interpret(Builder& builder, const Function& function, const Objects& args,
                                 const MakeInput& make_input, std::string_view file_name) {
  return Interpreter(builder, function, make_input, file_name).Run(args);
}

}  // namespace graphopt::thunder
