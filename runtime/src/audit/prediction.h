// The time that a graph would take on an H100, from the bytes and operations of its plan.
#pragma once

#include <map>
#include <string>

#include "runtime/internal/audit.h"
#include "runtime/src/audit/excerpt.h"

namespace graphopt::audit {

// It borrows the registry.
class Predictor {
 public:
  Predictor(const Registry& registry, const AuditOptions& options)
      : registry_(registry), options_(options) {}

  absl::StatusOr<double> Seconds(Excerpt part);

 private:
  const Registry& registry_;
  AuditOptions options_;
  std::map<std::string, double> known_;  // by the graph's text
};

}  // namespace graphopt::audit
