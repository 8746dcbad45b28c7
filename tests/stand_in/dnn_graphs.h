// What was set in cuDNN's descriptors, and what a graph of its operations means.
#pragma once

#include <cudnn_graph.h>

#include <cstring>
#include <map>
#include <memory>
#include <vector>

#include "tests/stand_in/stand_in.h"

namespace graphopt::stand_in {

// NVIDIA's library has checked each attribute's type and count, and that none is missing.
struct DnnRecord {
  using Pointer = std::shared_ptr<const DnnRecord>;

  template <typename T>
  std::vector<T> List(cudnnBackendAttributeName_t name) const {
    const auto found = values.find(name);
    if (found == values.end()) return {};
    std::vector<T> list(found->second.size() / sizeof(T));
    std::memcpy(static_cast<void*>(list.data()), found->second.data(), found->second.size());
    return list;
  }
  Ints Numbers(cudnnBackendAttributeName_t name) const {
    const std::vector<int64_t> list = List<int64_t>(name);
    return {list.begin(), list.end()};
  }
  // Zero if it was not set.
  template <typename T>
  T One(cudnnBackendAttributeName_t name) const {
    T value{};
    if (const auto found = values.find(name); found != values.end())
      std::memcpy(static_cast<void*>(&value), found->second.data(),
                  std::min(sizeof(T), found->second.size()));
    return value;
  }
  const DnnRecord& Part(cudnnBackendAttributeName_t name) const { return *parts.at(name).at(0); }

  cudnnBackendDescriptorType_t type;
  std::map<cudnnBackendAttributeName_t, std::string> values = {};
  std::map<cudnnBackendAttributeName_t, std::vector<Pointer>> parts = {};
};

// The ProblemText() of an operation graph, or Unimplemented if it breaks one of cuDNN's rules.
absl::StatusOr<std::string> CheckDnnGraph(const Gpu& gpu, const DnnRecord& graph,
                                          bool tensor_cores);

// Reads the numbers that are passed by value, and gives the work that computes the graph, one
// operation after the other. `addresses` are by the tensors' ids.
absl::StatusOr<EmuStreams::Work> BindDnnGraph(Gpu& gpu, const DnnRecord::Pointer& graph,
                                              const std::map<int64_t, void*>& addresses,
                                              bool tensor_cores);

}  // namespace graphopt::stand_in
