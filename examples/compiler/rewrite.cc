// Rewrites a graph file with the compiler's rules, and prints it. It does not link the runtime.
#include <iostream>

#include "graphopt/ir/io.h"
#include "graphopt/patterns/optimize.h"
#include "swiglu.h"

namespace {

absl::Status Rewrite(const char* path) {
  const absl::StatusOr<graphopt::Registry> registry = acme::MakeRegistry();
  if (!registry.ok()) return registry.status();
  absl::StatusOr<graphopt::Graph> graph = graphopt::LoadGraph(path, registry->ops());
  if (!graph.ok()) return graph.status();
  const absl::StatusOr<graphopt::Report> report = graphopt::Optimize(*graph, *registry);
  if (report.ok()) std::cout << graphopt::PrintGraph(*graph);
  return report.status();
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 2) {
    std::cerr << "usage: graphopt_example_rewrite GRAPH\n";
    return 2;
  }
  const absl::Status status = Rewrite(argv[1]);
  if (!status.ok()) std::cerr << status.message() << "\n";
  return status.ok() ? 0 : 1;
}
