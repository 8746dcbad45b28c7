#include "ir/src/formats/pt2/declared/pure_call.h"

#include <algorithm>
#include <iterator>
#include <map>
#include <utility>

#include "absl/strings/numbers.h"
#include "ir/internal/import/purifier.h"
#include "ir/internal/ops/declared.h"
#include "ir/internal/ops/ops.h"
#include "ir/internal/ops/signature.h"
#include "ir/internal/sizes/size_expr.h"
#include "ir/src/formats/pt2/pt2_values.h"
#include "ir/src/formats/pt2/writer/hand_back/edits.h"
#include "ir/src/formats/pt2/writer/layouts.h"

namespace graphopt::pt2 {
namespace {

constexpr std::string_view kFirstWrapper = "higher_order.auto_functionalized";
constexpr std::string_view kSecondWrapper = "higher_order.auto_functionalized_v2";

// Until the node is added, a ValueId in an Arg is a position in `tensors_`.
class PureCallBuilder {
 public:
  PureCallBuilder(Graph& graph, const RecordedOpaque& recorded)
      : graph_(graph),
        call_(recorded.call),
        json_(recorded.json),
        views_(recorded.sharing.views ? &*recorded.sharing.views : nullptr),
        purifier_(graph) {
    const size_t count = views_ != nullptr ? views_->outputs().size() : call_.operands.size();
    for (size_t i = 0; i < count; ++i) tensors_.push_back({OperandBehind(i), {}, {}});
    for (const Json& input : ItemsIn(json_["node"]["inputs"])) {
      if (!input["arg"]["as_operator"]) given_.emplace(TextOf(input["name"]), input["arg"]);
    }
  }

  absl::StatusOr<PureCall> AddCopy() {
    if (tensors_.size() < 2) return Invalid("expected two tensors");
    GO_RETURN_IF_ERROR(MakeTensors({}));
    GO_ASSIGN_OR_RETURN(const ValueId source, purifier_.Read(tensors_[1].id));
    GO_RETURN_IF_ERROR(Write(ValueId{0}, source));
    return Finish({source}, {Recognition::Call::Kind::kCopy, {tensors_[0].operand}});
  }

  absl::StatusOr<PureCall> AddDeclared(OpId op) {
    // Every later table shares the definition.
    const OpDef& def = graph_.ops()[op];
    const Declaration& declaration = *DeclarationOf(def);
    if (const std::string why = declaration.WhyNotCallable(); !why.empty())
      return Unimplemented(why);
    if (views_ != nullptr && !json_["empty"]) return Unimplemented(kTooOld);
    const bool has_bases = call_.target == kSecondWrapper;
    const bool is_direct = !has_bases && call_.target != kFirstWrapper;

    GO_ASSIGN_OR_RETURN(Args args, ReadArguments(def, has_bases));
    std::vector<ValueId> bases;
    if (has_bases) {
      GO_ASSIGN_OR_RETURN(const Arg all, Take("_all_bases"));
      bases = ValuesIn(all);
    }
    GO_RETURN_IF_ERROR(MakeTensors(has_bases ? bases : Written(declaration, args)));
    if (has_bases) GO_RETURN_IF_ERROR(ViewBases(def, bases, args));
    if (!given_.empty())
      return Invalid("the call passes '", given_.begin()->first, "', which the schema lacks");

    const std::vector<ValueId> written = Written(declaration, args);
    const int64_t own =
        std::ssize(call_.results) - (is_direct ? 0 : std::ssize(has_bases ? bases : written));
    if (own < 0 || !declaration.Gives(own))
      return Invalid("the call has other results than the schema, or writes other arguments");
    GO_ASSIGN_OR_RETURN(const NodeId node, AddNode(op, std::move(args), own));
    std::vector<ValueId> results(is_direct || has_bases ? own : graph_.num_results(node));
    for (int i = 0; i < std::ssize(results); ++i) results[i] = graph_.result(node, i);
    Recognition::Call summary{
        is_direct ? Recognition::Call::Kind::kDirect : Recognition::Call::Kind::kFunctionalized,
        {},
        writes_part_};
    for (int i = 0; (is_direct || has_bases) && i < std::ssize(written); ++i) {
      GO_RETURN_IF_ERROR(Write(written[i], graph_.result(node, static_cast<int>(own + i))));
      if (is_direct) summary.written.insert(tensors_[written[i].index].operand);
    }
    for (const ValueId base : bases) {
      GO_ASSIGN_OR_RETURN(results.emplace_back(), purifier_.Read(tensors_[base.index].id));
    }
    return Finish(std::move(results), std::move(summary));
  }

 private:
  static constexpr std::string_view kTooOld =
      "the graph was stored without the layouts of the call's views; read the .pt2 again";

  struct Named {
    size_t operand;  // whose storage it lies in
    Purifier::TensorId id;
    Ints strides;
  };

  static std::vector<ValueId> Written(const Declaration& declaration, const Args& args) {
    std::vector<ValueId> written;
    for (const int position : declaration.written)
      std::ranges::copy(ValuesIn(args[position]), std::back_inserter(written));
    return written;
  }

  size_t OperandBehind(size_t tensor) const {
    if (views_ == nullptr) return tensor;
    ValueId value = views_->outputs()[tensor].arg.value();
    while (views_->producer(value) && views_->num_operands(views_->producer(value)) > 0)
      value = views_->operand(views_->producer(value), 0);
    return views_->producer(value) ? 0 : views_->input(value) - views_->inputs().data();
  }

  bool Lists(const char* key, size_t number) const {
    return std::ranges::any_of(ItemsIn(json_[key]), [&](const Json& item) {
      return std::cmp_equal(item.Int().value_or(-1), number);
    });
  }

  // The N of "%N" or "#N".
  static absl::StatusOr<uint32_t> NumberOf(const Json& name, size_t count) {
    const std::string text = TextOf(name);
    uint32_t number = 0;
    if (!text.empty() && absl::SimpleAtoi(text.substr(1), &number) && number < count) return number;
    return Invalid("the recorded call refers to '", text, "', which the node does not have");
  }

  absl::StatusOr<int64_t> ReadSize(const Json& size) const {
    if (!size["as_name"]) return size["as_int"].Int();
    GO_ASSIGN_OR_RETURN(const uint32_t number, NumberOf(size["as_name"], call_.sizes.size()));
    return call_.sizes[number];
  }

  absl::StatusOr<ValueId> ReadTensor(const Json& tensor) const {
    if (tensor["as_none"]) return Unimplemented("a list of tensors holds None");
    const Json name = (tensor["as_tensor"] ? tensor["as_tensor"] : tensor)["name"];
    GO_ASSIGN_OR_RETURN(const uint32_t number, NumberOf(name, tensors_.size()));
    return ValueId{number};
  }

  absl::StatusOr<Arg> ReadArgument(const Json& arg) const {
    GO_ASSIGN_OR_RETURN(const Json held, arg.Choice());
    const std::string_view tag = held.key();
    if (tag == "as_tensor") return ReadTensor(held);
    if (tag == "as_sym_int") return ReadSize(held);
    if (tag == "as_sym_ints") return held.IntList([&](const Json& size) { return ReadSize(size); });
    if (tag != "as_tensors" && tag != "as_optional_tensors") return ReadConstant(held);
    std::vector<ValueId> tensors;
    for (const Json& item : ItemsIn(held)) {
      GO_ASSIGN_OR_RETURN(tensors.emplace_back(), ReadTensor(item));
    }
    return Arg(std::move(tensors));
  }

  // None if the call does not have it.
  absl::StatusOr<Arg> Take(const std::string& name) {
    const auto taken = given_.extract(name);
    return taken.empty() ? Arg() : At(ReadArgument(taken.mapped()), "'", name, "'");
  }

  absl::StatusOr<Arg> TakeVerbatim(const std::string& name) {
    const Json arg = given_.extract(name).mapped();
    if (arg["as_none"]) return Arg();
    // A process group's name has the type Any, and is a str for a user's kernel.
    if (const std::string text = TextOf(arg["as_string"]);
        arg["as_string"] && !IsJsonArgument(text))
      return Arg(text);
    if (!NamesIn(arg).empty())
      return Unimplemented("'", name, "' holds tensors or sizes in a way that is not supported");
    JsonBuffer text;
    JsonOutput<rapidjson::kWriteNanAndInfFlag> writer(text);
    if (arg) arg.raw()->Accept(writer);
    return Arg(std::string(text.GetString(), text.GetSize()));
  }

  // With `has_bases`, those that it writes are left as None.
  absl::StatusOr<Args> ReadArguments(const OpDef& def, bool has_bases) {
    const Declaration& declaration = *DeclarationOf(def);
    Args args(def.params.size());
    for (int i = 0; i + 1 < std::ssize(args); ++i) {
      const Param& param = def.params[i];
      if (has_bases && std::ranges::count(declaration.written, i) > 0) continue;
      if (!given_.contains(param.name)) {
        if (!param.default_value) return Invalid("the call lacks '", param.name, "'");
        args[i] = param.default_value.value_or(Arg());
        continue;
      }
      const bool verbatim = std::ranges::count(declaration.verbatim, i) > 0;
      GO_ASSIGN_OR_RETURN(args[i], verbatim ? TakeVerbatim(param.name) : Take(param.name));
      // PyTorch takes a number for a tensor, and a symbolic size for a float.
      if (const absl::Status fits = Coerce(param, args[i]); !fits.ok())
        return args[i].is_number() ? Unimplemented(fits.message()) : fits;
    }
    return args;
  }

  absl::StatusOr<ValueId> AddBuffer(size_t operand) {
    const TensorType& type = graph_.type(call_.operands[operand]);
    const Ints& strides = call_.strides[operand];
    GO_ASSIGN_OR_RETURN(const OpId op, Declare(graph_, *SpecOfSchema(kEmptySchema)));
    GO_ASSIGN_OR_RETURN(
        const NodeId node,
        graph_.AddNode(op, {type.shape, type.dtype,
                            HasStrides({type.shape, strides}, {}) ? Ints{} : strides}));
    return graph_.result(node);
  }

  // Takes the call's views again. What it writes gets a buffer of its own if that held nothing.
  absl::Status MakeTensors(const std::vector<ValueId>& written) {
    for (size_t i = 0; i < call_.operands.size(); ++i) {
      const auto lies_in_it = [&](ValueId tensor) { return tensors_[tensor.index].operand == i; };
      const bool is_buffer = Lists("empty", i) && std::ranges::any_of(written, lies_in_it);
      GO_ASSIGN_OR_RETURN(const ValueId value, is_buffer ? AddBuffer(i) : call_.operands[i]);
      storages_.push_back(purifier_.AddStorage(value));
      if (views_ == nullptr) tensors_[i] = {i, storages_[i], call_.strides[i]};
    }
    if (views_ == nullptr) return absl::OkStatus();
    std::vector<Purifier::TensorId> ids(views_->value_id_limit());
    for (size_t i = 0; i < views_->inputs().size(); ++i)
      ids[views_->inputs()[i].value.index] = storages_[i];
    for (const NodeId node : views_->nodes()) {
      if (!IsViewRecipe(*views_, node))
        return Invalid(views_->op_def(node).short_name, " is no view");
      Args args = views_->args(node);
      for (Arg& arg : args) {
        GO_ASSIGN_OR_RETURN(
            arg, MapValues(arg, [&](ValueId value) { return purifier_.Read(ids[value.index]); }));
      }
      GO_ASSIGN_OR_RETURN(const ValueId first,
                          AddLike(graph_, *views_, views_->result(node), std::move(args)));
      for (int i = 0; i < views_->num_results(node); ++i) {
        ids[views_->result(node, i).index] = purifier_.AddView(
            ids[views_->operand(node, 0).index], graph_.result(graph_.producer(first), i));
      }
    }
    for (size_t i = 0; const Output& output : views_->outputs()) {
      const ValueId value = output.arg.value();
      tensors_[i].id = ids[value.index];
      tensors_[i++].strides =
          output.strides.empty() ? RowMajor(views_->type(value).shape).strides : output.strides;
    }
    return absl::OkStatus();
  }

  // The second wrapper names copies of whole tensors, and says how to view them.
  // `bases` become the copies.
  absl::Status ViewBases(const OpDef& def, std::vector<ValueId>& bases, Args& args) {
    // What the op only reads is not the copy.
    std::vector<ValueId> copies;
    for (const ValueId base : bases) {
      Named copy = tensors_[base.index];
      GO_ASSIGN_OR_RETURN(const ValueId value, purifier_.Read(copy.id));
      copy.id = purifier_.AddStorage(value);
      copies.push_back(Append(std::move(copy)));
    }
    for (const int position : DeclarationOf(def)->written) {
      const std::string prefix = "_" + def.params[position].name;
      if (def.params[position].kind != Param::Kind::kTensors) {
        GO_ASSIGN_OR_RETURN(args[position], ViewBase(prefix, bases, copies));
        continue;
      }
      GO_ASSIGN_OR_RETURN(const Arg length, Take(prefix + "_length"));
      if (length.kind() != Arg::Kind::kInt) continue;
      std::vector<ValueId> items;
      while (std::ssize(items) < length.integer()) {
        GO_ASSIGN_OR_RETURN(const Arg item,
                            ViewBase(Cat(prefix, "_", items.size()), bases, copies));
        if (item.is_none()) return Unimplemented("a list of tensors holds None");
        items.push_back(item.value());
      }
      args[position] = std::move(items);
    }
    bases = std::move(copies);
    return absl::OkStatus();
  }

  absl::StatusOr<Arg> ViewBase(const std::string& prefix, const std::vector<ValueId>& bases,
                               const std::vector<ValueId>& copies) {
    if (!given_.contains(prefix + "_base_index"))
      return Invalid("the call does not write '", prefix.substr(1), "'");
    std::map<std::string_view, Arg> parts;
    for (const char* part : {"base_index", "alias", "size", "stride", "storage_offset", "slice_dim",
                             "slice_start", "slice_end"}) {
      GO_ASSIGN_OR_RETURN(parts[part], Take(Cat(prefix, "_", part)));
    }
    const Arg& index = parts["base_index"];
    if (index.is_none()) return Arg();
    if (index.kind() != Arg::Kind::kInt || index.integer() < 0 ||
        index.integer() >= std::ssize(bases))
      return Invalid("there is no base ", index);
    if (parts["size"].is_none() && parts["slice_dim"].is_none())
      return Arg(copies[index.integer()]);

    Named view = tensors_[copies[index.integer()].index];
    GO_ASSIGN_OR_RETURN(const ValueId base, purifier_.Read(view.id));
    const TensorType& type = graph_.type(base);
    absl::StatusOr<ValueId> value;
    if (parts["size"].is_none()) {
      value = graph_.Add("builtin.slice",
                         {base, parts["slice_dim"], parts["slice_start"], parts["slice_end"]});
    } else {
      const Arg& size = parts["size"];
      const Arg& stride = parts["stride"];
      if (size.kind() != Arg::Kind::kInts || stride.kind() != Arg::Kind::kInts ||
          size.ints().size() != stride.ints().size())
        return Invalid("expected a size and a stride for '", prefix.substr(1), "'");
      if (!json_["empty"]) return Unimplemented(kTooOld);
      if (!HasStrides({type.shape, view.strides}, {}) ||
          Lists("offset", bases[index.integer()].index))
        return Unimplemented("it writes a view of a tensor that is itself a view");
      view.strides = stride.ints();
      value = HasStrides({size.ints(), view.strides}, {}) && Product(size.ints()) == type.numel()
                  ? graph_.Add("builtin.reshape", {base, size})
                  : graph_.Add("builtin.as_strided", {base, size, stride, parts["storage_offset"]});
    }
    if (absl::IsOutOfRange(value.status())) return Unimplemented(value.status().message());
    GO_RETURN_IF_ERROR(value.status());
    writes_part_ = writes_part_ || OpOf(graph_, graph_.producer(*value)) != Op::kReshape;
    view.id = purifier_.AddView(view.id, *value);
    return Arg(Append(std::move(view)));
  }

  ValueId Append(Named tensor) {
    tensors_.push_back(std::move(tensor));
    return {static_cast<uint32_t>(tensors_.size() - 1)};
  }

  absl::StatusOr<NodeId> AddNode(OpId op, Args args, int64_t own) {
    const Declaration& declaration = *DeclarationOf(graph_.ops()[op]);
    Ints strides;
    bool row_major = true;
    const auto note = [&](const TensorType& type, const Ints& more) {
      strides.insert(strides.end(), more.begin(), more.end());
      row_major = row_major && HasStrides({type.shape, more}, {});
    };
    for (Arg& arg : args) {
      GO_ASSIGN_OR_RETURN(arg, MapValues(arg, [&](ValueId tensor) {
                            absl::StatusOr<ValueId> value =
                                purifier_.Read(tensors_[tensor.index].id);
                            if (value.ok())
                              note(graph_.type(*value), tensors_[tensor.index].strides);
                            return value;
                          }));
    }
    ResultTypes types(call_.results.begin(), call_.results.begin() + own);
    for (int64_t i = 0; i < own; ++i) note(types[i], call_.strides[call_.operands.size() + i]);
    for (const ValueId value : Written(declaration, args)) types.push_back(graph_.type(value));
    if (types.empty()) return Unimplemented("the call neither gives nor writes a tensor");
    args.back() = row_major ? Ints{} : strides;
    GO_ASSIGN_OR_RETURN(const NodeId node, graph_.AddNodeAs(op, std::move(args), types));
    if (!declaration.own_results) return node;

    // The program knows more of its symbolic sizes than the declaration can prove.
    const absl::StatusOr<ResultTypes> declared =
        InferAt(graph_, graph_.ops()[op], graph_.args(node), {});
    GO_RETURN_IF_ERROR(declared.status());
    for (TensorType& type : types) type.shape = Evaluate(type.shape);
    if (*declared != types)
      return Invalid("expected ", Join(*declared), ", but the call gives ", Join(types));
    return node;
  }

  absl::Status Write(ValueId tensor, ValueId value) {
    GO_ASSIGN_OR_RETURN(const ValueId old, purifier_.Read(tensors_[tensor.index].id));
    if (graph_.type(old) != graph_.type(value))
      return Invalid("cannot write ", graph_.type(value), " to ", graph_.type(old));
    return purifier_.Write(tensors_[tensor.index].id, value);
  }

  absl::StatusOr<PureCall> Finish(std::vector<ValueId> results, Recognition::Call summary) {
    const auto type_of = [&](ValueId value) { return graph_.type(value); };
    if (!std::ranges::equal(results, call_.results, {}, type_of))
      return Invalid("the call has other results than the schema, or writes other arguments");
    for (size_t i = 0; i < call_.operands.size(); ++i) {
      GO_ASSIGN_OR_RETURN(results.emplace_back(), summary.written.contains(i)
                                                      ? purifier_.Read(storages_[i])
                                                      : call_.operands[i]);
    }
    return PureCall{std::move(summary), std::move(results)};
  }

  Graph& graph_;
  const OpaqueCall& call_;
  Json json_;
  const Graph* views_;
  Purifier purifier_;
  std::vector<Purifier::TensorId> storages_;  // by operand
  std::vector<Named> tensors_;                // "%N", and then those that the second wrapper makes
  std::map<std::string, Json> given_;         // the arguments that no parameter has taken yet
  bool writes_part_ = false;
};

}  // namespace

std::string CalleeOf(const OpaqueCall& call, const Json& json) {
  if (call.target != kFirstWrapper && call.target != kSecondWrapper) return call.target;
  const std::vector<Json> inputs = ItemsIn((json["node"] ? json["node"] : json)["inputs"]);
  std::string callee = inputs.empty() ? "" : TextOf(inputs[0]["arg"]["as_operator"]);
  constexpr std::string_view kPrefix = "torch.ops.";
  return callee.starts_with(kPrefix) ? callee.substr(kPrefix.size()) : callee;
}

absl::StatusOr<PureCall> AddPureCall(Graph& graph, const RecordedOpaque& recorded, OpId op) {
  PureCallBuilder builder(graph, recorded);
  return op ? builder.AddDeclared(op) : builder.AddCopy();
}

}  // namespace graphopt::pt2
