// The small values of a .pt2 file's JSON.
#pragma once

#include <string_view>

#include "ir/src/formats/aten_spellings.h"
#include "ir/src/formats/json.h"

namespace graphopt {

class Pt2Sizes;

absl::StatusOr<DType> ReadDType(const Json& json);
absl::StatusOr<Arg> ReadFloat(const Json& json);
// Without `sizes`, they must be numbers.
absl::StatusOr<RecordedTensor> ReadTensorMeta(std::string_view name, const Json& meta,
                                              const Pt2Sizes* sizes = nullptr);

}  // namespace graphopt
