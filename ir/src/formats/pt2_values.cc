#include "ir/src/formats/pt2_values.h"

#include <limits>

#include "ir/src/dtypes.h"

namespace graphopt {
namespace {

absl::Status SymbolicSizes() {
  return Unimplemented("symbolic sizes are not supported; export without dynamic_shapes");
}

}  // namespace

absl::StatusOr<int64_t> ReadSize(const Json& size) {
  GO_ASSIGN_OR_RETURN(const Json choice, size.Choice());
  if (choice.key() != "as_int") return SymbolicSizes();
  return choice.Int();
}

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

absl::StatusOr<RecordedTensor> ReadTensorMeta(std::string_view name, const Json& meta) {
  RecordedTensor tensor;
  tensor.name = name;
  GO_ASSIGN_OR_RETURN(tensor.dtype, ReadDType(meta["dtype"]));
  GO_ASSIGN_OR_RETURN(tensor.layout.shape, meta["sizes"].IntList(ReadSize));
  GO_ASSIGN_OR_RETURN(tensor.layout.strides, meta["strides"].IntList(ReadSize));
  GO_ASSIGN_OR_RETURN(tensor.layout.offset, ReadSize(meta["storage_offset"]));
  GO_RETURN_IF_ERROR(CheckType(tensor.type()));
  constexpr int64_t kStridedLayout = 7;
  if (meta["layout"].Int().value_or(kStridedLayout) != kStridedLayout) {
    return Unimplemented("sparse tensors are not supported");
  }
  if (!tensor.layout.FitsIn(int64_t{1} << 56))
    return Invalid("bad strides ", tensor.layout.strides);
  tensor.device =
      Cat(meta["device"]["type"].String().value_or(""), meta["device"]["index"].Int().value_or(0));
  return tensor;
}

}  // namespace graphopt
