/* The core is linked with --wrap=pthread_create, which sends the Go runtime's requests for threads here. */
#include "threads.h"

static const ThreadSource* source;

/* The runtime asks for its first thread while the core is being loaded, before a front can have named a source. */
static struct {
  void* (*routine)(void*);
  void* argument;
} first;

__attribute__((visibility("hidden"))) int __wrap_pthread_create(pthread_t* thread, const pthread_attr_t* attributes,
                                                                void* (*routine)(void*), void* argument) {
  if (source) return source->create(thread, attributes, routine, argument);
  first.routine = routine;
  first.argument = argument;
  return 0;
}

int gocclStartRuntime(const ThreadSource* chosen) {
  source = chosen;
  if (!first.routine) return 0; /* The core was linked without the flag, and its runtime has started by itself. */
  pthread_t thread;
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
  int error = source->create(&thread, &attributes, first.routine, first.argument);
  pthread_attr_destroy(&attributes);
  return error;
}

__attribute__((visibility("hidden"))) Status reserveForRanks(int ranks) { return source ? source->reserve(ranks) : 0; }
