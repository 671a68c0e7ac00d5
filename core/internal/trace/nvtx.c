// A tool attaches to each user of NVTX by filling in that user's tables of functions.
#include <dlfcn.h>
#include <stdlib.h>

#include "foreign.h"

enum { modules = 7, coreModule = 1, rangeStartA = 5, rangeEnd = 7, mostFunctions = 64 };

static void* functions[modules][mostFunctions];
static void** tables[modules][mostFunctions + 1];

static int getTable(int module, void**** table, unsigned* size) {
  if (module <= 0 || module >= modules) return 0;
  for (int i = 0; i < mostFunctions; i++) tables[module][i] = &functions[module][i];
  if (table) *table = tables[module];
  if (size) *size = mostFunctions;
  return 1;
}

static void ignoreVersion(uint32_t version) {}

static const void* getExports(uint32_t id) {
  enum { callbacksId = 1, versionId = 3 };
  static const struct {
    size_t size;
    int (*getTable)(int, void****, unsigned*);
  } callbacks = {sizeof callbacks, getTable};
  static const struct {
    size_t size;
    uint32_t version, reserved;
    void (*setToolVersion)(uint32_t);
  } version = {sizeof version, 3, 0, ignoreVersion};
  return id == callbacksId ? (const void*)&callbacks : id == versionId ? &version : NULL;
}

int gocclAttachNvtx(void) {
  const char* path = getenv("NVTX_INJECTION64_PATH");
  void* tool = path && *path ? dlopen(path, RTLD_LAZY) : NULL;
  int (*attach)(const void* (*)(uint32_t)) = tool ? dlsym(tool, "InitializeInjectionNvtx2") : NULL;
  return attach && attach(getExports) && functions[coreModule][rangeStartA] && functions[coreModule][rangeEnd];
}

uint64_t gocclStartRange(const char* text) {
  return ((uint64_t (*)(const char*))functions[coreModule][rangeStartA])(text);
}

void gocclEndRange(uint64_t range) { ((void (*)(uint64_t))functions[coreModule][rangeEnd])(range); }
