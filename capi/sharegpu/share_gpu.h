/* libgoccl-share-gpu.so, which `goccl run --share-gpu` preloads.
 *
 * A launcher's worker is shown one real GPU (worker.c). Its program still picks a GPU by LOCAL_RANK, so the worker gets
 * a device number for each worker of its host, and all those numbers name that one GPU. The wrappers in driver.c and
 * runtime.c translate them. A program that links to CUDA finds the wrappers because they are preloaded. One that looks
 * CUDA's functions up gets them from lookup.c. */
#ifndef GOCCL_SHARE_GPU_H
#define GOCCL_SHARE_GPU_H

#include <stdbool.h>

#pragma GCC visibility push(hidden)

/* How many device numbers this process has. It is 0 in a process that is not a worker, where nothing is translated. */
extern int deviceNumbers;

static inline bool isDeviceNumber(int device) { return device >= 0 && device < deviceNumbers; }

/* Any other number is left for CUDA to refuse. */
static inline int realDevice(int device) { return isDeviceNumber(device) ? 0 : device; }

/* These return the wrapper of the function with that name, or NULL. */
void* driverWrapper(const char* name);
void* runtimeWrapper(const char* name);

#define RETURN_IF_NAMED(function, ...) \
  if (strcmp(name, #function) == 0) return function;

/* The C library's dlsym. RTLD_NEXT counts from this library. */
void* realSymbol(void* library, const char* name);

#pragma GCC visibility pop

#endif
