#define _GNU_SOURCE
#include "shim.h"

#include <dlfcn.h>
#include <link.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <unistd.h>

_Static_assert(sizeof(MemOp) == 48, "the size of CUstreamBatchMemOpParams");

static const char library[] = "libcuda.so.1";
enum { outOfMemory = 2, deinitialized = 4, relaxedCapture = 2 };

#define DEFINE(name, version, parameters, arguments) \
  static int(*driver##name) parameters;              \
  int goccl##name parameters { return driver##name arguments; }
DRIVER_FUNCTIONS(DEFINE)

static int countLoads(struct dl_phdr_info* info, size_t size, void* loads) {
  (void)size;
  *(unsigned long long*)loads = info->dlpi_adds;
  return 1;
}

int gocclDriverPresent(void) {
  // A failing dlopen searches the disk, so ask again only after some library has been loaded.
  static _Atomic unsigned long long absentAt;
  unsigned long long loads = 0;
  dl_iterate_phdr(countLoads, &loads);
  if (loads == absentAt) return 0;
  if (dlopen(library, RTLD_LAZY | RTLD_NOLOAD)) return 1;
  absentAt = loads;
  return 0;
}

const char* gocclDriverLoad(void) {
  void* driver = dlopen(library, RTLD_LAZY | RTLD_LOCAL);
  if (!driver) return "libcuda.so.1 cannot be loaded";
#define RESOLVE(name, version, parameters, arguments)          \
  *(void**)&driver##name = dlsym(driver, "cu" #name #version); \
  if (!driver##name) return "libcuda.so.1 lacks cu" #name #version;
  DRIVER_FUNCTIONS(RESOLVE)
  return NULL;
}

static atomic_int exiting, backgroundCalls;
static pid_t guarded;

// The driver tears itself down at exit, and would crash a thread that is still inside it.
static void stopBackgroundCalls(void) {
  if (getpid() != guarded) return;
  exiting = 1;
  for (int ms = 0; ms < 500 && backgroundCalls > 0; ms++) usleep(1000);
}

int gocclExiting(void) { return exiting; }

void gocclGuardExit(void) {
  guarded = getpid();
  atexit(stopBackgroundCalls);
}

Entered gocclEnter(Object context, int background) {
  Entered e = {.mode = relaxedCapture};
  backgroundCalls += background;
  e.result = background && exiting ? deinitialized : driverCtxPushCurrent(context);
  if (e.result == 0) {
    driverThreadExchangeStreamCaptureMode(&e.mode);
  } else {
    backgroundCalls -= background;
  }
  return e;
}

void gocclLeave(int mode, int background) {
  Object context;
  driverThreadExchangeStreamCaptureMode(&mode);
  driverCtxPopCurrent(&context);
  backgroundCalls -= background;
}

PointerInfo gocclInspect(uint64_t at) {
  enum { type = 2, id = 7, managed = 8, device = 9, legacyIpc = 10, rangeStart = 11, rangeSize = 12 };
  static const int names[] = {type, id, managed, device, legacyIpc, rangeStart, rangeSize};
  PointerInfo p = {0};  // Narrower attributes fill the low bytes.
  void* values[] = {&p.type, &p.id, &p.managed, &p.device, &p.exportable, &p.base, &p.size};
  p.result = driverPointerGetAttributes(sizeof names / sizeof *names, names, values, at);
  return p;
}

CaptureInfo gocclCapturing(Object stream) {
  CaptureInfo c = {0};
  c.result = driverStreamGetCaptureInfo(stream, &c.status, &c.id, &c.graph, NULL, NULL);
  return c;
}

int gocclLaunch(Object stream, Object function, unsigned x, unsigned y, unsigned threads, void* argument) {
  return driverLaunchKernel(function, x, y, 1, threads, 1, 1, 0, stream, &argument, NULL);
}

int gocclLaunchIn(Object context, Object stream, Object function, unsigned x, unsigned y, unsigned threads,
                  void* argument) {
  int result = driverCtxPushCurrent(context);
  if (result != 0) return result;
  result = gocclLaunch(stream, function, x, y, threads, argument);
  driverCtxPopCurrent(&context);
  return result;
}

// Runs on a thread of the driver, perhaps during exit, so it must not enter Go.
static void markGone(void* gone) { atomic_store((atomic_int*)gone, 1); }

int gocclWatch(Object graph, int** gone) {
  enum { noDestructorSync = 1, moveReference = 1 };
  Object object;
  if (!(*gone = calloc(1, sizeof **gone))) return outOfMemory;
  int result = driverUserObjectCreate(&object, *gone, markGone, 1, noDestructorSync);
  if (result != 0) {
    free(*gone);
    return result;
  }
  result = driverGraphRetainUserObject(graph, object, 1, moveReference);
  if (result != 0) driverUserObjectRelease(object, 1);  // The word stays: markGone may run at any time.
  return result;
}
