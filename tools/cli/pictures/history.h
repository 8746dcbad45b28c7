// A record of the rewrites of one run, each with pictures of its neighbourhood.
#pragma once

#include <map>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "graphopt/patterns/optimize.h"

namespace graphopt::cli {

class History {
 public:
  // Far more than a large model makes, and about as many as a browser lists at once.
  static constexpr size_t kMaxEntries = 20000;
  // Layers repeat, so a model needs few different pictures.
  static constexpr size_t kMaxDrawings = 1500;

  struct Line {
    NodeId node;
    std::string text;
  };
  struct Entry {
    std::string rule;
    std::string source;
    std::vector<Line> matched;
    std::vector<Line> added;
    // Positions in drawings(), or -1.
    int before = -1;
    int after = -1;
  };

  explicit History(const Graph& graph);

  // For OptimizeOptions::on_rewrite.
  void Record(const Graph& graph, const Rewrite& rewrite);
  // Once the graph is final.
  void Finish(const Graph& graph);

  const std::vector<Entry>& entries() const { return entries_; }
  const std::vector<std::string>& drawings() const { return drawings_; }
  // By value id. A value keeps its name from the first graph to the last.
  const std::vector<std::string>& names() const { return names_; }

 private:
  void NameNewValues(const Graph& graph);
  int Draw(const Graph& graph, const std::set<NodeId>& nodes, const std::set<NodeId>& marked);
  // What a rewrite left can be seen only when the next one comes.
  void DrawOutcome(const Graph& graph);

  std::vector<Entry> entries_;
  std::vector<std::string> drawings_;
  std::map<std::string, int> drawing_numbers_;
  std::vector<std::string> names_;
  std::set<std::string> taken_;

  // Of the latest rewrite, until its outcome is drawn.
  bool pending_ = false;
  std::set<NodeId> around_;
  std::vector<std::pair<NodeId, int>> readers_;  // the operands that read a matched node
};

}  // namespace graphopt::cli
