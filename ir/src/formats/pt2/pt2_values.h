// The small values of a .pt2 file's JSON.
#pragma once

#include <string_view>

#include "ir/internal/import/aten_spellings.h"
#include "ir/internal/support/json.h"

namespace graphopt {

class Pt2Sizes;

absl::StatusOr<DType> ReadDType(const Json& json);
absl::StatusOr<Arg> ReadFloat(const Json& json);
// An argument that names nothing. `held` is the one member of its JSON.
absl::StatusOr<Arg> ReadConstant(const Json& held);
// Without `sizes`, they must be numbers.
absl::StatusOr<RecordedTensor> ReadTensorMeta(std::string_view name, const Json& meta,
                                              const Pt2Sizes* sizes = nullptr);

}  // namespace graphopt
