/* Loads the Go core at the first call that needs it, and a fresh copy in a forked child: the threads of the inherited
 * one are gone, so a call into it would hang. */
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <unistd.h>

#include "front.h"

enum { maxGenerations = 1 << 9 }; /* A handle has nine bits for its core. */

const Core* _Atomic loadedCore;

static char corePath[PATH_MAX];

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* Held to load, and across fork. Guards what follows. */
static Bridge* shared;                                   /* That of the first core, whether or not it runs. */
static bool forked;                                      /* An ancestor had loaded a core. */

static void beforeFork(void) { pthread_mutex_lock(&lock); }

static void afterForkInParent(void) { pthread_mutex_unlock(&lock); }

static void afterForkInChild(void) {
  if (shared) {
    if (shared->current) shared->current->abandon();
    shared->current = NULL;
    loadedCore = NULL;
    forked = true;
    restoreHostSignals();
  }
  pthread_mutex_unlock(&lock);
}

static void prepare(void) {
  Dl_info self;
  char path[PATH_MAX];
  int directory = 0;
  if (dladdr(corePath, &self) && realpath(self.dli_fname, path)) directory = strrchr(path, '/') + 1 - path;
  snprintf(corePath, sizeof corePath, "%.*slibgoccl-core.so", directory, path);
  pthread_atfork(beforeFork, afterForkInParent, afterForkInChild);
}

/* At load, since our own path may be relative to a directory that the host will leave. */
__attribute__((constructor)) static void prepareOnce(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, prepare);
}

/* Were a standard descriptor left closed, one of our sockets would take its number, and then the host's printing. */
static void fillStandardDescriptors(void) {
  for (int fd = 0; fd <= STDERR_FILENO; fd++) {
    if (fcntl(fd, F_GETFD) >= 0) continue;
    int filler = open("/dev/null", O_RDWR | O_CLOEXEC);
    if (filler > STDERR_FILENO) close(filler);
  }
}

static Status openBridge(const char* path, Bridge** out) {
  void* library = openGuardingSignals(path);
  if (!library) {
    return fail(gocclSystemError, "cannot load %s, which must lie beside this library: %s", corePath, dlerror());
  }
  Bridge* bridge = dlsym(library, "gocclBridge");
  if (!bridge || bridge->version != BRIDGE_VERSION) {
    return fail(gocclSystemError, "%s is from another release of goccl; install it again", corePath);
  }
  *out = bridge;
  return 0;
}

/* Returns a descriptor, or -1 and errno. */
static int copyCore(void) {
  int file = open(corePath, O_RDONLY | O_CLOEXEC);
  if (file < 0) return -1;
  int copy = memfd_create("libgoccl-core.so", MFD_CLOEXEC);
  ssize_t sent = -1;
  while (copy >= 0 && (sent = sendfile(copy, file, NULL, 1 << 30)) != 0) {
    if (sent < 0 && errno != EINTR) break;
  }
  int cause = errno;
  close(file);
  if (sent < 0 && copy >= 0) close(copy);
  errno = cause;
  return sent < 0 ? -1 : copy;
}

static Status openCopy(unsigned generation, Bridge** out) {
  if (generation >= maxGenerations) {
    return fail(gocclInvalidUsage, "%d generations of forked processes have used goccl; exec a new one",
                maxGenerations);
  }
  int copy = copyCore();
  if (copy < 0) return fail(gocclSystemError, "cannot copy %s for a forked process: %m", corePath);
  /* dlopen returns the old library for a name that it has seen, so each generation spells the path its own way. */
  char slashes[maxGenerations + 1] = "", path[sizeof slashes + 32];
  memset(slashes, '/', generation);
  snprintf(path, sizeof path, "/proc/self/fd/%s%d", slashes, copy);
  Status status = openBridge(path, out);
  close(copy);
  return status;
}

/* The caller holds both locks. */
static Status startCore(void) {
  Bridge* bridge = shared;
  Status status = shared->generation > 0 ? openCopy(shared->generation, &bridge) : 0;
  if (!status) status = bridge->core.start(shared->generation++);
  if (!status) shared->current = &bridge->core;
  return status;
}

Status loadCore(void) {
  if (loadedCore) return 0;
  prepareOnce();
  pthread_mutex_lock(&lock);
  fillStandardDescriptors();
  hideGoSettings();
  Status status = shared ? 0 : openBridge(corePath, &shared);
  if (!status) {
    pthread_mutex_lock(&shared->lock);
    if (!shared->current) status = startCore();
    loadedCore = shared->current;
    pthread_mutex_unlock(&shared->lock);
  }
  restoreGoSettings();
  pthread_mutex_unlock(&lock);
  return status;
}

Status refuseHandle(void) {
  return fail(gocclInvalidArgument, "%s",
              forked ? "this handle was inherited through fork; only the process that made it can use it"
                     : "this is not a handle: the process has made no communicator yet");
}
