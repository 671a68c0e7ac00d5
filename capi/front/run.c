/* libgoccl-run.so, which `goccl run` preloads beside the drop-in. Some programs, such as XGBoost, open NVIDIA's library
 * by its full path, which would pass a preloaded one by. This gives them the drop-in instead. */
#include <dlfcn.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <string.h>

typedef void* Open(const char* file, int flags);

static bool namesNccl(const char* path) {
  static const char name[] = "libnccl.so";
  const char* slash = strrchr(path, '/');
  return strncmp(slash ? slash + 1 : path, name, sizeof name - 1) == 0;
}

void* dlopen(const char* file, int flags) {
  static Open* _Atomic next;
  if (!next) next = (Open*)dlsym(RTLD_NEXT, "dlopen");
  /* This must be compiled as a jump. The loader finds the caller's RUNPATH and $ORIGIN by the return address. */
  return next(file && namesNccl(file) ? "libnccl.so.2" : file, flags);
}
