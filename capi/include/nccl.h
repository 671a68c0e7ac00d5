/* The part of NCCL's interface that goccl's libnccl.so.2 provides. It needs no CUDA header. A program built with
 * NVIDIA's nccl.h works with the library too.
 *
 * Buffers may be CUDA memory or host memory. With host memory the stream is ignored, and a call, or its group, is
 * complete when it returns. */
#ifndef NCCL_H_
#define NCCL_H_

#include <limits.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Programs count on nccl.h to include these. */
#ifdef __has_include
#if __has_include(<cuda_runtime.h>) && __has_include(<cuda_fp16.h>)
#include <cuda_fp16.h>
#include <cuda_runtime.h>
#endif
#endif

#ifdef __cplusplus
extern "C" {
#endif

/* The release of NCCL whose names the library exports. */
#define NCCL_MAJOR 2
#define NCCL_MINOR 32
#define NCCL_PATCH 3
#define NCCL_SUFFIX ""
#define NCCL_VERSION(major, minor, patch) \
  ((major) * ((major) > 2 || (minor) > 8 ? 10000 : 1000) + (minor) * 100 + (patch))
#define NCCL_VERSION_CODE 23203

typedef struct CUstream_st* cudaStream_t;
typedef struct CUevent_st* cudaEvent_t;

typedef struct ncclComm* ncclComm_t;
#define NCCL_COMM_NULL NULL

#define NCCL_UNIQUE_ID_BYTES 128
typedef struct {
  char internal[NCCL_UNIQUE_ID_BYTES];
} ncclUniqueId;

typedef enum {
  ncclSuccess,
  ncclUnhandledCudaError,
  ncclSystemError,
  ncclInternalError,
  ncclInvalidArgument,
  ncclInvalidUsage, /* Also: the ranks disagree, or goccl does not support the function. */
  ncclRemoteError,  /* A rank was lost, a wait timed out, or the communicator was aborted. */
  ncclInProgress,   /* A nonblocking communicator is being made. */
  ncclTimeout,      /* Never returned. */
  ncclNumResults
} ncclResult_t;

typedef enum {
  ncclInt8,
  ncclUint8,
  ncclInt32,
  ncclUint32,
  ncclInt64,
  ncclUint64,
  ncclFloat16,
  ncclFloat32,
  ncclFloat64,
  ncclBfloat16,
  ncclFloat8e4m3,
  ncclFloat8e5m2,
  ncclNumTypes,

  ncclChar = ncclInt8,
  ncclInt = ncclInt32,
  ncclHalf = ncclFloat16,
  ncclFloat = ncclFloat32,
  ncclDouble = ncclFloat64
} ncclDataType_t;

/* Operators from ncclRedOpCreatePreMulSum lie between the last two. */
typedef enum { ncclSum, ncclProd, ncclMax, ncclMin, ncclAvg, ncclNumOps, ncclMaxRedOp = INT_MAX } ncclRedOp_t;

typedef enum {
  ncclScalarDevice,       /* Read by each call. */
  ncclScalarHostImmediate /* Copied when the operator is made. */
} ncclScalarResidence_t;

#define NCCL_API_MAGIC 0xcafebeef
#define NCCL_CONFIG_UNDEF_INT INT_MIN
#define NCCL_CONFIG_UNDEF_PTR NULL

#define NCCL_CTA_POLICY_DEFAULT 0
#define NCCL_CTA_POLICY_EFFICIENCY 1
#define NCCL_CTA_POLICY_ZERO 2

/* Start from NCCL_CONFIG_INITIALIZER. */
typedef struct {
  size_t size;
  unsigned magic, version;
  int blocking;         /* With 0, making a communicator returns ncclInProgress at once. */
  int cgaClusterSize;   /* Ignored. */
  int minCTAs, maxCTAs; /* Bound the channels of ranks that have a GPU each. */
  const char* netName;  /* Ignored, as are the next two. */
  int splitShare, trafficClass;
  const char* commName; /* Shown in logs. */
  /* The rest is ignored. */
  int collnetEnable, CTAPolicy, shrinkShare, nvlsCTAs, nChannelsPerNetPeer, nvlinkCentricSched, graphUsageMode,
      numRmaCtx;
  int maxP2pPeers, graphStreamOrdering, launchOrderImplicit, numRmaSig, rmaEagerInit, hostCftMode, nvlsHostMode;
} ncclConfig_t;

#define GOCCL_FIVE_UNSET INT_MIN, INT_MIN, INT_MIN, INT_MIN, INT_MIN
#define NCCL_CONFIG_INITIALIZER \
  {sizeof(ncclConfig_t),        \
   NCCL_API_MAGIC,              \
   NCCL_VERSION_CODE,           \
   INT_MIN,                     \
   INT_MIN,                     \
   INT_MIN,                     \
   INT_MIN,                     \
   NULL,                        \
   INT_MIN,                     \
   INT_MIN,                     \
   NULL,                        \
   GOCCL_FIVE_UNSET,            \
   GOCCL_FIVE_UNSET,            \
   GOCCL_FIVE_UNSET}

typedef struct {
  size_t size;
  unsigned magic, version;
  float estimatedTime;
} ncclSimInfo_t;

#define NCCL_SIM_INFO_INITIALIZER {sizeof(ncclSimInfo_t), 0x74685283, NCCL_VERSION_CODE, -1.0f}

/* Options for one collective. Start from NCCL_COLLCONFIG_INITIALIZER. */
typedef struct {
  size_t size;
  unsigned magic, version;
  void* ext; /* Ignored, as are the next four. */
  int minCTAs, maxCTAs, nvlsCTAs, cgaClusterSize;
  const char* algSelection; /* Refused if it is forced; use NCCL_ALGO. */
  int forceAlgSelection;
  int CTAPolicy; /* Ignored, as is the next. */
  uint64_t userProfilerTag;
  cudaEvent_t launchCompletionEvent; /* Recorded on the stream after the call. */
} ncclCollConfig_t;

#define NCCL_COLLCONFIG_INITIALIZER \
  {sizeof(ncclCollConfig_t),        \
   NCCL_API_MAGIC,                  \
   NCCL_VERSION_CODE,               \
   NULL,                            \
   INT_MIN,                         \
   INT_MIN,                         \
   INT_MIN,                         \
   INT_MIN,                         \
   NULL,                            \
   1,                               \
   INT_MIN,                         \
   0,                               \
   NULL}

#define NCCL_SPLIT_NOCOLOR -1
#define NCCL_SHRINK_DEFAULT 0
#define NCCL_SHRINK_ABORT 1 /* Revokes the parent first. */
#define NCCL_REVOKE_DEFAULT 0
#define NCCL_SUSPEND_MEM 1

typedef enum {
  ncclStatGpuMemSuspend,   /* Bytes that suspending gives up. */
  ncclStatGpuMemSuspended, /* 0 or 1. */
  ncclStatGpuMemPersist,
  ncclStatGpuMemTotal
} ncclCommMemStat_t;

typedef struct ncclWindow_vidmem* ncclWindow_t;
#define NCCL_WIN_DEFAULT 0
#define NCCL_WIN_COLL_SYMMETRIC 1
#define NCCL_WIN_STRICT_ORDERING 2
#define NCCL_WIN_REQUIRED_ALIGNMENT 4096 /* goccl takes any. */

typedef struct {
  int opCnt, peer; /* How many signals, and from whom. */
  int sigIdx, ctx; /* Both 0. */
} ncclWaitSignalDesc_t;

/* NCCL's structure as far as railedGinType. Start from NCCL_COMM_PROPERTIES_INITIALIZER. */
typedef struct {
  size_t size;
  unsigned magic, version;
  int rank, nRanks, cudaDev;
  int nvmlDev; /* Always -1. */
  bool deviceApiSupport, multimemSupport;
  int ginType, nLsaTeams;
  bool hostRmaSupport;
  int railedGinType;
} ncclCommProperties_t;

#define NCCL_COMM_PROPERTIES_INITIALIZER \
  {sizeof(ncclCommProperties_t), NCCL_API_MAGIC, NCCL_VERSION_CODE, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0}

typedef struct ncclParamHandle* ncclParamHandle_t;

/* Declares a function and its alias with the prefix p. A profiler replaces the first, and calls the second. */
#define GOCCL_TWINS(type, name, ...) type name(__VA_ARGS__), p##name(__VA_ARGS__)

GOCCL_TWINS(ncclResult_t, ncclGetVersion, int* version);
const char *ncclGetErrorString(ncclResult_t result), *pncclGetErrorString(ncclResult_t result);
/* The message of the last error on any thread. comm is ignored. */
const char *ncclGetLastError(ncclComm_t comm), *pncclGetLastError(ncclComm_t comm);

/* It does nothing: settings are read afresh for each communicator. */
void(ncclResetDebugInit)(void), (pncclResetDebugInit)(void);
/* It closes the group, runs nothing, and returns ncclInvalidUsage. */
GOCCL_TWINS(ncclResult_t, ncclGroupSimulateEnd, ncclSimInfo_t* info);

/* Makes the id of a new communicator, and serves its rendezvous from this process. Pass it to every rank. */
GOCCL_TWINS(ncclResult_t, ncclGetUniqueId, ncclUniqueId* id);
/* These return when all ranks have joined. *comm is set first, so another thread can abort the wait. */
GOCCL_TWINS(ncclResult_t, ncclCommInitRank, ncclComm_t* comm, int size, ncclUniqueId id, int rank);
GOCCL_TWINS(ncclResult_t, ncclCommInitRankConfig, ncclComm_t* comm, int size, ncclUniqueId id, int rank,
            ncclConfig_t* config);
GOCCL_TWINS(ncclResult_t, ncclCommInitRankScalable, ncclComm_t* comm, int size, int rank, int idCount,
            ncclUniqueId* ids, ncclConfig_t* config);
/* Makes all the ranks in this process. Each takes the GPU of its first CUDA call; devices may be NULL. */
GOCCL_TWINS(ncclResult_t, ncclCommInitAll, ncclComm_t* comms, int size, const int* devices);

/* A child does not depend on its parent, which may have failed. With no config it takes the parent's. */
/* Every rank calls this. Those of one color are ordered by key; NCCL_SPLIT_NOCOLOR gets NULL. */
GOCCL_TWINS(ncclResult_t, ncclCommSplit, ncclComm_t parent, int color, int key, ncclComm_t* comm, ncclConfig_t* config);
/* Only the ranks that remain call this. */
GOCCL_TWINS(ncclResult_t, ncclCommShrink, ncclComm_t parent, int* excluded, int count, ncclComm_t* comm,
            ncclConfig_t* config, int flags);
/* Present ranks pass their communicator and a rank of -1, and one of them the id. Newcomers pass NULL, the id and their
 * rank. */
GOCCL_TWINS(ncclResult_t, ncclCommGetUniqueId, ncclComm_t comm, ncclUniqueId* id);
GOCCL_TWINS(ncclResult_t, ncclCommGrow, ncclComm_t parent, int size, const ncclUniqueId* id, int rank, ncclComm_t* comm,
            ncclConfig_t* config);
/* Fails unfinished and later calls. The communicator can still be a parent, and must be destroyed. */
GOCCL_TWINS(ncclResult_t, ncclCommRevoke, ncclComm_t comm, int flags);

/* The GPU that was current when the communicator was made, or 0. */
GOCCL_TWINS(ncclResult_t, ncclCommCuDevice, const ncclComm_t comm, int* device);
GOCCL_TWINS(ncclResult_t, ncclCommCount, const ncclComm_t comm, int* size);
GOCCL_TWINS(ncclResult_t, ncclCommUserRank, const ncclComm_t comm, int* rank);
/* Sets *error to the failure that ended the communicator, or to ncclSuccess. */
GOCCL_TWINS(ncclResult_t, ncclCommGetAsyncError, ncclComm_t comm, ncclResult_t* error);

/* Waits for unfinished calls and ends the communicator. The handle still needs ncclCommDestroy. */
GOCCL_TWINS(ncclResult_t, ncclCommFinalize, ncclComm_t comm);
/* Finalizes if need be, and frees the handle. */
GOCCL_TWINS(ncclResult_t, ncclCommDestroy, ncclComm_t comm);
/* Fails unfinished calls, on any thread, and frees the handle. It does not wait for an open group. */
GOCCL_TWINS(ncclResult_t, ncclCommAbort, ncclComm_t comm);

/* A thread's calls between these run together at the outermost end. If one is refused, none runs. */
GOCCL_TWINS(ncclResult_t, ncclGroupStart, void);
GOCCL_TWINS(ncclResult_t, ncclGroupEnd, void);

/* A sum that first multiplies this rank's input by *scalar. It serves one communicator and one type. */
GOCCL_TWINS(ncclResult_t, ncclRedOpCreatePreMulSum, ncclRedOp_t* op, void* scalar, ncclDataType_t type,
            ncclScalarResidence_t residence, ncclComm_t comm);
GOCCL_TWINS(ncclResult_t, ncclRedOpDestroy, ncclRedOp_t op, ncclComm_t comm);

/* Where an operation splits a buffer among the ranks, count is the elements of one rank's block. */
GOCCL_TWINS(ncclResult_t, ncclAllReduce, const void* send, void* recv, size_t count, ncclDataType_t type,
            ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream);
GOCCL_TWINS(ncclResult_t, ncclReduce, const void* send, void* recv, size_t count, ncclDataType_t type, ncclRedOp_t op,
            int root, ncclComm_t comm, cudaStream_t stream);
GOCCL_TWINS(ncclResult_t, ncclReduceScatter, const void* send, void* recv, size_t count, ncclDataType_t type,
            ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream);
GOCCL_TWINS(ncclResult_t, ncclBroadcast, const void* send, void* recv, size_t count, ncclDataType_t type, int root,
            ncclComm_t comm, cudaStream_t stream);
GOCCL_TWINS(ncclResult_t, ncclBcast, void* buffer, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
            cudaStream_t stream);
GOCCL_TWINS(ncclResult_t, ncclAllGather, const void* send, void* recv, size_t count, ncclDataType_t type,
            ncclComm_t comm, cudaStream_t stream);
GOCCL_TWINS(ncclResult_t, ncclAlltoAll, const void* send, void* recv, size_t count, ncclDataType_t type,
            ncclComm_t comm, cudaStream_t stream);
GOCCL_TWINS(ncclResult_t, ncclGather, const void* send, void* recv, size_t count, ncclDataType_t type, int root,
            ncclComm_t comm, cudaStream_t stream);
GOCCL_TWINS(ncclResult_t, ncclScatter, const void* send, void* recv, size_t count, ncclDataType_t type, int root,
            ncclComm_t comm, cudaStream_t stream);
GOCCL_TWINS(ncclResult_t, ncclSend, const void* send, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
            cudaStream_t stream);
GOCCL_TWINS(ncclResult_t, ncclRecv, void* recv, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
            cudaStream_t stream);

GOCCL_TWINS(ncclResult_t, ncclAllReduceConfig, const void* send, void* recv, size_t count, ncclDataType_t type,
            ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream, const ncclCollConfig_t* config);
GOCCL_TWINS(ncclResult_t, ncclReduceConfig, const void* send, void* recv, size_t count, ncclDataType_t type,
            ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream, const ncclCollConfig_t* config);
GOCCL_TWINS(ncclResult_t, ncclReduceScatterConfig, const void* send, void* recv, size_t count, ncclDataType_t type,
            ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream, const ncclCollConfig_t* config);
GOCCL_TWINS(ncclResult_t, ncclBroadcastConfig, const void* send, void* recv, size_t count, ncclDataType_t type,
            int root, ncclComm_t comm, cudaStream_t stream, const ncclCollConfig_t* config);
GOCCL_TWINS(ncclResult_t, ncclAllGatherConfig, const void* send, void* recv, size_t count, ncclDataType_t type,
            ncclComm_t comm, cudaStream_t stream, const ncclCollConfig_t* config);
GOCCL_TWINS(ncclResult_t, ncclAlltoAllConfig, const void* send, void* recv, size_t count, ncclDataType_t type,
            ncclComm_t comm, cudaStream_t stream, const ncclCollConfig_t* config);
GOCCL_TWINS(ncclResult_t, ncclGatherConfig, const void* send, void* recv, size_t count, ncclDataType_t type, int root,
            ncclComm_t comm, cudaStream_t stream, const ncclCollConfig_t* config);
GOCCL_TWINS(ncclResult_t, ncclScatterConfig, const void* send, void* recv, size_t count, ncclDataType_t type, int root,
            ncclComm_t comm, cudaStream_t stream, const ncclCollConfig_t* config);

/* Memory on the current GPU of which symmetric windows are made; on a machine with no GPU, host memory. */
GOCCL_TWINS(ncclResult_t, ncclMemAlloc, void** memory, size_t size);
GOCCL_TWINS(ncclResult_t, ncclMemFree, void* memory);
/* Lets other processes keep the buffer's CUDA allocation mapped between calls, which makes large calls on it faster. */
GOCCL_TWINS(ncclResult_t, ncclCommRegister, const ncclComm_t comm, void* buffer, size_t size, void** handle);
GOCCL_TWINS(ncclResult_t, ncclCommDeregister, const ncclComm_t comm, void* handle);

/* Every rank registers a buffer, of any size. Deregistering waits for no other rank. */
GOCCL_TWINS(ncclResult_t, ncclCommWindowRegister, ncclComm_t comm, void* buffer, size_t size, ncclWindow_t* window,
            int flags);
GOCCL_TWINS(ncclResult_t, ncclCommWindowDeregister, ncclComm_t comm, ncclWindow_t window);
GOCCL_TWINS(ncclResult_t, ncclWinGetUserPtr, ncclComm_t comm, ncclWindow_t window, void** address);
/* offset is in bytes; sigIdx, ctx and flags are 0. A signal follows all earlier puts to its peer. */
GOCCL_TWINS(ncclResult_t, ncclPutSignal, const void* send, size_t count, ncclDataType_t type, int peer,
            ncclWindow_t window, size_t offset, int sigIdx, int ctx, unsigned flags, ncclComm_t comm,
            cudaStream_t stream);
GOCCL_TWINS(ncclResult_t, ncclSignal, int peer, int sigIdx, int ctx, unsigned flags, ncclComm_t comm,
            cudaStream_t stream);
GOCCL_TWINS(ncclResult_t, ncclWaitSignal, int count, ncclWaitSignalDesc_t* descriptors, ncclComm_t comm,
            cudaStream_t stream);
GOCCL_TWINS(ncclResult_t, ncclCommQueryProperties, ncclComm_t comm, ncclCommProperties_t* properties);

/* Every rank calls both. In between, the communicator holds no link and no GPU memory, and refuses calls. */
GOCCL_TWINS(ncclResult_t, ncclCommSuspend, ncclComm_t comm, int flags);
GOCCL_TWINS(ncclResult_t, ncclCommResume, ncclComm_t comm);
GOCCL_TWINS(ncclResult_t, ncclCommMemStats, ncclComm_t comm, ncclCommMemStat_t stat, uint64_t* value);

/* Every rank's process calls both. In between it holds no socket of goccl's, and may be saved and moved. */
ncclResult_t ncclCheckpointPrepare(void);
ncclResult_t ncclCheckpointRestore(void);
ncclResult_t ncclCheckpointGetVersion(int* checkpointVersion, int* ncclVersion);

/* goccl's settings, read afresh at each call. A string lasts until the thread next calls the function that gave it. */
GOCCL_TWINS(ncclResult_t, ncclParamBind, ncclParamHandle_t* handle, const char* key);
GOCCL_TWINS(ncclResult_t, ncclParamGetI8, ncclParamHandle_t handle, int8_t* value);
GOCCL_TWINS(ncclResult_t, ncclParamGetI16, ncclParamHandle_t handle, int16_t* value);
GOCCL_TWINS(ncclResult_t, ncclParamGetI32, ncclParamHandle_t handle, int32_t* value);
GOCCL_TWINS(ncclResult_t, ncclParamGetI64, ncclParamHandle_t handle, int64_t* value);
GOCCL_TWINS(ncclResult_t, ncclParamGetU8, ncclParamHandle_t handle, uint8_t* value);
GOCCL_TWINS(ncclResult_t, ncclParamGetU16, ncclParamHandle_t handle, uint16_t* value);
GOCCL_TWINS(ncclResult_t, ncclParamGetU32, ncclParamHandle_t handle, uint32_t* value);
GOCCL_TWINS(ncclResult_t, ncclParamGetU64, ncclParamHandle_t handle, uint64_t* value);
GOCCL_TWINS(ncclResult_t, ncclParamGetStr, ncclParamHandle_t handle, const char** value);
/* Copies the text and its NUL. */
GOCCL_TWINS(ncclResult_t, ncclParamGet, ncclParamHandle_t handle, void* value, int room, int* length);
GOCCL_TWINS(ncclResult_t, ncclParamGetParameter, const char* key, const char** value, int* length);
GOCCL_TWINS(ncclResult_t, ncclParamGetAllParameterKeys, const char*** keys, int* count);
GOCCL_TWINS(void, ncclParamDumpAll, void);

#undef GOCCL_TWINS

#ifdef __cplusplus
}
#endif

#endif
