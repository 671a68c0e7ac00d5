/* The libraries behind `goccl run --share-gpu`.
 *
 * worker.c, which is part of libgoccl-run.so, shows each of a launcher's workers one real GPU. The program still picks
 * a GPU by LOCAL_RANK. So libgoccl-share-gpu.so, which has the other files, gives it a device number for each worker of
 * its host, and all those numbers name that one GPU. The wrappers in driver.c, runtime.c and nvml.c translate them. A
 * program that links to CUDA finds the wrappers because they are preloaded. One that looks CUDA's functions up gets
 * them from lookup.c. */
#ifndef GOCCL_SHARE_GPU_H
#define GOCCL_SHARE_GPU_H

#include <ctype.h>
#include <limits.h>
#include <stdbool.h>
#include <stdlib.h>

#pragma GCC visibility push(hidden)

/* Returns -1 unless the variable holds a number that could be a worker's. */
static inline int numberIn(const char* variable) {
  const char* text = getenv(variable);
  const long value = text && isdigit((unsigned char)*text) ? strtol(text, NULL, 10) : -1;
  return value < SHRT_MAX ? (int)value : -1;
}

/* How many device numbers this process has. It is 0 in a process that is not a worker, where nothing is translated. */
extern int deviceNumbers;

static inline bool isDeviceNumber(int device) { return device >= 0 && device < deviceNumbers; }

/* Any other number is left for CUDA to refuse. */
static inline int realDevice(int device) { return isDeviceNumber(device) ? 0 : device; }

/* Some programs expect an entry in CUDA_VISIBLE_DEVICES for each device number. CUDA refuses a GPU that is listed
 * twice, but ends the list at an index that no GPU has. So each further number n has the alias aliasBase + n. */
enum { aliasBase = 1000 };

/* These return the wrapper of the function with that name, or NULL. */
void* driverWrapper(const char* name);
void* runtimeWrapper(const char* name);
void* nvmlWrapper(const char* name);

#define RETURN_IF_NAMED(function, ...) \
  if (strcmp(name, #function) == 0) return function;

/* The C library's dlsym. RTLD_NEXT counts from this library. */
void* realSymbol(void* library, const char* name);

/* Returns NULL unless the library is already loaded. */
void* findInLibrary(const char* file, const char* name);

/* Calls the function that find returns for the name, or evaluates to the error if there is none. */
#define CALL_FOUND(find, error, name, ...)  \
  ({                                        \
    static __typeof__(name)* _Atomic real_; \
    if (!real_) real_ = find(#name);        \
    real_ ? real_(__VA_ARGS__) : error;     \
  })

#pragma GCC visibility pop

#endif
