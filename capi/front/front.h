/* What both fronts are built from. Each has its own private copy. */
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
Status refuseHandle(void);

/* Calls a function of the core, loading it if need be. */
#define WITH_CORE(call)                   \
  ({                                      \
    Status status_ = loadCore();          \
    status_ ? status_ : loadedCore->call; \
  })

/* Calls a function that takes a handle. Without a core no handle is good, so this loads none. */
#define WITH_HANDLE(call)                                                        \
  ({                                                                             \
    const Core* core_ = atomic_load_explicit(&loadedCore, memory_order_acquire); \
    core_ ? core_->call : refuseHandle();                                        \
  })

/* failure.c */

Status fail(gocclResult code, const char* format, ...) __attribute__((format(printf, 2, 3)));
gocclResult codeOf(Status status);
const char* messageOf(Status status);
void freeStatus(Status status);

/* environment.c */

/* These enclose the start of a core, under the loader's lock. */
void hideGoSettings(void);
void restoreGoSettings(void);

/* limits.c. Each failure names the limit and the need. */

Status checkDescriptors(void);

/* Checks that a copy of the core may be so large. Writing past the limit would raise SIGXFSZ, which ends the host. */
Status checkFileSize(off_t bytes);

/* Checks for room for the stacks of more threads, for a growing heap and, if it is yet to start, for the runtime. */
Status checkMemory(bool newRuntime, int newThreads);

/* Explains why only some threads could be made. Call it while those still exist. */
Status refuseThreads(int needed, int made);

size_t defaultStackSize(void);

/* threads.c */

extern const ThreadSource threadSource;

/* Makes the threads that a runtime needs for so many ranks, unless it has made them already. It checks memory too. */
Status reserveThreads(int ranks);

/* Ends them again, if no runtime was started on them. */
void releaseThreads(void);

/* In a forked child, which has none of them. */
void forgetThreads(void);

/* signals.c */

/* Opens a core, and keeps its runtime away from the host's signals. */
void* openGuardingSignals(const char* path);

/* In a forked child, takes away the handlers that lead into the parent's runtime. */
void restoreHostSignals(void);

#endif
