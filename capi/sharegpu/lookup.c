/* Gives the wrappers to programs that look CUDA's functions up in a library that they have opened. */
#include <dlfcn.h>
#include <stdatomic.h>
#include <string.h>

#include "share_gpu.h"

typedef void* Lookup(void* library, const char* name);

static Lookup* realLookup(void) {
  static Lookup* _Atomic real;
#ifdef __aarch64__
  static const char version[] = "GLIBC_2.17";
#else
  static const char version[] = "GLIBC_2.2.5";
#endif
  if (!real) real = (Lookup*)dlvsym(RTLD_NEXT, "dlsym", version);
  return real;
}

void* realSymbol(void* library, const char* name) {
  void* volatile symbol = realLookup()(library, name); /* A jump would count RTLD_NEXT from this function's caller. */
  return symbol;
}

void* findInLibrary(const char* file, const char* name) {
  void* library = dlopen(file, RTLD_LAZY | RTLD_NOLOAD);
  return library ? realSymbol(library, name) : NULL;
}

static void* wrapperFor(void* library, const char* name) {
  if (deviceNumbers == 0 || library == RTLD_NEXT || library == RTLD_DEFAULT) return NULL;
  void* wrapper = driverWrapper(name) ?: runtimeWrapper(name) ?: nvmlWrapper(name);
  return wrapper && realSymbol(library, name) ? wrapper : NULL;
}

void* dlsym(void* library, const char* name) {
  /* Before CUDA has started, torch counts GPUs with NVML, which knows only the real ones. It asks CUDA instead if NVML
   * lacks this function. Other programs use its successor, nvmlInit_v2. The failed lookup sets dlerror. */
  if (deviceNumbers > 1 && strcmp(name, "nvmlInit") == 0) name = "nvmlInit, which `goccl run --share-gpu` hides";
  void* wrapper = wrapperFor(library, name);
  if (wrapper) return wrapper;
  /* This must be compiled as a jump. The loader finds the scope of RTLD_NEXT and RTLD_DEFAULT by the return address. */
  return realLookup()(library, name);
}
