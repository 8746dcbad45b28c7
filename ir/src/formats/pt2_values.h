// The small values of a .pt2 file's JSON.
#pragma once

#include <string_view>

#include "ir/src/formats/aten_spellings.h"
#include "ir/src/formats/json.h"

namespace graphopt {

absl::StatusOr<int64_t> ReadSize(const Json& size);
absl::StatusOr<DType> ReadDType(const Json& json);
absl::StatusOr<Arg> ReadFloat(const Json& json);
absl::StatusOr<RecordedTensor> ReadTensorMeta(std::string_view name, const Json& meta);

}  // namespace graphopt
