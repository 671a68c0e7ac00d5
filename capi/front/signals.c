#include <dlfcn.h>
#include <signal.h>

#include "front.h"

/* The signals for which a Go library installs handlers. It passes on those that did not arise in Go. */
static struct {
  int number;
  struct sigaction host, go;
} taken[] = {{.number = SIGSEGV}, {.number = SIGBUS}, {.number = SIGFPE}, {.number = SIGPIPE}, {.number = SIGURG}};

enum { takenCount = sizeof taken / sizeof *taken };

void* openGuardingSignals(const char* path) {
  for (int i = 0; i < takenCount; i++) sigaction(taken[i].number, NULL, &taken[i].host);

  /* Go's threads keep the mask that it was loaded with. So the host's signals go to the host's threads, where they
   * interrupt its system calls and reach its sigwait. */
  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  void* library = dlopen(path, RTLD_LAZY | RTLD_LOCAL);
  pthread_sigmask(SIG_SETMASK, &before, NULL);

  for (int i = 0; i < takenCount; i++) {
    /* Go needs only not to die of SIGPIPE, and the host's children inherit "ignore" but not a handler. */
    if (taken[i].number == SIGPIPE && taken[i].host.sa_handler == SIG_IGN) sigaction(SIGPIPE, &taken[i].host, NULL);
    sigaction(taken[i].number, NULL, &taken[i].go);
  }
  return library;
}

void restoreHostSignals(void) {
  for (int i = 0; i < takenCount; i++) {
    struct sigaction now;
    sigaction(taken[i].number, NULL, &now);
    if (now.sa_handler == taken[i].go.sa_handler && now.sa_handler != taken[i].host.sa_handler) {
      sigaction(taken[i].number, &taken[i].host, NULL);
    }
    taken[i].go = taken[i].host;
  }
}
