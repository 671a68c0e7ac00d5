/* What the C fronts and the Go core, libgoccl-core.so, know of each other. It is not a public interface. */
#ifndef GOCCL_BRIDGE_H_
#define GOCCL_BRIDGE_H_

#include <pthread.h>
#include <stdint.h>

#include "include/goccl.h"
#include "include/goccl_device.h"
#include "nccl_device.h"

/* Raise it with any change to this file. */
#define BRIDGE_VERSION 11

typedef struct {
  gocclResult code;
  char message[];
} Failure;

/* 0, or the address of a Failure that the receiver frees. An integer spares each call cgo's check of pointers. */
typedef uintptr_t Status;
#define OUT_OF_MEMORY ((Status)1) /* A failure that could not be allocated. */

/* One thread's open NCCL group. */
typedef struct {
  int depth;
  uint64_t handle; /* 0 until the core puts something in the group. */
} NcclGroup;

/* A call as NCCL states it: count is one rank's block, and the kind of memory is not given. */
typedef struct {
  gocclComm comm;
  gocclKind kind;
  int type, op, root;
  const void* send;
  void* recv;
  size_t count;
  void* stream;
  int driverIsLoaded; /* If not, it is all host memory. */
  gocclWindow window;
  size_t offset;
} NcclCall;

/* The arguments that ncclInit, ncclSplit, ncclShrink and ncclGrow have in common. */
typedef struct {
  NcclGroup* group;
  gocclComm* out; /* It is written after the call has returned, if that is in a group or does not block. */
  gocclComm parent;
  void* config; /* An ncclConfig_t of any release, or NULL. */
  int device;   /* The caller's. */
} NcclCommRequest;

/* Fields are named as the functions of goccl.h and nccl.h that they serve. No pointer is const, as cgo has none. */
typedef struct {
  Status (*start)(unsigned generation);
  void (*abandon)(void); /* Plain C. A forked child calls it, and then nothing else. */

  Status (*getUniqueId)(gocclUniqueId*);
  Status (*getUniqueIdAt)(gocclUniqueId*, char* address, char* job);
  Status (*initLimit)(double initTimeout, double* seconds);
  Status (*commSubgroup)(gocclComm*, gocclComm parent, int* ranks, int count, gocclConfig*);
  Status (*commInitFromEnv)(gocclComm*, gocclConfig*);
  Status (*commInitWithStore)(gocclComm*, gocclStore*, int rank, int size, gocclConfig*);
  Status (*getContact)(gocclContact*);
  Status (*commInitWithContacts)(gocclComm*, gocclContact*, int rank, int size, gocclConfig*);
  Status (*commSplit)(gocclComm*, gocclComm parent, int color, int key, gocclConfig*);
  Status (*commGrow)(gocclComm*, gocclComm parent, gocclUniqueId*, int size, gocclConfig*);
  Status (*commShrink)(gocclComm*, gocclComm parent, int* excluded, int count, gocclConfig*);
  Status (*commFailedRanks)(gocclComm, int needsQuorum, int* ranks, int* count, gocclInterrupt*);
  Status (*commRevoke)(gocclComm);
  Status (*commOfferAddress)(gocclComm, char* address);
  Status (*commTunnel)(gocclComm, int rank, int* port);
  Status (*workerCreate)(gocclWorker*, gocclWorkerConfig*);
  Status (*workerNext)(gocclWorker, gocclOutcome*, gocclTask*, gocclInterrupt*);
  Status (*workerLeave)(gocclWorker);
  Status (*workerHoldsLease)(gocclWorker, uint64_t id, int* holds);
  Status (*workerDestroy)(gocclWorker);
  Status (*commInit)(gocclComm*, gocclUniqueId*, int rank, int size, gocclConfig*);
  Status (*commRank)(gocclComm, int* rank, int* size);
  Status (*commError)(gocclComm, int* valid);
  Status (*commAbort)(gocclComm);
  Status (*commReleaseStreams)(gocclComm);
  Status (*commSetHoldTimeout)(gocclComm, double seconds);
  Status (*commCudaCalls)(gocclComm, uint64_t* calls);
  Status (*commTrapOnFailure)(gocclComm, uint64_t calls);
  Status (*commCancelTraps)(gocclComm);
  Status (*commRegister)(gocclComm, void* address, size_t bytes, gocclRegistration*);
  Status (*commDeregister)(gocclComm, gocclRegistration);
  Status (*commDestroy)(gocclComm);
  Status (*run)(gocclCall*, size_t);
  Status (*startWork)(gocclCall*, size_t, gocclWork*);
  Status (*workWait)(gocclWork, double timeout, int* done);
  Status (*workJoin)(gocclWork, uintptr_t stream);
  Status (*workSource)(gocclWork, int*);
  Status (*workFree)(gocclWork);
  Status (*windowRegister)(gocclWindow*, gocclComm, gocclBuffer*, gocclInterrupt*);
  Status (*windowDeregister)(gocclComm ownerOrZero, gocclWindow);
  Status (*windowAddress)(gocclComm, gocclWindow, void** address);
  Status (*windowPointer)(gocclWindow, int rank, int inWorld, size_t offset, void** address);
  Status (*windowOnDevice)(gocclWindow, gocclDeviceWindow*);
  Status (*memAlloc)(void** memory, size_t bytes);
  Status (*memFree)(void* memory);
  Status (*hostAlloc)(void** memory, size_t bytes);
  Status (*hostFree)(void* memory);
  Status (*commTeam)(gocclComm, int* rank, int* size);
  Status (*deviceCommCreate)(gocclDeviceComm*, gocclComm, gocclDeviceRequirements*, gocclInterrupt*);
  Status (*deviceCommDestroy)(gocclComm, uint64_t key);
  Status (*commFinalize)(gocclComm, gocclInterrupt*);
  Status (*commSuspendOrResume)(NcclGroup* orNull, gocclComm, int resume, gocclInterrupt*);
  Status (*commMemory)(gocclComm, uint64_t* bytes, int* suspended);
  Status (*checkpoint)(int restore, gocclInterrupt*);

  Status (*ncclInit)(NcclCommRequest*, gocclUniqueId*, int rank, int size);
  Status (*ncclSplit)(NcclCommRequest*, int color, int key);
  Status (*ncclShrink)(NcclCommRequest*, int* excluded, int count, int revoke);
  Status (*ncclGrow)(NcclCommRequest*, gocclUniqueId*, int size);
  Status (*ncclRevoke)(gocclComm);
  Status (*ncclDevice)(gocclComm, int* device);
  Status (*ncclAbort)(gocclComm);
  Status (*ncclWindowRegister)(NcclGroup*, gocclComm, void* address, size_t size, gocclWindow*);
  Status (*ncclDevCommCreate)(NcclGroup*, gocclComm, NcclRequirements*, void* out);
  Status (*ncclSettings)(char** list); /* Names and values by turns, each ending in NUL, then an empty name. Free it. */
  Status (*ncclCall)(NcclGroup*, NcclCall*);
  Status (*ncclEnd)(NcclGroup*, gocclComm, int destroy); /* Finalizes or destroys. */
  Status (*ncclGroupEnd)(uint64_t group, int run);
  Status (*ncclOpCreate)(gocclComm, int* op, void* scalar, int type, int onDevice);
  Status (*ncclOpDestroy)(gocclComm, int op);
} Core;

/* The core's one entry point, the symbol gocclBridge. All fronts of a process open the same file, so they keep their
 * shared state in its Bridge. That goes for a forked child too, although it runs a copy of the core. */
typedef struct {
  int version;
  Core core;

  pthread_mutex_t lock; /* Guards what follows. A front holds its own lock first, so this one is free at fork. */
  const Core* current;  /* This process's running core, if any. */
  unsigned generation;  /* The number of cores that this process and its ancestors have started. */
} Bridge;

#endif
