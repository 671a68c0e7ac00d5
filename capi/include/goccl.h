/* goccl's C API, in libgoccl.so.
 *
 * Every function may be called from any thread. Loading the library starts no thread; the Go core is loaded by the
 * first call that needs it. Handles are never reused: a destroyed or foreign one, or one inherited through fork, gives
 * an error. */
#ifndef GOCCL_H_
#define GOCCL_H_

#include <stddef.h>
#include <stdint.h>

#include "goccl/version.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef enum {
  gocclSuccess = 0,
  gocclCudaError = 1,
  gocclSystemError = 2,
  gocclInternalError = 3,
  gocclInvalidArgument = 4, /* Nothing was done, and the communicator stays usable. */
  gocclInvalidUsage = 5,
  gocclRankLost = 6,
  gocclInProgress = 7, /* Not an error: gocclWorkWait gave up waiting, and the work goes on. */
  gocclTimeout = 8,
  gocclMismatch = 9,
  gocclAborted = 10
} gocclResult;

typedef enum {
  gocclAllReduce = 1,
  gocclBroadcast,
  gocclReduce,
  gocclAllGather,
  gocclReduceScatter,
  gocclAllToAll,
  gocclGather,
  gocclScatter,
  gocclBarrier,
  gocclSend,
  gocclRecv,
  gocclPut,       /* Writes send into the peer's window. It is complete once send may be changed. */
  gocclPutSignal, /* A put, and then a signal. */
  gocclSignal,    /* Reaches the peer after all of this rank's earlier puts to it. */
  gocclWaitSignal /* Takes signals with its tag from the peer. */
} gocclKind;

/* The first twelve have NCCL's values. */
typedef enum {
  gocclInt8,
  gocclUint8,
  gocclInt32,
  gocclUint32,
  gocclInt64,
  gocclUint64,
  gocclFloat16,
  gocclFloat32,
  gocclFloat64,
  gocclBFloat16,
  gocclFloat8E4M3,
  gocclFloat8E5M2,
  gocclInt16,
  gocclUint16,
  gocclBool,
  gocclComplex64,
  gocclComplex128
} gocclType;

/* The first five have NCCL's values. */
typedef enum {
  gocclSum,
  gocclProduct,
  gocclMax,
  gocclMin,
  gocclAverage,
  gocclBitAnd,
  gocclBitOr,
  gocclBitXor,
  gocclPreMulSum
} gocclOp;

typedef enum {
  gocclHostMemory,
  gocclCudaMemory,
  gocclDetectMemory /* CUDA memory if the driver is loaded and knows the address; otherwise host memory. */
} gocclMemory;

typedef uint64_t gocclComm;         /* Never 0. */
typedef uint64_t gocclWork;         /* Never 0. */
typedef uint64_t gocclWindow;       /* Never 0. */
typedef uint64_t gocclRegistration; /* Never 0. */

typedef struct {
  char bytes[128];
} gocclUniqueId;

/* A process's addresses and a public key, as ASCII text with no NUL at its end. Unlike an id, it is no secret. */
typedef struct {
  char text[256];
} gocclContact;

/* A key-value store that all ranks share. Each function returns 0 if it succeeds. They are called one at a time, on any
 * thread. Keys and values are ASCII text. */
typedef struct {
  int (*set)(void* arg, const char* key, const void* value, size_t size);
  /* Called only for keys that have been set. It copies at most *size bytes, and sets *size to how many it copied. */
  int (*get)(void* arg, const char* key, void* value, size_t* size);
  /* Atomically adds to a counter, which starts at 0, and sets *sum to its new value. */
  int (*add)(void* arg, const char* key, int64_t amount, int64_t* sum);
  void* arg;
} gocclStore;

/* Asked on the waiting thread, several times a second, while a call is blocked. Nonzero stops the wait. */
typedef struct {
  int (*requested)(void* arg); /* May be NULL. */
  void* arg;
} gocclInterrupt;

/* Structures that begin with structSize may grow at the end. Set it to their sizeof, and zero what you do not use. */
typedef struct {
  size_t structSize;
  const char* name; /* Shown in logs. May be NULL. */
  double timeout;   /* Seconds that a call may wait; 0 is no limit. GOCCL_TIMEOUT overrides it. */
  gocclInterrupt interrupt;
  double initTimeout;           /* Seconds to wait for the ranks to join; 0 is 300. GOCCL_INIT_TIMEOUT overrides it. */
  int minChannels, maxChannels; /* Bounds on the thread blocks of a collective between GPUs; 0 is none. */
} gocclConfig;

#define GOCCL_IMPLIED_COUNT (-1)
#define GOCCL_ANY_RANK (-1)

typedef struct gocclBuffer {
  void* data;
  /* All its elements: one block for each rank where the operation splits it. GOCCL_IMPLIED_COUNT on such a buffer
   * means the other buffer's count times the number of ranks; on both buffers of an all-to-all it is an error. */
  int64_t count;
  /* If not NULL, the buffer is this list of `count` separate blocks, one for each rank, whose lengths may differ. The
   * list is read before the call returns. */
  const struct gocclBuffer* blocks;
  gocclType type;
  gocclMemory memory;
} gocclBuffer;

/* Host memory whose elements do not lie in one run. A call's buffer names `packed` in its place, and the call copies
 * between the two: in when its turn comes, and out before it is complete. */
typedef struct {
  void* data;                     /* The element whose indices are all zero. */
  void* packed;                   /* Room for all the elements, last index fastest. Undefined after the call. */
  const int64_t *shape, *strides; /* In elements. They are read before gocclRun or gocclStart returns. */
  int dimensions;
  int elementSize;    /* 1, 2, 4, 8 or 16 bytes. */
  int input, output;  /* Whether the call reads it, and whether it writes it. */
  uint8_t invert[16]; /* The bits that differ between an element and its packed copy, such as a conjugate's sign. */
} gocclView;

typedef struct {
  size_t structSize;
  gocclComm comm;
  gocclKind kind;
  gocclOp op;
  int root; /* The root, or the peer. A receive of host memory takes GOCCL_ANY_RANK. */
  int tag;
  /* A buffer that this rank does not use is ignored. A barrier, a signal or a wait runs on its stream if send.memory is
   * CUDA's. */
  gocclBuffer send, recv;
  gocclBuffer scale;        /* PreMulSum's factor: one element, of the buffers' type or a host float64. */
  void* stream;             /* A cudaStream_t, for CUDA memory. */
  double timeout;           /* Seconds; 0 takes the communicator's. */
  gocclInterrupt interrupt; /* Stopping gocclRun aborts the communicator. */
  gocclWindow window;       /* Where a put goes, */
  int64_t offset;           /* and how many bytes into it. */
  int64_t signals;          /* How many a wait takes; 0 means one. */
  const gocclView* views;   /* The memory for which the buffers hold packed copies. */
  int64_t viewCount;
  /* 8 or 4 makes an all-reduce or a reduce-scatter send only so many bits for each value; 0 is exact. */
  int64_t bits;
  /* Optional, with bits: a float32 for each element of send. It starts as zeros, and carries what one call rounds away
   * into the next. */
  gocclBuffer feedback;
} gocclCall;

/* The library's release. GOCCL_VERSION is that of this header. */
const char* gocclVersion(void);

/* The whole message of this thread's last error, valid until its next one. */
const char* gocclLastError(void);

/* Makes the id of a new communicator, and serves its rendezvous from this process. Pass it to every rank. If
 * NCCL_COMM_ID is set they meet at that address instead, and every rank gets the same id. */
gocclResult gocclGetUniqueId(gocclUniqueId* id);

/* The id of a named job at a `goccl serve`, whose address is host:port. Every rank can make it for itself. With a NULL
 * address, it is a new id that this process serves, whatever NCCL_COMM_ID says. */
gocclResult gocclGetUniqueIdAt(gocclUniqueId* id, const char* address, const char* job);

/* Returns when all ranks have joined. config may be NULL. */
gocclResult gocclCommInit(gocclComm* comm, const gocclUniqueId* id, int rank, int size, const gocclConfig* config);

/* Gives the limit on joining that results from a config's initTimeout and the settings. A program that must first
 * wait for its id can use the same limit for that. */
gocclResult gocclInitLimit(double initTimeout, double* seconds);

/* gocclCommInit for ranks that find each other through a store, which is not used after the call. Someone who reads the
 * store cannot join; nor, if the ranks have a GOCCL_TOKEN, can someone who writes to it. A store can serve one
 * communicator after another, but not two at once. */
gocclResult gocclCommInitWithStore(gocclComm* comm, const gocclStore* store, int rank, int size,
                                   const gocclConfig* config);

/* Makes a contact of this process, which serves one gocclCommInitWithContacts. */
gocclResult gocclGetContact(gocclContact* contact);

/* gocclCommInit for ranks that each made a contact, and were all given the same list of `size` of them, in the order of
 * their ranks. Someone who reads the list cannot join; nor, if the ranks have a GOCCL_TOKEN, can someone who changes
 * it. */
gocclResult gocclCommInitWithContacts(gocclComm* comm, const gocclContact* contacts, int rank, int size,
                                      const gocclConfig* config);

/* gocclCommInit for a process that torchrun, mpirun or srun started. Without a launcher, this is the only rank. */
gocclResult gocclCommInitFromEnv(gocclComm* comm, const gocclConfig* config);

/* Makes a communicator for each color, in the order of the keys. Every rank calls it; one whose color is -1 gets 0. */
gocclResult gocclCommSplit(gocclComm* comm, gocclComm parent, int color, int key, const gocclConfig* config);

/* Makes a larger communicator, in which the parent's ranks keep their numbers. They all call it, and at least one gives
 * the id with which the newcomers call gocclCommInit; the rest may give NULL. */
gocclResult gocclCommGrow(gocclComm* comm, gocclComm parent, const gocclUniqueId* id, int size,
                          const gocclConfig* config);

/* Makes a communicator of some of the parent's ranks, numbered in the order given. They must all call it with the same
 * list; the others take no part, and may have died. The parent may have failed, but must not have been aborted. */
gocclResult gocclCommSubgroup(gocclComm* comm, gocclComm parent, const int* ranks, int count,
                              const gocclConfig* config);

/* Lists the ranks that have exited, left or stopped answering, in room for one of each rank. All the others must call
 * it, and get the same list. It works after the communicator has failed, but not after it was aborted.
 *
 * Ranks that are only silent may be going on behind a network split. So it returns gocclRankLost unless the survivors
 * outnumber them, or are as many and include the lowest rank. gocclCommShrink keeps the same rule. */
gocclResult gocclCommFailedRanks(gocclComm comm, int* ranks, int* count, gocclInterrupt interrupt);

/* The same, however few the survivors are. Until the next gocclCommFailedRanks, shrinking needs no majority either. */
gocclResult gocclCommFailedRanksWithoutQuorum(gocclComm comm, int* ranks, int* count, gocclInterrupt interrupt);

/* Makes a communicator of all but some of the parent's ranks. Only those that stay call it. Either all of them get one
 * or, as when another dies meanwhile, none does; they can then ask for the failed ranks and try again. */
gocclResult gocclCommShrink(gocclComm* comm, gocclComm parent, const int* excluded, int count,
                            const gocclConfig* config);

/* Either pointer may be NULL. */
gocclResult gocclCommRank(gocclComm comm, int* rank, int* size);

/* A tunnel carries small TCP traffic, such as a key-value store's, wherever the ranks' own traffic gets. One rank
 * offers a host:port that it can reach. gocclCommTunnel then gives any other rank a port on 127.0.0.1 that leads there,
 * for as long as both keep the communicator. */
gocclResult gocclCommOfferAddress(gocclComm comm, const char* address);
gocclResult gocclCommTunnel(gocclComm comm, int rank, int* port);

/* The failure that ended the communicator, or gocclSuccess. */
gocclResult gocclCommError(gocclComm comm);

/* Fails every unfinished and later call, wakes their waiters and releases their streams. The handle still needs
 * gocclCommDestroy. */
gocclResult gocclCommAbort(gocclComm comm);

/* gocclCommAbort, but this rank stays a member, and can still shrink the communicator. */
gocclResult gocclCommRevoke(gocclComm comm);

/* A failed call on CUDA memory holds its stream, so that no work behind it runs on its output. This lets such streams
 * go on, as aborting, revoking, shrinking and destroying do too. It does nothing unless the communicator has failed. A
 * stream that is held for GOCCL_HEARTBEAT_TIMEOUT faults the CUDA context, and so does a graph that is launched after
 * the release. */
gocclResult gocclCommReleaseStreams(gocclComm comm);

/* Replaces GOCCL_HEARTBEAT_TIMEOUT as the time for which a stream is held. Call it before the communicator is used. */
gocclResult gocclCommSetHoldTimeout(gocclComm comm, double seconds);

/* These three are for a framework whose users cannot take back the work that they have enqueued behind a call.
 *
 * gocclCommTrapOnFailure makes the communicator's first `calls` calls on CUDA memory fault the context as soon as
 * they fail, whatever releases their streams. It returns the communicator's failure if their streams have been
 * released already. gocclCommCudaCalls counts the calls on CUDA memory so far. gocclCommCancelTraps undoes
 * gocclCommTrapOnFailure, unless the communicator has failed. */
gocclResult gocclCommTrapOnFailure(gocclComm comm, uint64_t calls);
gocclResult gocclCommCudaCalls(gocclComm comm, uint64_t* calls);
gocclResult gocclCommCancelTraps(gocclComm comm);

/* Lets other processes keep a buffer's whole CUDA allocation mapped between calls, which makes large calls on it
 * faster. Once it is freed, its memory then comes back only when those processes have no call waiting. It waits for no
 * other rank, and does nothing for host memory. */
gocclResult gocclCommRegister(gocclComm comm, void* data, size_t bytes, gocclRegistration* registration);
gocclResult gocclCommDeregister(gocclComm comm, gocclRegistration registration);

/* Waits for unfinished calls, checks that the ranks agreed on the last ones, and frees the handle whatever the result.
 * It returns the communicator's failure if no other call has. */
gocclResult gocclCommDestroy(gocclComm comm);

/* Does the waiting and checking of gocclCommDestroy, but can be interrupted, which aborts the communicator. The
 * handle still needs gocclCommDestroy. */
gocclResult gocclCommFinalize(gocclComm comm, gocclInterrupt interrupt);

/* Runs a group of calls, which advance together and may use several communicators. On return, those on host memory are
 * complete, and those on CUDA memory are enqueued on their streams. If one has a bad argument, none runs. */
gocclResult gocclRun(const gocclCall* calls, size_t count);

/* Starts a group of calls. Their buffers belong to goccl until the work is complete. A call on CUDA memory follows the
 * earlier work on its stream, but later work follows it only after gocclWorkJoin. */
gocclResult gocclStart(const gocclCall* calls, size_t count, gocclWork* work);

/* Blocks until the work is complete and returns its result, or until the timeout in seconds passes and returns
 * gocclInProgress. A timeout of 0 only asks; a negative one is no limit. */
gocclResult gocclWorkWait(gocclWork work, double timeout);

/* Makes a stream wait for the work's calls on CUDA memory. docs/reference/cuda.md says when it can block. */
gocclResult gocclWorkJoin(gocclWork work, void* stream);

/* The sender of the work's first receive, once it is complete; otherwise GOCCL_ANY_RANK. */
gocclResult gocclWorkSource(gocclWork work, int* rank);

/* Frees the handle. Unfinished calls go on. */
gocclResult gocclWorkFree(gocclWork work);

/* Makes a window of one buffer from each rank, of any sizes and one kind of memory. Every rank calls it, for its
 * windows in the same order. The memory must stay until the window is deregistered or the communicator is destroyed;
 * either frees the handle. */
gocclResult gocclWindowRegister(gocclWindow* window, gocclComm comm, const gocclBuffer* memory,
                                gocclInterrupt interrupt);

/* Waits for no other rank. A put that arrives later fails the communicator. */
gocclResult gocclWindowDeregister(gocclWindow window);

/* Memory on the current GPU. A window of it is symmetric: kernels can address the whole team's. Freeing it waits for
 * the process's work on that GPU. */
gocclResult gocclMemAlloc(void** memory, size_t bytes);
gocclResult gocclMemFree(void* memory);

/* Host memory that the ranks of this host read and write directly, which speeds up a large all-reduce. It starts at
 * a page, and its contents are unspecified. A forked child shares it with its parent, and cannot free it. */
gocclResult gocclHostAlloc(void** memory, size_t bytes);
gocclResult gocclHostFree(void* memory);

/* This rank's place in its team, the consecutive ranks of its host, and their number. Either pointer may be NULL. */
gocclResult gocclCommTeam(gocclComm comm, int* rank, int* size);

/* The address, on this rank's GPU, of a byte in a team member's part of a symmetric window. */
gocclResult gocclWindowPointer(gocclWindow window, int teamRank, size_t offset, void** address);

/* goccl_device.h defines these, for kernels. */
struct gocclDeviceRequirements;
struct gocclDeviceComm;
struct gocclDeviceWindow;

gocclResult gocclWindowOnDevice(gocclWindow window, struct gocclDeviceWindow* onDevice);

/* Every rank calls it. All ranks must make their device communicators and windows in the same order. A communicator
 * that has no GPU yet takes the current one. */
gocclResult gocclDeviceCommCreate(struct gocclDeviceComm* device, gocclComm comm,
                                  const struct gocclDeviceRequirements* requirements, gocclInterrupt interrupt);

/* This rank's kernels that use it must have finished. Destroying the communicator does it too. */
gocclResult gocclDeviceCommDestroy(const struct gocclDeviceComm* device, gocclComm comm);

/* Waits for unfinished calls, and gives up the communicator's links and GPU memory until it is resumed. Every rank
 * calls both. */
gocclResult gocclCommSuspend(gocclComm comm, gocclInterrupt interrupt);
gocclResult gocclCommResume(gocclComm comm, gocclInterrupt interrupt);

/* The GPU memory that goccl holds for this communicator and the process's others. Either pointer may be NULL. */
gocclResult gocclCommMemory(gocclComm comm, uint64_t* bytes, int* suspended);

/* gocclCheckpointPrepare suspends every communicator of the process, and closes every socket. gocclCheckpointRestore
 * brings them back under the same handles, even if the ranks' addresses have changed. Every rank's process calls
 * both. A restore that fails can be tried again. See docs/reference/checkpoints.md. */
gocclResult gocclCheckpointPrepare(gocclInterrupt interrupt);
gocclResult gocclCheckpointRestore(gocclInterrupt interrupt);

/* A worker of an elastic job, whose workers may come and go. It tells a training loop what to do, one task at a time,
 * and touches no tensor itself. See docs/internals/elastic.md. */
typedef uint64_t gocclWorker;

/* All ranks of one worker give the same values. */
typedef struct {
  size_t structSize; /* sizeof(gocclWorkerConfig) */
  const char* url;   /* goccl://host:port/JOB, where a `goccl serve` listens. */
  const char* terms; /* Lines that describe the model. A worker whose lines differ from the job's is refused. */
  int64_t shards;    /* Of each step. */
  int64_t step;      /* How many steps its state has had. */
  double saveEvery;  /* Seconds between checkpoints; 0 for none. */
  gocclComm ranks;   /* If the worker has several ranks, a communicator of them that nothing else uses; otherwise 0. */
} gocclWorkerConfig;

typedef enum {
  gocclRestore = 1, /* Load the latest checkpoint, if that is ahead of this worker. */
  gocclCopy,        /* Send the state to each worker whose source this one is, or receive it and keep it aside. */
  gocclLoad,        /* Take on the state that was received. */
  gocclCompute,     /* Compute this worker's shards, and sum all shards. */
  gocclApply,       /* The sum is committed: update the state with it. */
  gocclLeave        /* The job no longer needs this worker. */
} gocclAction;

/* comm and workers last until the next task. */
typedef struct {
  gocclAction action;
  int first;          /* This is the job's first worker, which writes the checkpoints. */
  int keep;           /* The shards from the last gocclCompute still count, and need not be computed again. */
  int save;           /* Write a checkpoint after this gocclApply. */
  int64_t step;       /* How many this worker's state has had. */
  uint64_t id;        /* Names the worker until it has to join again. */
  gocclComm comm;     /* Has one rank of each worker. Do not end it, but revoke it if a CUDA call fails. */
  const int* workers; /* For gocclCompute, each shard's owner. For gocclCopy, each worker's source, or itself. */
  int count;          /* Of workers. */
} gocclTask;

typedef struct {
  int failed;           /* A call on the task's comm failed. A gocclCompute has still computed its shards. */
  int discarded;        /* Those must be computed again. */
  double busy;          /* The seconds that they took. */
  uint64_t fingerprint; /* Of the weights. A worker fails if its own differs from the first worker's. Zero turns that
                           check off for the whole job. Pass it if the workers' hardware differs. */
  int64_t step;         /* After gocclRestore or gocclLoad, how many steps the state has had. */
} gocclOutcome;

gocclResult gocclWorkerCreate(gocclWorker* worker, const gocclWorkerConfig* config);

/* Takes the outcome of the last task, which is zeros at first, and gives the next. It waits for the other workers, and
 * outlasts their failures. A step is applied by all workers that stay in the job, or by none. */
gocclResult gocclWorkerNext(gocclWorker worker, const gocclOutcome* last, gocclTask* task, gocclInterrupt interrupt);

/* Makes the worker hand over at the next commit. Any thread may call it. */
gocclResult gocclWorkerLeave(gocclWorker worker);

/* Asks the server whether the worker with a task's id is still on the side that may go on. Any thread may call it. */
gocclResult gocclWorkerHoldsLease(gocclWorker worker, uint64_t id, int* holds);

gocclResult gocclWorkerDestroy(gocclWorker worker);

#ifdef __cplusplus
}
#endif

#endif
