// The pure form of one call that a graphopt.opaque node has recorded.
#pragma once

#include <string>
#include <vector>

#include "ir/internal/formats/recognition.h"
#include "ir/src/formats/pt2/writer/hand_over.h"

namespace graphopt::pt2 {

struct RecordedOpaque {
  const OpaqueCall& call;
  Json json;  // of call.call
  Sharing sharing;
};

struct PureCall {
  Recognition::Call summary;
  std::vector<ValueId> results;  // one for each of the opaque node's
};

// The op that it calls, also through auto_functionalized.
std::string CalleeOf(const OpaqueCall& call, const Json& json);

// Appends the nodes for a call of the declared `op`, or without one, for the importer's own copy_.
// Unimplemented means that the call is valid, and must stay as it is. After any error, the caller
// removes the nodes.
absl::StatusOr<PureCall> AddPureCall(Graph& graph, const RecordedOpaque& recorded, OpId op);

}  // namespace graphopt::pt2
