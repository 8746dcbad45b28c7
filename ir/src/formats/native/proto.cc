// Graphs to and from graph.proto. A message would copy the weights, so their fields are spliced
// into the bytes, and cut out of them, outside it.
#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/wire_format_lite.h>

#include <algorithm>
#include <array>
#include <climits>
#include <optional>
#include <utility>

#include "graph.pb.h"
#include "ir/internal/core/dtypes.h"
#include "ir/internal/core/graph_internals.h"
#include "ir/internal/core/limits.h"
#include "ir/internal/formats/formats.h"
#include "ir/internal/ops/declared.h"
#include "ir/internal/ops/ops.h"
#include "ir/internal/sizes/size_expr.h"
#include "ir/internal/support/lexer.h"

namespace graphopt {
namespace {

using google::protobuf::io::CodedInputStream;
using google::protobuf::io::CodedOutputStream;
using Wire = google::protobuf::internal::WireFormatLite;

constexpr std::string_view kMagic = "graphopt";

// What precedes the `size` bytes of a field that holds bytes or a message.
std::string FieldHead(int number, size_t size) {
  std::array<uint8_t, 16> head{};
  uint8_t* end = Wire::WriteTagToArray(number, Wire::WIRETYPE_LENGTH_DELIMITED, head.data());
  return {head.data(), CodedOutputStream::WriteVarint64ToArray(size, end)};
}

// Calls `visit(field, number, contents)` for each field of a message, while it gives true. Only
// bytes and messages have contents; for other fields the number is 0. Gives false if it stopped, or
// the message is damaged.
template <typename F>
bool ForEachField(std::string_view message, const F& visit) {
  CodedInputStream stream(reinterpret_cast<const uint8_t*>(message.data()),
                          static_cast<int>(message.size()));
  for (size_t start = 0; start < message.size(); start = stream.CurrentPosition()) {
    const uint32_t tag = stream.ReadTag();
    const bool sized = Wire::GetTagWireType(tag) == Wire::WIRETYPE_LENGTH_DELIMITED;
    int size = 0;
    if (!(sized ? stream.ReadVarintSizeAsInt(&size) && stream.Skip(size)
                : Wire::SkipField(&stream, tag)))
      return false;
    const std::string_view field = message.substr(start, stream.CurrentPosition() - start);
    if (!visit(field, sized ? Wire::GetTagFieldNumber(tag) : 0, field.substr(field.size() - size)))
      return false;
  }
  return true;
}

template <typename Repeated>
Ints ToInts(const Repeated& items) {
  return {items.begin(), items.end()};
}

// Replaces each integer that may be a symbolic size by `map(integer)`.
template <typename F>
void MapSizes(proto::Graph& graph, const F& map) {
  const auto list = [&](auto* items) { std::ranges::transform(*items, items->begin(), map); };
  const auto argument = [&](proto::Arg& arg) {
    if (arg.kind_case() == proto::Arg::kInteger) arg.set_integer(map(arg.integer()));
    if (arg.kind_case() == proto::Arg::kInts) list(arg.mutable_ints()->mutable_items());
  };
  for (proto::Input& input : *graph.mutable_inputs()) {
    if (input.has_fixed()) argument(*input.mutable_fixed());
    list(input.mutable_type()->mutable_shape());
    list(input.mutable_strides());
  }
  for (proto::Node& node : *graph.mutable_nodes()) {
    std::ranges::for_each(*node.mutable_args(), argument);
    for (proto::Result& result : *node.mutable_results())
      list(result.mutable_type()->mutable_shape());
  }
  for (proto::Output& output : *graph.mutable_outputs()) {
    argument(*output.mutable_arg());
    list(output.mutable_strides());
  }
}

// A symbolic size's number holds only in this process.
void EncodeSizes(const Graph& graph, proto::Graph& out) {
  for (const Symbol& symbol : SymbolsOf(graph)) {
    proto::Symbol& stored = *out.add_symbols();
    stored.set_name(symbol.name);
    stored.set_min(symbol.min);
    stored.set_max(symbol.max);
    stored.set_example(symbol.example);
  }
  std::map<int64_t, int64_t> numbers;
  MapSizes(out, [&](int64_t size) {
    if (!IsSymbolic(size)) return size;
    const auto [known, added] = numbers.emplace(size, kFirstSymbolicSize + 1 + out.sizes_size());
    if (added) out.add_sizes(SizeText(size));
    return known->second;
  });
}

absl::Status DecodeSizes(proto::Graph& stored, SymbolHolds& holds) {
  SymbolScope symbols;
  for (const proto::Symbol& symbol : stored.symbols()) {
    GO_ASSIGN_OR_RETURN(
        symbols[symbol.name()],
        SizeOf({symbol.name(), symbol.min(), symbol.max(), symbol.example()}, holds));
  }
  std::map<int64_t, int64_t> sizes;
  for (int i = 0; i < stored.sizes_size(); ++i) {
    Lexer lexer(stored.sizes(i), Cat("size ", i));
    GO_ASSIGN_OR_RETURN(sizes[kFirstSymbolicSize + 1 + i], ParseSize(lexer, symbols));
    if (lexer.peek().kind != Token::Kind::kEnd) return lexer.Expected("nothing more");
  }
  absl::Status status;
  MapSizes(stored, [&](int64_t size) {
    if (sizes.contains(size)) return sizes.at(size);
    status.Update(CheckPlainInteger(size));
    return size;
  });
  return status;
}

class Encoder {
 public:
  explicit Encoder(const Graph& graph) : graph_(graph), numbers_(graph.value_id_limit()) {}

  // Without the magic, the version and the weights' data.
  proto::Graph Run() {
    proto::Graph out;
    for (const Input& input : graph_.inputs()) Encode(input, *out.add_inputs());
    for (const Declaration* declaration : DeclarationsIn(graph_, true)) {
      proto::DeclaredOp& stored = *out.add_declared_ops();
      stored.set_schema(declaration->schema);
      stored.set_collective(declaration->collective);
    }
    for (const NodeId node : graph_.nodes()) Encode(node, *out.add_nodes());
    for (const Output& output : graph_.outputs()) {
      proto::Output& stored = *out.add_outputs();
      Encode(output.arg, *stored.mutable_arg());
      stored.mutable_strides()->Assign(output.strides.begin(), output.strides.end());
    }
    for (const WriteBack& write : graph_.write_backs()) {
      proto::WriteBack& stored = *out.add_write_backs();
      stored.set_input(write.input);
      stored.set_value(numbers_[write.value.index]);
    }
    for (const auto& [key, value] : graph_.metadata()) {
      proto::Entry& stored = *out.add_metadata();
      stored.set_key(key);
      stored.set_value(value);
    }
    if (HasSymbolicSizes(graph_)) EncodeSizes(graph_, out);
    out.set_complete(true);
    return out;
  }

 private:
  void Define(ValueId value, proto::Type& out) {
    numbers_[value.index] = next_number_++;
    const TensorType& type = graph_.type(value);
    out.set_dtype(Info(type.dtype).pt2_code);
    out.mutable_shape()->Assign(type.shape.begin(), type.shape.end());
  }

  void Encode(const Arg& arg, proto::Arg& out) const {
    switch (arg.kind()) {
      case Arg::Kind::kNone: return;
      case Arg::Kind::kValue: return out.set_value(numbers_[arg.value().index]);
      case Arg::Kind::kBool: return out.set_flag(arg.flag());
      case Arg::Kind::kInt: return out.set_integer(arg.integer());
      case Arg::Kind::kFloat: return out.set_number(arg.number());
      case Arg::Kind::kDType: return out.set_dtype(Info(arg.dtype()).pt2_code);
      case Arg::Kind::kString: return out.set_text(arg.text());
      case Arg::Kind::kInts:
        return out.mutable_ints()->mutable_items()->Assign(arg.ints().begin(), arg.ints().end());
      case Arg::Kind::kValues: {
        proto::Ints& values = *out.mutable_values();
        for (const ValueId value : arg.values()) values.add_items(numbers_[value.index]);
      }
    }
  }

  void Encode(const Input& input, proto::Input& out) {
    out.set_name(input.name);
    out.set_kind(static_cast<proto::Input::Kind>(input.kind));
    if (!input.value) return Encode(input.fixed, *out.mutable_fixed());
    Define(input.value, *out.mutable_type());
    out.set_target(input.target);
    out.set_persistent(input.persistent);
    out.mutable_strides()->Assign(input.strides.begin(), input.strides.end());
  }

  void Encode(NodeId node, proto::Node& out) {
    out.set_op(StoredName(graph_, node, graph_.op_def(node).name));
    for (const Arg& arg : graph_.args(node)) Encode(arg, *out.add_args());
    for (int i = 0; i < graph_.num_results(node); ++i) {
      proto::Result& result = *out.add_results();
      result.set_name(names_[graph_.result(node, i).index]);
      Define(graph_.result(node, i), *result.mutable_type());
    }
    out.set_source(std::string(graph_.origin(node).source));
    out.set_rule(std::string(graph_.origin(node).rule));
  }

  const Graph& graph_;
  const std::vector<std::string> names_ = UniqueNames(graph_);
  std::vector<int64_t> numbers_;
  int64_t next_number_ = 0;
};

absl::StatusOr<DType> DecodeDType(int code) {
  const DTypeInfo* info = FindDTypeByCode(code);
  if (info == nullptr) return Invalid("unknown dtype code ", code);
  return info->dtype;
}

absl::StatusOr<TensorType> DecodeType(const proto::Type& type) {
  GO_ASSIGN_OR_RETURN(const DType dtype, DecodeDType(type.dtype()));
  return TensorType{dtype, ToInts(type.shape())};
}

// A new graph numbers its values in order of definition, as the file does.
absl::StatusOr<ValueId> DecodeValue(const Graph& graph, int64_t number) {
  if (number < 0 || number >= graph.value_id_limit()) {
    return Invalid("value ", number, " is used before it is defined");
  }
  return ValueId{static_cast<uint32_t>(number)};
}

absl::StatusOr<Arg> DecodeArg(const Graph& graph, const proto::Arg& arg) {
  switch (arg.kind_case()) {
    case proto::Arg::KIND_NOT_SET: return Arg();
    case proto::Arg::kValue: return DecodeValue(graph, arg.value());
    case proto::Arg::kFlag: return Arg(arg.flag());
    case proto::Arg::kInteger: return Arg(arg.integer());
    case proto::Arg::kNumber: return Arg(arg.number());
    case proto::Arg::kDtype: return DecodeDType(arg.dtype());
    case proto::Arg::kInts: return Arg(ToInts(arg.ints().items()));
    case proto::Arg::kText: return Arg(arg.text());
    case proto::Arg::kValues: break;
  }
  std::vector<ValueId> values;
  for (const int64_t number : arg.values().items()) {
    GO_ASSIGN_OR_RETURN(values.emplace_back(), DecodeValue(graph, number));
  }
  return Arg(std::move(values));
}

absl::Status DecodeInput(const proto::Input& stored, const std::optional<Bytes>& data,
                         Graph& graph) {
  if (!proto::Input::Kind_IsValid(stored.kind())) return Invalid("unknown kind of input");
  Input input{.name = stored.name(), .kind = static_cast<Input::Kind>(stored.kind())};
  if (input.kind == Input::Kind::kFixed) {
    GO_ASSIGN_OR_RETURN(input.fixed, DecodeArg(Graph(), stored.fixed()));
    return graph.AddInput(std::move(input), {}).status();
  }
  GO_ASSIGN_OR_RETURN(const TensorType type, DecodeType(stored.type()));
  input.target = stored.target();
  input.persistent = stored.persistent();
  input.strides = ToInts(stored.strides());
  if (data) {
    GO_ASSIGN_OR_RETURN(input.data, TensorFromBytes(type, *data));
  }
  return graph.AddInput(std::move(input), type).status();
}

absl::Status DecodeNode(const proto::Node& stored, Graph& graph) {
  const OpId op = graph.ops().Find(stored.op());
  if (!op) return Unimplemented("unknown op '", stored.op(), "'");
  Args args;
  for (const proto::Arg& arg : stored.args()) {
    GO_ASSIGN_OR_RETURN(args.emplace_back(), DecodeArg(graph, arg));
  }
  ResultTypes types;
  for (const proto::Result& result : stored.results()) {
    GO_ASSIGN_OR_RETURN(types.emplace_back(), DecodeType(result.type()));
  }
  GO_ASSIGN_OR_RETURN(const NodeId node, graph.AddNodeAs(op, std::move(args), types));
  if (stored.results_size() != graph.num_results(node)) return Invalid("wrong number of results");
  for (int i = 0; i < stored.results_size(); ++i) {
    const ValueId result = graph.result(node, i);
    if (types[i] != graph.type(result))
      return Invalid("gives ", graph.type(result), ", not ", types[i]);
    graph.SetName(result, stored.results(i).name());
  }
  graph.SetOrigin(node, {stored.source(), stored.rule()});
  return absl::OkStatus();
}

// For each input.
using InputData = std::vector<std::optional<Bytes>>;

absl::StatusOr<Graph> Decode(const proto::Graph& stored, const InputData& data,
                             std::shared_ptr<const OpTable> ops) {
  Graph graph(std::move(ops));
  for (const proto::DeclaredOp& op : stored.declared_ops())
    GO_RETURN_IF_ERROR(
        At(DeclareStored(graph, op.schema(), op.collective()), "op ", Arg(op.schema())));
  for (int i = 0; i < stored.inputs_size(); ++i) {
    const proto::Input& input = stored.inputs(i);
    GO_RETURN_IF_ERROR(At(DecodeInput(input, data[i], graph), "input '", input.name(), "'"));
  }
  for (int i = 0; i < stored.nodes_size(); ++i) {
    GO_RETURN_IF_ERROR(At(DecodeNode(stored.nodes(i), graph), "node ", i));
  }
  for (const proto::Output& output : stored.outputs()) {
    GO_ASSIGN_OR_RETURN(Arg arg, DecodeArg(graph, output.arg()));
    graph.AddOutput({std::move(arg), ToInts(output.strides())});
  }
  for (const proto::WriteBack& write : stored.write_backs()) {
    GO_ASSIGN_OR_RETURN(const ValueId value, DecodeValue(graph, write.value()));
    GO_RETURN_IF_ERROR(graph.AddWriteBack({write.input(), value}));
  }
  for (const proto::Entry& entry : stored.metadata()) graph.metadata()[entry.key()] = entry.value();
  GO_RETURN_IF_ERROR(Verify(graph));
  return graph;
}

// Counts the nodes before any is parsed. What is damaged here is left for the parser to refuse.
absl::Status CheckStoredNodeCount(const Bytes& file) {
  PageReleaser releaser({file});
  int64_t nodes = 0;
  ForEachField(file.view(), [&](std::string_view field, int number, std::string_view) {
    if (number == proto::Graph::kNodesFieldNumber && ++nodes % 1024 == 0)
      releaser.Used(field.substr(0, 1));
    return nodes <= kMaxNodes;
  });
  return CheckNodeCount(nodes);
}

// Leaves the weights' data in the file.
bool Parse(const Bytes& file, proto::Graph& stored, InputData& data) {
  const auto merge = [](std::string_view field, google::protobuf::MessageLite& message) {
    CodedInputStream stream(reinterpret_cast<const uint8_t*>(field.data()),
                            static_cast<int>(field.size()));
    return message.MergeFromCodedStream(&stream);
  };
  const auto of_input = [&](std::string_view field, int number, std::string_view contents) {
    if (number != proto::Input::kDataFieldNumber)
      return merge(field, *stored.mutable_inputs()->rbegin());
    data.back() = file.Part(contents.data() - file.data(), contents.size());
    return true;
  };
  return ForEachField(file.view(),
                      [&](std::string_view field, int number, std::string_view contents) {
                        if (number != proto::Graph::kInputsFieldNumber) return merge(field, stored);
                        stored.add_inputs();
                        data.emplace_back();
                        return ForEachField(contents, of_input);
                      });
}

}  // namespace

absl::StatusOr<Pieces> EncodeProto(const Graph& graph) {
  proto::Graph head;
  head.set_magic(std::string(kMagic));
  head.set_version(kFormatVersion);
  Pieces pieces = {head.SerializeAsString()};
  proto::Graph stored = Encoder(graph).Run();
  for (int i = 0; i < stored.inputs_size(); ++i) {
    const Tensor& data = graph.inputs()[i].data;
    const size_t size = data ? BytesOf(data).size() : 0;
    std::string input = stored.inputs(i).SerializeAsString();
    if (data) input += FieldHead(proto::Input::kDataFieldNumber, size);
    pieces.emplace_back(FieldHead(proto::Graph::kInputsFieldNumber, input.size() + size) + input);
    if (size > 0) pieces.emplace_back(data);
  }
  stored.clear_inputs();
  size_t total = stored.ByteSizeLong();
  for (const Bytes& piece : pieces) total += piece.size();
  if (total > INT_MAX)
    return absl::ResourceExhaustedError("the graph is above a .pb file's limit of 2 GiB");
  pieces.emplace_back(stored.SerializeAsString());
  return pieces;
}

// The magic follows its tag and its length.
bool StartsLikeProto(std::string_view bytes) {
  return bytes.size() >= 2 && bytes.substr(2).starts_with(kMagic);
}

absl::StatusOr<Graph> DecodeProto(const Bytes& file, std::shared_ptr<const OpTable> ops) {
  const std::string_view bytes = file.view();
  if (!StartsLikeProto(bytes)) return Invalid("not a graphopt .pb file");
  // The version is next. It is read by itself, because the rest of a newer file may not parse.
  const std::string_view rest = bytes.substr(2 + kMagic.size(), 16);
  CodedInputStream head(reinterpret_cast<const uint8_t*>(rest.data()),
                        static_cast<int>(rest.size()));
  if (uint64_t version = 0;
      head.ReadTag() == proto::Graph::kVersionFieldNumber << 3 && head.ReadVarint64(&version))
    GO_RETURN_IF_ERROR(CheckFormatVersion(static_cast<int64_t>(version)));
  proto::Graph stored;
  if (bytes.size() > INT_MAX) return AboveLimit("the file", INT_MAX, "bytes");
  GO_RETURN_IF_ERROR(CheckStoredNodeCount(file));
  InputData data;
  if (!Parse(file, stored, data) || !stored.complete()) {
    return Invalid("the file is truncated or damaged");
  }
  GO_RETURN_IF_ERROR(CheckFormatVersion(stored.version()));
  SymbolHolds holds;
  GO_RETURN_IF_ERROR(DecodeSizes(stored, holds));
  return Decode(stored, data, std::move(ops));
}

}  // namespace graphopt
