// Passes a unique id from rank 0 to the others through torch's store.
#pragma once

#include <goccl.h>

#include <future>
#include <torch/csrc/distributed/c10d/Store.hpp>

namespace goccl {

// Rank 0's side. It returns once `stop` is ready.
void answerTickets(c10d::Store& store, const gocclUniqueId& id, const std::shared_future<void>& stop);

// Any other rank's. The timeout is in seconds.
gocclUniqueId fetchId(c10d::Store& store, double timeout);

}  // namespace goccl
