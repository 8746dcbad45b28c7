#include "ir/src/formats/pt2/pt2_values.h"

#include <limits>

#include "ir/internal/core/dtypes.h"
#include "ir/src/formats/pt2/pt2_sizes.h"

namespace graphopt {

absl::StatusOr<DType> ReadDType(const Json& json) {
  GO_ASSIGN_OR_RETURN(const int64_t code, json.Int());
  const DTypeInfo* info = FindDTypeByCode(code);
  if (info == nullptr)
    return Unimplemented("dtype code ", code, " is not supported (9 to 11 are complex)");
  return info->dtype;
}

absl::StatusOr<Arg> ReadFloat(const Json& json) {
  const std::string_view word = json.String().value_or("");
  if (word == "NaN") return Arg(std::numeric_limits<double>::quiet_NaN());
  if (word == "Infinity") return Arg(std::numeric_limits<double>::infinity());
  if (word == "-Infinity") return Arg(-std::numeric_limits<double>::infinity());
  return json.Number();
}

absl::StatusOr<Arg> ReadConstant(const Json& held) {
  const std::string_view tag = held.key();
  if (tag == "as_none") return Arg();
  if (tag == "as_int") return held.Int();
  if (tag == "as_bool") return held.Bool();
  if (tag == "as_float") return ReadFloat(held);
  if (tag == "as_scalar_type") return ReadDType(held);
  if (tag == "as_ints") return held.IntList(&Json::Int);
  if (tag == "as_bools") return held.IntList(&Json::Bool);
  if (tag != "as_string")
    return Unimplemented("arguments of the kind '", tag, "' are not supported");
  GO_ASSIGN_OR_RETURN(const std::string_view text, held.String());
  return Arg(std::string(text));
}

absl::StatusOr<RecordedTensor> ReadTensorMeta(std::string_view name, const Json& meta,
                                              const Pt2Sizes* sizes) {
  const auto read_size = [&](const Json& size) {
    return sizes != nullptr ? sizes->Read(size) : size["as_int"].Int();
  };
  RecordedTensor tensor;
  tensor.name = name;
  GO_ASSIGN_OR_RETURN(tensor.dtype, ReadDType(meta["dtype"]));
  GO_ASSIGN_OR_RETURN(tensor.layout.shape, meta["sizes"].IntList(read_size));
  GO_ASSIGN_OR_RETURN(tensor.layout.strides, meta["strides"].IntList(read_size));
  GO_ASSIGN_OR_RETURN(tensor.layout.offset, read_size(meta["storage_offset"]));
  if (StridedView& layout = tensor.layout;
      IsSymbolic(layout.shape) || IsSymbolic(layout.strides) || IsSymbolic(layout.offset)) {
    tensor.symbolic = layout;
    layout = {Evaluate(layout.shape), Evaluate(layout.strides), Evaluate(layout.offset)};
  }
  GO_RETURN_IF_ERROR(CheckType(tensor.type()));
  constexpr int64_t kStridedLayout = 7;
  if (meta["layout"].Int().value_or(kStridedLayout) != kStridedLayout) {
    return Unimplemented("sparse tensors are not supported");
  }
  if (!tensor.layout.FitsIn(int64_t{1} << 56))
    return Invalid("bad strides ", tensor.layout.strides);
  tensor.device = meta["device"]["type"].String().value_or("cpu");
  if (const absl::StatusOr<int64_t> index = meta["device"]["index"].Int(); index.ok())
    Append(tensor.device, ":", *index);
  return tensor;
}

}  // namespace graphopt
