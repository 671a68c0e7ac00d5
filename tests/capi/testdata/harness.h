/* Scenarios check themselves, and fail by exiting with a message on standard output. */
#ifndef HARNESS_H_
#define HARNESS_H_

#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "goccl.h"
#include "nccl.h"

#define SCENARIO(name)                                                                    \
  static void name(void);                                                                 \
  __attribute__((constructor)) static void add_##name(void) { addScenario(#name, name); } \
  static void name(void)

#define CHECK(condition) ((condition) ? (void)0 : die(__FILE__, __LINE__, "%s is false", #condition))
#define EQUAL(got, want) equal(__FILE__, __LINE__, #got, got, want)
#define CONTAINS(text, part) (strstr(text, part) ? (void)0 : die(__FILE__, __LINE__, "no \"%s\" in: %s", part, text))

/* The call, of either front, gives this result with a message that contains part. */
#define FAILS(call, want, part) \
  returns(__FILE__, __LINE__, #call, call, want, part, #call[0] == 'n' ? lastNcclError : gocclLastError)
#define OK(call) FAILS(call, 0, "")

void addScenario(const char* name, void (*run)(void));
_Noreturn void die(const char* file, int line, const char* format, ...) __attribute__((format(printf, 3, 4)));
void equal(const char* file, int line, const char* text, double got, double want);
void returns(const char* file, int line, const char* text, int got, int want, const char* part,
             const char* (*message)(void));
const char* lastNcclError(void);

/* This process's place in the job that runRanks started. */
extern int rank, size;

/* Memory that a scenario's processes share, whatever goccl does. */
extern struct Shared {
  gocclUniqueId id;
  atomic_int arrivals, step;
  _Atomic double faultTime;
}* shared;

/* Runs body in each of count new processes, and checks that they succeed, but for a victim that SIGKILL ends. */
void runRanks(int count, void (*body)(void));
void runRanksWithVictim(int count, int victim, void (*body)(void));

/* Forks a process that runs body and exits normally. */
pid_t startChild(void (*body)(void));
int waitFor(pid_t child);

/* A barrier between the ranks that does not use goccl. */
void hostBarrier(void);
void awaitStep(int step);

/* Every rank calls these to make a communicator. */
gocclUniqueId shareId(void);
gocclComm joinGoccl(void);
ncclComm_t joinNccl(void);
ncclUniqueId asNccl(gocclUniqueId id);

gocclBuffer ints(int* data, int64_t count);
gocclCall callOf(gocclComm comm, gocclKind kind, gocclBuffer send, gocclBuffer recv, int root);

/* Sums rank + 1 over the ranks, and checks the result. */
void checkGoccl(gocclComm comm);
void checkNccl(ncclComm_t comm);

double now(void);
void sleepFor(double seconds);
int threads(void);
int descriptors(void);

/* The number of copies of the Go core in this process. */
int cores(void);

#endif
