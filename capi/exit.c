/* Lets a process that exits without destroying its communicators see its last frames through. */
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

void goBeforeExit(void);

static pid_t owner; /* A forked child inherits the handler, and must not enter this runtime. */

static void* run(void* unused) {
  goBeforeExit();
  return unused;
}

/* exit may be called from a signal handler, or from a thread that is inside Go. So another thread enters Go. */
static void beforeExit(void) {
  if (getpid() != owner) return;
  pthread_t thread;
  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  int error = pthread_create(&thread, NULL, run, NULL);
  pthread_sigmask(SIG_SETMASK, &before, NULL);
  if (!error) pthread_join(thread, NULL);
}

void installExitHook(void) {
  owner = getpid();
  atexit(beforeExit);
}
