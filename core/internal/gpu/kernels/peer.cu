// The kernels that each rank launches for itself, and that work over connections. `make kernels` compiles them.
// Start reading at connection.h.

#include "channel.h"
#include "messages.h"
#include "oneshot.h"

extern "C" __global__ void __launch_bounds__(blockThreads, 1) runChannels(const __grid_constant__ Call call) {
  __shared__ Shared s;
  runChannel(call, s);
}

extern "C" __global__ void __launch_bounds__(blockThreads, 1) runOneShot(const __grid_constant__ OneShotCall call) {
  __shared__ OneShotShared s;
  OneShot{call, call.c, s}.run();
}

extern "C" __global__ void __launch_bounds__(messageThreads, 2) runMessages(const __grid_constant__ MessageCall call) {
  __shared__ StartedTable copy;
  serveMessages(call, copy);
}
