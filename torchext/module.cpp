// goccl's backend for torch.distributed. It translates torch's calls into those of the C API, goccl.h, and has no
// collective logic of its own. python/goccl/_extension.py compiles it for the user's torch, at first use.
//
// To follow an all-reduce, read these in order:
//
//   operations.cpp      Backend::allreduce describes the call in a Batch
//   batch.h             a Batch turns tensors into gocclCalls, and keeps their memory alive
//   backend.cpp         Backend::launch runs the batch: blocking or asynchronous, on the CPU or on CUDA
//   work.cpp            blocking calls, and the Work of an asynchronous CPU call
//   work_on_stream.cpp  the same for CUDA
//
// The other files support those:
//
//   async_op.h          what the two kinds of Work share
//   comm.h              owns the communicator's handle
//   completer.h         background threads that complete futures
//   process.h           Python's errors, signals, exit and fork
//   streams.h           the order of CUDA streams, and barriers that wait for the GPU
//   receives.h          CUDA receives into non-contiguous tensors
//   store.h             lets the core use torch's store
//   recovery.cpp        shrinking and reconfiguring
//   window.cpp          one-sided windows
//
// This file defines the Python module. It includes the other sources, so that torch's headers are compiled only once.
#include <pybind11/chrono.h>
#include <torch/csrc/utils/pybind.h>

#include "backend.cpp"
#include "batch.cpp"
#include "comm.cpp"
#include "completer.cpp"
#include "operations.cpp"
#include "process.cpp"
#include "recovery.cpp"
#include "store.cpp"
#include "streams.cpp"
#include "window.cpp"
#include "work.cpp"
#include "work_on_stream.cpp"

namespace goccl {
namespace {

// torch 2.11's split_group deep-copies a backend's options, which its own base class does not allow.
struct CopyableOptions : c10d::Backend::Options {
  explicit CopyableOptions(const Options& options) : Options(options) {}
};

}  // namespace
}  // namespace goccl

PYBIND11_MODULE(goccl_torch, module) {
  namespace py = pybind11;
  using goccl::Backend;
  using goccl::CopyableOptions;
  using WithoutGil = py::call_guard<py::gil_scoped_release>;

  py::class_<CopyableOptions, c10d::Backend::Options, c10::intrusive_ptr<CopyableOptions>>(module, "Options")
      .def("__deepcopy__",
           [](const CopyableOptions& self, const py::object&) { return c10::make_intrusive<CopyableOptions>(self); });

  py::class_<Backend, c10d::Backend, c10::intrusive_ptr<Backend>>(module, "Backend")
      .def_property_readonly(
          "options", [](Backend& self) { return c10::make_intrusive<CopyableOptions>(*self.getBackendOptions()); })
      // A new group needs nothing from the ranks that it leaves out.
      .def("perform_nocolor_split", [](Backend&, const py::object&) {})
      .def("subgroup", &Backend::subgroup, WithoutGil())
      .def("quantized_allreduce", &Backend::quantizedAllreduce, WithoutGil())
      .def("quantized_reduce_scatter", &Backend::quantizedReduceScatter, WithoutGil())
      .def("failed_ranks", &Backend::failedRanks, WithoutGil())
      .def("offer_address", &Backend::offerAddress, WithoutGil())
      .def("tunnel", &Backend::tunnel, WithoutGil())
      .def("cancel_coalescing", &Backend::cancelCoalescing)
      .def("_set_default_timeout", &Backend::setTimeout);

  module.def(
      "create",
      [](c10::intrusive_ptr<c10d::Store> store, int rank, int size, std::chrono::milliseconds timeout, std::string name,
         bool connect) {
        return c10::make_intrusive<Backend>(std::move(store), rank, size, timeout, std::move(name),
                                            connect ? nullptr : std::make_shared<goccl::Comm>());
      },
      WithoutGil());

  module.def(
      "join_at_server",
      [](const std::string& address, const std::string& job, int rank, int size, std::chrono::milliseconds timeout) {
        return c10::make_intrusive<Backend>(nullptr, rank, size, timeout, job,
                                            std::make_shared<goccl::Comm>(address, job, rank, size, timeout));
      },
      WithoutGil());

  module.def(
      "prepare_exit",
      [] {
        goccl::markExiting();
        goccl::stopWatching();
      },
      WithoutGil());
}
