// Torch tensors and NumPy arrays, through the objects of graphopt._arrays. Nothing here is built
// against either library.
#pragma once

#include <array>
#include <optional>
#include <vector>

#include "python/src/bindings.h"
#include "runtime/internal/guest.h"

namespace graphopt::python {

// The arrays of one library on one device.
class Library {
 public:
  // `arrays` is a graphopt._arrays.Arrays.
  explicit Library(nb::object arrays);

  const nb::object& arrays() const { return arrays_; }
  bool on_gpu() const { return gpu_ >= 0; }
  std::optional<CudaStream> CurrentStream() const;

  // Appends the rank, the shape and the strides to `sizes`, and gives the address. Does nothing if
  // the object is not a plain array of that dtype that a plan can use where it lies.
  std::optional<void*> Read(nb::handle array, DType dtype, bool written,
                            std::vector<int64_t>& sizes);
  bool CanUse(const void* address, DType dtype) const;
  // Of an array that this made, or that is like one that it has read.
  void* AddressOf(nb::handle array) const;

  // Each calls the method of `arrays` with its name.
  nb::object Maker(const Layout& layout) const { return With("maker", layout); }
  nb::object View(nb::handle array, const Layout& layout) const {
    return With("view", layout, array);
  }
  nb::object Copy(nb::handle array, const Layout& layout) const {
    return With("copy", layout, array);
  }

 private:
  template <typename... Before>
  nb::object With(const char* method, const Layout& layout, Before... before) const {
    return arrays_.attr(method)(before..., NameOf(layout.type.dtype), ToPython(layout.type.shape),
                                ToPython(layout.strides));
  }
  std::optional<void*> ReadTensor(nb::handle tensor, std::vector<int64_t>& sizes) const;

  const nb::object arrays_;
  const nb::tuple types_;
  const bool is_torch_;
  const int gpu_;
  const nb::object stream_;
  std::array<nb::object, 32> dtypes_;  // by DType, once they are needed
  // Made once, since a lookup by a new string takes as long as the rest.
  const nb::object dtype_, shape_, stride_, data_ptr_, is_neg_, is_cpu_, get_device_;
};

}  // namespace graphopt::python
