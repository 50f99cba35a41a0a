// Describes NumPy arrays in bulk: in Python that is most of a call's cost for each tensor.
#include <pybind11/numpy.h>

#include "bindings/bindings.h"

namespace rdmap2p {
namespace {

/// For each value, `make(value, owner, anchor, address, length, dtype, shape)` if it is a writable
/// row-major `ndarray` whose type is in `type_names`, else None.
py::list describe_packed(const py::list& values, const py::handle& ndarray,
                         const py::dict& type_names, const py::function& make) {
  py::list described;
  for (const py::handle value : values) {
    described.append(py::none());
    if (!py::type::handle_of(value).is(ndarray)) continue;
    const auto array = py::reinterpret_borrow<py::array>(value);
    PyObject* dtype = PyDict_GetItem(type_names.ptr(), array.dtype().ptr());
    if (dtype == nullptr || !array.writeable() || (array.flags() & py::array::c_style) == 0)
      continue;
    const py::object base = array.base();
    const py::handle anchor = base && py::type::handle_of(base).is(ndarray) ? base : value;
    py::tuple shape(array.ndim());
    for (py::ssize_t axis = 0; axis < array.ndim(); ++axis) shape[axis] = array.shape(axis);
    described[described.size() - 1] =
        make(value, value, anchor, reinterpret_cast<uintptr_t>(array.data()), array.nbytes(),
             py::handle(dtype), shape);
  }
  return described;
}

}  // namespace

void bind_arrays(py::module_& module) { module.def("describe_packed", &describe_packed); }

}  // namespace rdmap2p
