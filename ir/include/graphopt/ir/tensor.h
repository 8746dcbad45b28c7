// Tensors in host memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "graphopt/ir/types.h"

namespace graphopt {

// A dense row-major tensor. Copies share their elements; Clone() does not.
class Tensor {
 public:
  // A tensor with no storage, which stands for "absent".
  Tensor() = default;
  // Allocates zeroed storage, aligned to 64 bytes.
  explicit Tensor(TensorType type);
  // Casts each of `elements`, of which there must be type.numel(), to the dtype.
  Tensor(TensorType type, const std::vector<double>& elements);

  // Uses memory that `data` keeps alive, such as a part of a mapped file. It holds
  // type.size_bytes() bytes, aligned for the dtype.
  static Tensor Borrowing(TensorType type, std::shared_ptr<std::byte> data);

  explicit operator bool() const { return data_ != nullptr; }
  const TensorType& type() const { return type_; }
  DType dtype() const { return type_.dtype; }
  const Ints& shape() const { return type_.shape; }
  int64_t numel() const { return type_.numel(); }

  std::byte* data() { return data_.get(); }
  const std::byte* data() const { return data_.get(); }
  std::span<const std::byte> bytes() const {
    return {data(), static_cast<size_t>(type_.size_bytes())};
  }
  // Whether another Tensor refers to the same elements.
  bool shared() const { return data_.use_count() > 1; }

  Tensor Clone() const;
  // The same bytes, shared, under a type of the same size.
  Tensor As(TensorType type) const;

  // One element, by row-major index. Setters cast as PyTorch does. GetInt needs an integer or
  // bool dtype.
  double GetFloat(int64_t index) const;
  int64_t GetInt(int64_t index) const;
  void SetFloat(int64_t index, double value);
  void SetInt(int64_t index, int64_t value);

 private:
  TensorType type_;
  std::shared_ptr<std::byte> data_;
};

using TensorMap = std::map<std::string, Tensor, std::less<>>;

}  // namespace graphopt
