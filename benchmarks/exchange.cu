// Times the low-latency all-to-all against the ordinary one, and a put with a signal against a send, between threads on
// one GPU: exchange RANKS BYTES, where BYTES is what a rank sends to each.
#include <pthread.h>

#include <algorithm>
#include <chrono>
#include <functional>
#include <thread>
#include <vector>

#include "../examples/device_common.h"

using Word = unsigned long long;
constexpr int calls = 1000, rounds = 7;

__global__ void lowLatency(gocclDeviceComm comm, Word* to, const Word* from) {
  goccl::Exchange(comm, 0).allToAll(to, from, comm.slots);
}

struct Candidate {
  const char* name;
  std::function<void()> call;
  bool fromEveryRank;
  std::vector<double> times;
};

static void runRank(const gocclUniqueId* id, int rank, int size, int words, pthread_barrier_t* barrier) {
  const size_t bytes = sizeof(Word) * words * size;
  const int next = (rank + 1) % size, previous = (rank + size - 1) % size;
  gocclComm comm;
  cudaStream_t stream;
  cudaFuncAttributes loaded;  // A lazy load would wait for the other threads' kernels.
  Word *from, *to;
  check(cudaSetDevice(0));
  check(cudaFuncGetAttributes(&loaded, lowLatency));
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  check(cudaMalloc(&from, bytes));
  check(gocclMemAlloc((void**)&to, bytes));
  check(gocclCommInit(&comm, id, rank, size, nullptr));
  gocclDeviceRequirements needs = {GOCCL_DEVICE_LAYOUT};
  needs.exchanges = 1;
  needs.slots = words;
  gocclDeviceComm device;
  check(gocclDeviceCommCreate(&device, comm, &needs, {}));

  const auto call = [&](gocclKind kind, int peer, Word* send, Word* recv, int64_t count) {
    gocclCall c = {sizeof c, comm, kind};
    c.root = peer;
    c.stream = stream;
    c.send = {send, count, nullptr, gocclUint64, gocclCudaMemory};
    c.recv = c.send;
    c.recv.data = recv;
    return c;
  };
  const gocclCall allToAll = call(gocclAllToAll, 0, from, to, words * size);
  const gocclCall messages[] = {call(gocclSend, next, from + next * words, nullptr, words),
                                call(gocclRecv, previous, nullptr, to + previous * words, words)};
  gocclCall puts[] = {call(gocclPutSignal, next, from + next * words, nullptr, words),
                      call(gocclWaitSignal, previous, nullptr, nullptr, 0)};
  puts[0].offset = sizeof(Word) * rank * words;
  check(gocclWindowRegister(&puts[0].window, comm, &allToAll.recv, {}));
  Candidate candidates[] = {
      {"low-latency all-to-all", [&] { lowLatency<<<1, 256, 0, stream>>>(device, to, from); }, true},
      {"ordinary all-to-all", [&] { check(gocclRun(&allToAll, 1)); }, true},
      {"put and wait, in a ring", [&] { check(gocclRun(puts, 2)); }, false},
      {"send and receive, in a ring", [&] { check(gocclRun(messages, 2)); }, false}};

  std::vector<Word> values(words * size);
  const auto value = [&](int round, int sender, int i) { return (Word)round << 40 | (Word)sender << 32 | i; };
  for (int round = 0; round <= rounds; round++) {  // The first warms up.
    for (Candidate& c : candidates) {
      for (int i = 0; i < words * size; i++) values[i] = value(round, rank, i);
      check(cudaMemcpyAsync(from, values.data(), bytes, cudaMemcpyDefault, stream));
      check(cudaMemsetAsync(to, 0xff, bytes, stream));
      check(cudaStreamSynchronize(stream));
      pthread_barrier_wait(barrier);
      const auto start = std::chrono::steady_clock::now();
      for (int i = 0; i < calls; i++) c.call();
      check(cudaStreamSynchronize(stream));
      pthread_barrier_wait(barrier);
      const std::chrono::duration<double, std::micro> spent = std::chrono::steady_clock::now() - start;
      if (round > 0) c.times.push_back(spent.count() / calls);
      check(cudaMemcpyAsync(values.data(), to, bytes, cudaMemcpyDefault, stream));
      check(cudaStreamSynchronize(stream));
      for (int i = 0; i < words * size; i++) {
        const bool due = c.fromEveryRank || i / words == previous;
        check(!due || values[i] == value(round, i / words, rank * words + i % words), c.name);
      }
    }
  }
  for (Candidate& c : candidates) {
    std::sort(c.times.begin(), c.times.end());
    if (rank > 0) continue;
    std::printf("%d ranks, %zu B each: %-28s %7.1f us (%.1f to %.1f)\n", size, sizeof(Word) * words, c.name,
                c.times[rounds / 2], c.times.front(), c.times.back());
  }
  check(gocclCommDestroy(comm));
}

int main(int argc, char** argv) {
  const int size = argc == 3 ? std::atoi(argv[1]) : 0, words = argc == 3 ? std::atoi(argv[2]) / 8 : 0;
  check(size > 1 && words > 0, "usage: exchange RANKS BYTES");
  gocclUniqueId id;
  pthread_barrier_t barrier;
  check(gocclGetUniqueId(&id));
  pthread_barrier_init(&barrier, nullptr, size);
  std::vector<std::thread> threads;
  for (int rank = 0; rank < size; rank++) threads.emplace_back(runRank, &id, rank, size, words, &barrier);
  for (std::thread& thread : threads) thread.join();
}
