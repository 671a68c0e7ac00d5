/* How the core's Go runtime gets its threads. The runtime ends the process if it cannot make one, so it takes them from
 * a reserve that the front has made beforehand, where a failure is only an error. */
#ifndef GOCCL_THREADS_H_
#define GOCCL_THREADS_H_

#include "bridge.h"

/* What a front does for the core. Both may be called from any thread. */
typedef struct {
  /* Is pthread_create, but takes a reserved thread if there is one. */
  int (*create)(pthread_t*, const pthread_attr_t*, void* (*routine)(void*), void* argument);
  /* Enlarges the reserve, if need be, for a process that holds so many ranks of one communicator. */
  Status (*reserve)(int ranks);
} ThreadSource;

/* The type of the core's symbol gocclStartRuntime. Loading the core does not start its runtime; this does. It returns 0
 * or an errno. */
typedef int StartRuntime(const ThreadSource*);

#endif
