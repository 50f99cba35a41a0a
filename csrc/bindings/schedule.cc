#include "schedule/schedule.h"

#include <pybind11/stl.h>

#include "bindings/bindings.h"

namespace rdmap2p {

void bind_schedule(py::module_& module) {
  py::enum_<Algorithm>(module, "Algorithm")
      .value("AUTO", Algorithm::kAuto)
      .value("BINOMIAL", Algorithm::kBinomial)
      .value("CHAIN", Algorithm::kChain)
      .value("TREE", Algorithm::kTree)
      .value("SEQUENTIAL", Algorithm::kSequential);

  py::class_<Receipt>(module, "Receipt")
      .def_readonly("step", &Receipt::step)
      .def_readonly("sender", &Receipt::sender)
      .def_readonly("block", &Receipt::block);

  py::class_<Schedule>(module, "Schedule")
      .def(py::init<Algorithm, uint32_t, uint64_t>(), py::arg("algorithm"), py::arg("size"),
           py::arg("blocks"))
      .def("steps", &Schedule::steps)
      .def("senders", &Schedule::senders, py::arg("rank"))
      .def("next", &Schedule::next, py::arg("rank"), py::arg("sender"), py::arg("step"));
}

}  // namespace rdmap2p
