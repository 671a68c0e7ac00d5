#include "store.h"

#include <algorithm>
#include <cstring>
#include <mutex>
#include <unordered_set>

#include "process.h"

namespace goccl {
namespace {

// A store can outlive a job that is restarted, or a group that is made again, so no fixed key can be trusted to hold
// a live id. Instead a rank draws a new ticket, and rank 0 answers only tickets that have been drawn.
const std::string kDrawn = "goccl/v1/drawn";
const std::string kAnswered = "goccl/v1/answered";
std::string answerKey(int64_t ticket) { return "goccl/v1/id/" + std::to_string(ticket); }

// A rank that is quick to make the same group again can be answered by a rank 0 that is still finishing the last.
bool firstSight(const gocclUniqueId& id) {
  static std::mutex mutex;
  static auto& seen = *new std::unordered_set<size_t>;
  const std::lock_guard lock(mutex);
  return seen.insert(std::hash<std::string_view>{}({id.bytes, sizeof id.bytes})).second;
}

}  // namespace

void answerTickets(c10d::Store& store, const gocclUniqueId& id, const std::shared_future<void>& stop) {
  const std::vector<uint8_t> answer(std::begin(id.bytes), std::end(id.bytes));
  const Poller poller;
  int64_t answered = store.add(kAnswered, 0);
  std::chrono::duration<double> pause{};
  do {
    const int64_t drawn = store.add(kDrawn, 0);
    for (int64_t ticket = answered + 1; ticket <= drawn; ++ticket) store.set(answerKey(ticket), answer);
    if (drawn > answered) answered = store.add(kAnswered, drawn - answered);
    pause = std::chrono::duration<double>(std::clamp(poller.elapsed() / 16, 100e-6, 10e-3));
  } while (stop.wait_for(pause) != std::future_status::ready);
}

gocclUniqueId fetchId(c10d::Store& store, double timeout) {
  const Poller poller;
  gocclUniqueId id;
  do {
    const std::string key = answerKey(store.add(kDrawn, 1));
    while (!store.check({key})) {
      if (poller.elapsed() > timeout) fail("rank 0 did not join within ", timeout, " s. Check that it was started.");
      poller.sleep();
    }
    const std::vector<uint8_t> answer = store.get(key);
    if (answer.size() != sizeof id.bytes) fail("the store's key ", key, " does not hold a goccl id");
    std::memcpy(id.bytes, answer.data(), sizeof id.bytes);
  } while (!firstSight(id));
  return id;
}

}  // namespace goccl
