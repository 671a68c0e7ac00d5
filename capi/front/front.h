/* A front is the C library that a program links to: libgoccl.so for goccl.h, or libnccl.so.2 for nccl.h. It is plain
 * C, so that loading it starts no thread and a forked child can still use it. At the first call that needs the Go
 * core, it loads libgoccl-core.so. It then forwards each call through the function table of ../bridge.h.
 *
 * Start with goccl.c, which is all of libgoccl.so's interface, or with nccl.c, which has NCCL's collectives and
 * groups. The files nccl_*.c have the rest of NCCL's interface. loader.c loads the core.
 *
 * This header declares what both fronts are built from. Each front has its own private copy of those files. */
#ifndef GOCCL_FRONT_H_
#define GOCCL_FRONT_H_

#include <stdatomic.h>
#include <stdbool.h>
#include <sys/types.h>

#include "../bridge.h"
#include "../threads.h"

/* loader.c */

/* NULL until this front has loaded the core, and again in a forked child. */
extern const Core* _Atomic loadedCore;

Status loadCore(void);
Status invalidHandleError(void);

/* Calls a function of the core, loading it if need be. */
#define WITH_CORE(call)                   \
  ({                                      \
    Status status_ = loadCore();          \
    status_ ? status_ : loadedCore->call; \
  })

/* Calls a function of the core that takes a handle. No handle is valid before the core is loaded, so this does not
 * load it. */
#define WITH_HANDLE(call)                                                        \
  ({                                                                             \
    const Core* core_ = atomic_load_explicit(&loadedCore, memory_order_acquire); \
    core_ ? core_->call : invalidHandleError();                                  \
  })

/* failure.c */

Status fail(gocclResult code, const char* format, ...) __attribute__((format(printf, 2, 3)));
gocclResult codeOf(Status status);
const char* messageOf(Status status);
void freeStatus(Status status);

/* environment.c */

/* Call these before and after starting a core, with the loader's lock held. */
void hideGoSettings(void);
void restoreGoSettings(void);

/* limits.c. Each failure names the limit and the need. */

Status checkDescriptors(void);

/* Checks that the process may write a file of this size. Writing past the limit raises SIGXFSZ, which ends the host. */
Status checkFileSize(off_t bytes);

/* Checks for room for the stacks of more threads, for a growing heap and, if it is yet to start, for the runtime. */
Status checkMemory(bool newRuntime, int newThreads);

/* Explains why only some threads could be made. Call it while those still exist. */
Status threadLimitError(int needed, int made);

size_t defaultStackSize(void);

/* threads.c */

extern const ThreadSource threadSource;

/* Makes the threads that a runtime needs for so many ranks, unless it has made them already. It checks memory too. */
Status reserveThreads(int ranks);

/* Ends the reserved threads. Call it if no runtime was started on them. */
void releaseThreads(void);

/* Empties the reserve in a forked child, which has none of its parent's threads. */
void forgetThreads(void);

/* signals.c */

/* Opens a core, and keeps its runtime away from the host's signals. */
void* openGuardingSignals(const char* path);

/* In a forked child, takes away the handlers that lead into the parent's runtime. */
void restoreHostSignals(void);

#endif
