/* What the files of libnccl.so.2 share. */
#ifndef GOCCL_NCCL_FRONT_H_
#define GOCCL_NCCL_FRONT_H_

#include <stdbool.h>

#include "../include/nccl.h"
#include "front.h"

/* Begins the definition of pncclX, with ncclX as a weak alias that a profiler can replace. */
#define NCCL_API(type, name, ...)                                 \
  type name(__VA_ARGS__) __attribute__((weak, alias("p" #name))); \
  type p##name(__VA_ARGS__)

/* Frees a status, keeps its message for ncclGetLastError, and returns NCCL's nearest code. */
ncclResult_t record(Status status);

/* As record, for a call that joins the thread's open group: a failure also fails the group. */
ncclResult_t recordInGroup(Status status);

NcclGroup* openGroup(void);

static inline gocclComm handleOf(ncclComm_t comm) { return (gocclComm)(uintptr_t)comm; }

static inline Status isNull(const char* what) { return fail(gocclInvalidArgument, "%s is NULL", what); }

/* nccl_driver.c */

bool driverIsLoaded(void);
bool mayBeOnGPU(void);

/* nccl_cuda.c */

/* The GPU of the thread's context, or 0. */
int currentDevice(void);
Status recordEvent(cudaEvent_t event, cudaStream_t stream);

#endif
