/* The reserve of threads for the Go runtime (see ../threads.h). Merely testing that threads can be made would not do:
 * the ranks of a job share the limit, and start together, so each would count the same free threads. */
#include <semaphore.h>
#include <signal.h>
#include <stdlib.h>

#include "front.h"

/* Measured: the runtime makes 7 to 10 threads for one of two ranks, and up to 13 for one of 32 on overloaded cores.
 * Each further rank in the process has one that watches its peers on this host, one that polls its sockets, one
 * that drives its calls, a proxy and a writer. Go keeps its threads, so none has to be made twice. */
enum { threadsForOneRank = 16, threadsForEachFurtherRank = 5 };

/* A thread that waits to be given a routine. It owns this record, and frees it when it wakes. */
typedef struct SpareThread {
  struct SpareThread* next;
  pthread_t thread;
  sem_t wake;
  void* (*routine)(void*); /* NULL tells it to exit. */
  void* argument;
} SpareThread;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* Guards what follows. */
static SpareThread* spares;
static int threadCount; /* The spares, and those that the runtime has taken. */
static sem_t started;   /* Each new spare posts it once. */

static void waitFor(sem_t* semaphore) {
  while (sem_wait(semaphore) != 0) continue; /* A signal interrupted it. */
}

static void* runSpare(void* record) {
  /* A thread's first malloc may take 64 MiB of address space for an arena. Let that happen before the space is counted.
   */
  void* volatile first = malloc(1);
  free(first);
  sem_post(&started);

  SpareThread* self = record;
  waitFor(&self->wake);
  void* (*routine)(void*) = self->routine;
  void* argument = self->argument;
  free(self);
  return routine ? routine(argument) : NULL;
}

/* The caller holds the lock. A spare blocks every signal, as Go expects of a new thread. */
static bool addSpare(void) {
  SpareThread* spare = calloc(1, sizeof *spare);
  if (!spare) return false;
  sem_init(&spare->wake, 0, 0);
  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  int error = pthread_create(&spare->thread, NULL, runSpare, spare);
  pthread_sigmask(SIG_SETMASK, &before, NULL);
  if (error) {
    free(spare);
    return false;
  }
  spare->next = spares;
  spares = spare;
  threadCount++;
  return true;
}

/* The caller holds the lock. Ends the newest spares. */
static void endSpares(int count) {
  for (; count > 0 && spares; count--) {
    SpareThread* spare = spares;
    pthread_t thread = spare->thread;
    spares = spare->next;
    threadCount--;
    sem_post(&spare->wake);
    pthread_join(thread, NULL);
  }
}

/* The caller holds the lock. Adds all that are missing, or none. */
static Status growTo(int total) {
  int missing = total - threadCount;
  if (missing <= 0) return 0;
  bool newRuntime = threadCount == 0;
  Status status = checkMemory(newRuntime, missing);
  if (status) return status;

  sem_init(&started, 0, 0);
  int added = 0;
  for (; added < missing; added++) {
    const bool made = addSpare();
    if (!made) break;
  }
  for (int i = 0; i < added; i++) waitFor(&started);

  status = added < missing ? threadLimitError(missing, added) : checkMemory(newRuntime, 0);
  if (status) endSpares(added);
  return status;
}

Status reserveThreads(int ranks) {
  pthread_mutex_lock(&lock);
  Status status = growTo(threadsForOneRank + threadsForEachFurtherRank * (ranks - 1));
  pthread_mutex_unlock(&lock);
  return status;
}

void releaseThreads(void) {
  pthread_mutex_lock(&lock);
  endSpares(threadCount);
  pthread_mutex_unlock(&lock);
}

void forgetThreads(void) {
  pthread_mutex_init(&lock, NULL);
  spares = NULL;
  threadCount = 0;
}

/* A spare is detached and has the default stack, which is what Go asks for. Any other request needs a new thread. */
static bool canUseSpare(const pthread_attr_t* attributes) {
  int detached = PTHREAD_CREATE_JOINABLE;
  size_t stack = 0;
  if (attributes) {
    pthread_attr_getdetachstate(attributes, &detached);
    pthread_attr_getstacksize(attributes, &stack);
  }
  return detached == PTHREAD_CREATE_DETACHED && stack <= defaultStackSize();
}

static int createThread(pthread_t* thread, const pthread_attr_t* attributes, void* (*routine)(void*), void* argument) {
  if (!canUseSpare(attributes)) return pthread_create(thread, attributes, routine, argument);
  pthread_mutex_lock(&lock);
  SpareThread* spare = spares;
  if (spare) spares = spare->next;
  pthread_mutex_unlock(&lock);
  if (!spare) return pthread_create(thread, attributes, routine, argument);

  *thread = spare->thread;
  pthread_detach(spare->thread);
  spare->routine = routine;
  spare->argument = argument;
  sem_post(&spare->wake);
  return 0;
}

const ThreadSource threadSource = {.create = createThread, .reserve = reserveThreads};
