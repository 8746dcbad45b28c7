#include "python/src/arrays.h"

#include <algorithm>
#include <bit>

namespace graphopt::python {
namespace {

// What kernels and cuBLASLt's plans take for granted of a tensor on a GPU.
constexpr uintptr_t kGpuAlignment = 16;

nb::object Interned(const char* name) { return nb::steal(PyUnicode_InternFromString(name)); }

std::optional<void*> ReadBuffer(nb::handle array, bool written, std::vector<int64_t>& sizes) {
  Py_buffer buffer;
  if (PyObject_GetBuffer(array.ptr(), &buffer, written ? PyBUF_STRIDED : PyBUF_STRIDED_RO) != 0) {
    PyErr_Clear();
    return std::nullopt;
  }
  sizes.push_back(buffer.ndim);
  sizes.insert(sizes.end(), buffer.shape, buffer.shape + buffer.ndim);
  bool fits = true;
  for (int dim = 0; dim < buffer.ndim; ++dim) {
    fits = fits && buffer.strides[dim] >= 0 && buffer.strides[dim] % buffer.itemsize == 0;
    sizes.push_back(buffer.strides[dim] / buffer.itemsize);
  }
  void* const address = buffer.buf;
  PyBuffer_Release(&buffer);
  return fits ? std::optional(address) : std::nullopt;
}

}  // namespace

Library::Library(nb::object arrays)
    : arrays_(std::move(arrays)),
      types_(arrays_.attr("plain_types")),
      is_torch_(nb::cast<bool>(arrays_.attr("is_torch"))),
      gpu_(nb::cast<int>(arrays_.attr("gpu"))),
      stream_(arrays_.attr("stream")),
      dtype_(Interned("dtype")),
      shape_(Interned("shape")),
      stride_(Interned("stride")),
      data_ptr_(Interned("data_ptr")),
      is_neg_(Interned("is_neg")),
      is_cpu_(Interned("is_cpu")),
      get_device_(Interned("get_device")) {}

std::optional<CudaStream> Library::CurrentStream() const {
  if (!on_gpu()) return std::nullopt;
  return CudaStream{std::bit_cast<void*>(nb::cast<uintptr_t>(stream_()))};
}

// PyTorch's tensors of zeros have no memory.
bool Library::CanUse(const void* address, DType dtype) const {
  const auto bits = reinterpret_cast<uintptr_t>(address);
  return bits != 0 && bits % (on_gpu() ? kGpuAlignment : SizeBytes(dtype)) == 0;
}

void* Library::AddressOf(nb::handle array) const {
  if (is_torch_) return std::bit_cast<void*>(nb::cast<uintptr_t>(array.attr(data_ptr_)()));
  std::vector<int64_t> sizes;
  return ReadBuffer(array, true, sizes).value_or(nullptr);
}

// A sparse or nested tensor raises when it is asked for what it lacks.
std::optional<void*> Library::ReadTensor(nb::handle tensor, std::vector<int64_t>& sizes) const try {
  const bool is_here = on_gpu() ? nb::cast<int>(tensor.attr(get_device_)()) == gpu_
                                : nb::object(tensor.attr(is_cpu_)).is(Py_True);
  if (!is_here || tensor.attr(is_neg_)().is(Py_True)) return std::nullopt;
  const std::array<nb::object, 2> lists = {tensor.attr(shape_), tensor.attr(stride_)()};
  const Py_ssize_t rank = PyTuple_Size(lists[0].ptr());
  sizes.push_back(rank);
  for (const nb::object& list : lists) {
    for (Py_ssize_t dim = 0; dim < rank; ++dim)
      sizes.push_back(nb::cast<int64_t>(nb::handle(PyTuple_GetItem(list.ptr(), dim))));
  }
  return AddressOf(tensor);
} catch (const nb::python_error& error) {
  if (!error.matches(PyExc_RuntimeError)) throw;
  return std::nullopt;
}

std::optional<void*> Library::Read(nb::handle array, DType dtype, bool written,
                                   std::vector<int64_t>& sizes) {
  bool is_plain = false;
  for (const nb::handle type : types_) is_plain = is_plain || array.type().is(type);
  if (!is_plain) return std::nullopt;
  nb::object& expected = dtypes_.at(static_cast<size_t>(dtype));
  if (!expected) expected = arrays_.attr("named")(NameOf(dtype));
  if (const nb::object found = array.attr(dtype_); !found.is(expected) && !found.equal(expected))
    return std::nullopt;

  const size_t start = sizes.size();
  const std::optional<void*> address =
      is_torch_ ? ReadTensor(array, sizes) : ReadBuffer(array, written, sizes);
  if (address) {
    const auto shape = std::span(sizes).subspan(start + 1, sizes[start]);
    if (std::ranges::count(shape, 0) > 0 || CanUse(*address, dtype)) return address;
  }
  sizes.resize(start);
  return std::nullopt;
}

}  // namespace graphopt::python
