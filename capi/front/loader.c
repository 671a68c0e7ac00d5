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
#include <sys/stat.h>
#include <unistd.h>

#include "front.h"

enum { maxGenerations = 1 << 9 }; /* A handle has nine bits for its core. */

/* The entry points of one copy of the core. */
typedef struct {
  Bridge* bridge;
  StartRuntime* startRuntime;
} Library;

const Core* _Atomic loadedCore;

static char corePath[PATH_MAX];

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* Held to load, and across fork. Guards what follows. */
static Library first;                                    /* The first core, whether or not it runs. */
static bool forked;                                      /* An ancestor had loaded a core. */

static void beforeFork(void) { pthread_mutex_lock(&lock); }

static void afterForkInParent(void) { pthread_mutex_unlock(&lock); }

static void afterForkInChild(void) {
  forgetThreads();
  Bridge* shared = first.bridge;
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

/* This runs at load, since the library's own path may be relative to a directory that the host will leave. */
__attribute__((constructor)) static void prepareOnce(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, prepare);
}

/* Opens /dev/null on any standard descriptor that is closed. Otherwise one of our sockets would take its number, and
 * the host would print into that socket. */
static void fillStandardDescriptors(void) {
  for (int fd = 0; fd <= STDERR_FILENO; fd++) {
    if (fcntl(fd, F_GETFD) >= 0) continue;
    int filler = open("/dev/null", O_RDWR | O_CLOEXEC);
    if (filler > STDERR_FILENO) close(filler);
  }
}

static Status openLibrary(const char* path, Library* out) {
  void* library = openGuardingSignals(path);
  if (!library) {
    return fail(gocclSystemError, "cannot load %s, which must lie beside this library: %s", corePath, dlerror());
  }
  Bridge* bridge = dlsym(library, "gocclBridge");
  StartRuntime* startRuntime = dlsym(library, "gocclStartRuntime");
  if (!bridge || !startRuntime || bridge->version != BRIDGE_VERSION) {
    return fail(gocclSystemError, "%s is from another release of goccl; install it again", corePath);
  }
  *out = (Library){bridge, startRuntime};
  return 0;
}

/* Copies the core into a memory file. Returns its descriptor, or -1 with errno set. */
static int copyCore(void) {
  int file = open(corePath, O_RDONLY | O_CLOEXEC);
  if (file < 0) return -1;
  int copy = memfd_create("libgoccl-core.so", MFD_CLOEXEC);
  ssize_t sent = -1;
  while (copy >= 0 && sent != 0) {
    sent = sendfile(copy, file, NULL, 1 << 30);
    if (sent < 0 && errno != EINTR) break;
  }
  int cause = errno;
  close(file);
  if (sent < 0 && copy >= 0) close(copy);
  errno = cause;
  return sent < 0 ? -1 : copy;
}

static Status openCopy(unsigned generation, Library* out) {
  if (generation >= maxGenerations) {
    return fail(gocclInvalidUsage, "%d generations of forked processes have used goccl; exec a new one",
                maxGenerations);
  }
  struct stat file;
  Status status = stat(corePath, &file) == 0 ? checkFileSize(file.st_size) : 0;
  if (status) return status;
  int copy = copyCore();
  if (copy < 0) return fail(gocclSystemError, "cannot copy %s for a forked process: %m", corePath);
  /* dlopen returns the old library for a name that it has seen, so each generation spells the path its own way. */
  char slashes[maxGenerations + 1] = "", path[sizeof slashes + 32];
  memset(slashes, '/', generation);
  snprintf(path, sizeof path, "/proc/self/fd/%s%d", slashes, copy);
  status = openLibrary(path, out);
  close(copy);
  return status;
}

/* Checks for and reserves what a new runtime needs, since it would end the process if it lacked anything. Calling
 * this twice is harmless. */
static Status prepareForRuntime(void) {
  Status status = checkDescriptors();
  return status ? status : reserveThreads(1);
}

/* If the other front has loaded the core, its runtime may be running already, and then needs nothing more. */
static Status openFirst(void) {
  void* loaded = dlopen(corePath, RTLD_LAZY | RTLD_NOLOAD);
  Status status = loaded ? 0 : prepareForRuntime();
  return status ? status : openLibrary(corePath, &first);
}

/* The caller holds both locks. */
static Status startCore(Bridge* shared) {
  Library library = first;
  Status status = prepareForRuntime();
  if (!status && shared->generation > 0) status = openCopy(shared->generation, &library);
  if (status) return status;
  int error = library.startRuntime(&threadSource);
  if (error) return fail(gocclSystemError, "cannot start the core's first thread: %s", strerror(error));
  status = library.bridge->core.start(shared->generation);
  shared->generation++;
  if (!status) shared->current = &library.bridge->core;
  return status;
}

/* The caller holds this front's lock. */
static Status findOrStartCore(void) {
  Status status = first.bridge ? 0 : openFirst();
  bool startedHere = false;
  if (!status) {
    Bridge* shared = first.bridge;
    pthread_mutex_lock(&shared->lock);
    if (!shared->current) {
      status = startCore(shared);
      startedHere = !status;
    }
    loadedCore = shared->current;
    pthread_mutex_unlock(&shared->lock);
  }
  if (!startedHere) releaseThreads();
  return status;
}

Status loadCore(void) {
  if (loadedCore) return 0;
  prepareOnce();
  pthread_mutex_lock(&lock);
  Status status = 0;
  if (!loadedCore) { /* Another thread may have loaded it meanwhile. */
    fillStandardDescriptors();
    hideGoSettings();
    status = findOrStartCore();
    restoreGoSettings();
  }
  pthread_mutex_unlock(&lock);
  return status;
}

Status invalidHandleError(void) {
  return fail(gocclInvalidArgument, "%s",
              forked ? "this handle was inherited through fork; only the process that made it can use it"
                     : "this is not a handle: the process has made no communicator yet");
}
