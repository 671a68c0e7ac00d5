/* libgoccl.so: the functions of goccl.h. Each forwards to the core, and keeps any failure for gocclLastError. */
#include "front.h"

static pthread_key_t lastFailure; /* Each thread's Status. */

static void freeLastFailure(void* status) { freeStatus((Status)status); }

__attribute__((constructor)) static void makeKey(void) { pthread_key_create(&lastFailure, freeLastFailure); }

static gocclResult result(Status status) {
  if (status == 0) return gocclSuccess;
  gocclResult code = codeOf(status);
  Status earlier = (Status)pthread_getspecific(lastFailure);
  const bool stored = pthread_setspecific(lastFailure, (void*)status) == 0;
  freeStatus(stored ? earlier : status);
  return code;
}

const char* gocclVersion(void) { return GOCCL_VERSION; }

const char* gocclLastError(void) { return messageOf((Status)pthread_getspecific(lastFailure)); }

gocclResult gocclGetUniqueId(gocclUniqueId* id) { return result(WITH_CORE(getUniqueId(id))); }

gocclResult gocclGetUniqueIdAt(gocclUniqueId* id, const char* address, const char* job) {
  return result(WITH_CORE(getUniqueIdAt(id, (char*)address, (char*)job)));
}

gocclResult gocclInitLimit(double initTimeout, double* seconds) {
  return result(WITH_CORE(initLimit(initTimeout, seconds)));
}

gocclResult gocclCommSubgroup(gocclComm* comm, gocclComm parent, const int* ranks, int count,
                              const gocclConfig* config) {
  if (comm) *comm = 0;
  return result(WITH_HANDLE(commSubgroup(comm, parent, (int*)ranks, count, (gocclConfig*)config)));
}

gocclResult gocclCommInitFromEnv(gocclComm* comm, const gocclConfig* config) {
  if (comm) *comm = 0;
  return result(WITH_CORE(commInitFromEnv(comm, (gocclConfig*)config)));
}

gocclResult gocclCommInitWithStore(gocclComm* comm, const gocclStore* store, int rank, int size,
                                   const gocclConfig* config) {
  if (comm) *comm = 0;
  return result(WITH_CORE(commInitWithStore(comm, (gocclStore*)store, rank, size, (gocclConfig*)config)));
}

gocclResult gocclGetContact(gocclContact* contact) { return result(WITH_CORE(getContact(contact))); }

gocclResult gocclCommInitWithContacts(gocclComm* comm, const gocclContact* contacts, int rank, int size,
                                      const gocclConfig* config) {
  if (comm) *comm = 0;
  return result(WITH_CORE(commInitWithContacts(comm, (gocclContact*)contacts, rank, size, (gocclConfig*)config)));
}

gocclResult gocclCommSplit(gocclComm* comm, gocclComm parent, int color, int key, const gocclConfig* config) {
  if (comm) *comm = 0;
  return result(WITH_HANDLE(commSplit(comm, parent, color, key, (gocclConfig*)config)));
}

gocclResult gocclCommGrow(gocclComm* comm, gocclComm parent, const gocclUniqueId* id, int size,
                          const gocclConfig* config) {
  if (comm) *comm = 0;
  return result(WITH_HANDLE(commGrow(comm, parent, (gocclUniqueId*)id, size, (gocclConfig*)config)));
}

gocclResult gocclCommShrink(gocclComm* comm, gocclComm parent, const int* excluded, int count,
                            const gocclConfig* config) {
  if (comm) *comm = 0;
  return result(WITH_HANDLE(commShrink(comm, parent, (int*)excluded, count, (gocclConfig*)config)));
}

gocclResult gocclCommFailedRanks(gocclComm comm, int* ranks, int* count, gocclInterrupt interrupt) {
  return result(WITH_HANDLE(commFailedRanks(comm, 1, ranks, count, &interrupt)));
}

gocclResult gocclCommFailedRanksWithoutQuorum(gocclComm comm, int* ranks, int* count, gocclInterrupt interrupt) {
  return result(WITH_HANDLE(commFailedRanks(comm, 0, ranks, count, &interrupt)));
}

gocclResult gocclCommRevoke(gocclComm comm) { return result(WITH_HANDLE(commRevoke(comm))); }

gocclResult gocclCommOfferAddress(gocclComm comm, const char* address) {
  return result(WITH_HANDLE(commOfferAddress(comm, (char*)address)));
}

gocclResult gocclCommTunnel(gocclComm comm, int rank, int* port) {
  return result(WITH_HANDLE(commTunnel(comm, rank, port)));
}

gocclResult gocclCommInit(gocclComm* comm, const gocclUniqueId* id, int rank, int size, const gocclConfig* config) {
  return result(WITH_CORE(commInit(comm, (gocclUniqueId*)id, rank, size, (gocclConfig*)config)));
}

gocclResult gocclCommRank(gocclComm comm, int* rank, int* size) {
  return result(WITH_HANDLE(commRank(comm, rank, size)));
}

gocclResult gocclCommError(gocclComm comm) {
  int valid;
  return result(WITH_HANDLE(commError(comm, &valid)));
}

gocclResult gocclCommAbort(gocclComm comm) { return result(WITH_HANDLE(commAbort(comm))); }

gocclResult gocclCommReleaseStreams(gocclComm comm) { return result(WITH_HANDLE(commReleaseStreams(comm))); }

gocclResult gocclCommSetHoldTimeout(gocclComm comm, double seconds) {
  return result(WITH_HANDLE(commSetHoldTimeout(comm, seconds)));
}

gocclResult gocclCommCudaCalls(gocclComm comm, uint64_t* calls) {
  return result(WITH_HANDLE(commCudaCalls(comm, calls)));
}

gocclResult gocclCommTrapOnFailure(gocclComm comm, uint64_t calls) {
  return result(WITH_HANDLE(commTrapOnFailure(comm, calls)));
}

gocclResult gocclCommCancelTraps(gocclComm comm) { return result(WITH_HANDLE(commCancelTraps(comm))); }

gocclResult gocclCommRegister(gocclComm comm, void* data, size_t bytes, gocclRegistration* registration) {
  return result(WITH_HANDLE(commRegister(comm, data, bytes, registration)));
}

gocclResult gocclCommDeregister(gocclComm comm, gocclRegistration registration) {
  return result(WITH_HANDLE(commDeregister(comm, registration)));
}

gocclResult gocclCommDestroy(gocclComm comm) { return result(WITH_HANDLE(commDestroy(comm))); }

gocclResult gocclRun(const gocclCall* calls, size_t count) {
  return count == 0 ? gocclSuccess : result(WITH_HANDLE(run((gocclCall*)calls, count)));
}

gocclResult gocclStart(const gocclCall* calls, size_t count, gocclWork* work) {
  if (work) *work = 0;
  if (count == 0) return result(WITH_CORE(startWork(NULL, 0, work)));
  return result(WITH_HANDLE(startWork((gocclCall*)calls, count, work)));
}

gocclResult gocclWorkWait(gocclWork work, double timeout) {
  int done = 0;
  Status status = WITH_HANDLE(workWait(work, timeout, &done));
  return status || done ? result(status) : gocclInProgress;
}

gocclResult gocclWorkJoin(gocclWork work, void* stream) {
  return result(WITH_HANDLE(workJoin(work, (uintptr_t)stream)));
}

gocclResult gocclWorkSource(gocclWork work, int* rank) { return result(WITH_HANDLE(workSource(work, rank))); }

gocclResult gocclWorkFree(gocclWork work) { return result(WITH_HANDLE(workFree(work))); }

gocclResult gocclWindowRegister(gocclWindow* window, gocclComm comm, const gocclBuffer* memory,
                                gocclInterrupt interrupt) {
  if (window) *window = 0;
  return result(WITH_HANDLE(windowRegister(window, comm, (gocclBuffer*)memory, &interrupt)));
}

gocclResult gocclWindowDeregister(gocclWindow window) { return result(WITH_HANDLE(windowDeregister(0, window))); }

gocclResult gocclMemAlloc(void** memory, size_t bytes) { return result(WITH_CORE(memAlloc(memory, bytes))); }

gocclResult gocclMemFree(void* memory) { return memory ? result(WITH_CORE(memFree(memory))) : gocclSuccess; }

gocclResult gocclHostAlloc(void** memory, size_t bytes) { return result(WITH_CORE(hostAlloc(memory, bytes))); }

gocclResult gocclHostFree(void* memory) { return memory ? result(WITH_HANDLE(hostFree(memory))) : gocclSuccess; }

gocclResult gocclCommTeam(gocclComm comm, int* rank, int* size) {
  return result(WITH_HANDLE(commTeam(comm, rank, size)));
}

gocclResult gocclWindowPointer(gocclWindow window, int teamRank, size_t offset, void** address) {
  return result(WITH_HANDLE(windowPointer(window, teamRank, 0, offset, address)));
}

gocclResult gocclWindowOnDevice(gocclWindow window, gocclDeviceWindow* onDevice) {
  return result(WITH_HANDLE(windowOnDevice(window, onDevice)));
}

gocclResult gocclDeviceCommCreate(gocclDeviceComm* device, gocclComm comm, const gocclDeviceRequirements* requirements,
                                  gocclInterrupt interrupt) {
  return result(WITH_HANDLE(deviceCommCreate(device, comm, (gocclDeviceRequirements*)requirements, &interrupt)));
}

gocclResult gocclDeviceCommDestroy(const gocclDeviceComm* device, gocclComm comm) {
  return result(WITH_HANDLE(deviceCommDestroy(comm, device ? device->tickets_ : 0)));
}

gocclResult gocclCommFinalize(gocclComm comm, gocclInterrupt interrupt) {
  return result(WITH_HANDLE(commFinalize(comm, &interrupt)));
}

gocclResult gocclCommSuspend(gocclComm comm, gocclInterrupt interrupt) {
  return result(WITH_HANDLE(commSuspendOrResume(NULL, comm, 0, &interrupt)));
}

gocclResult gocclCommResume(gocclComm comm, gocclInterrupt interrupt) {
  return result(WITH_HANDLE(commSuspendOrResume(NULL, comm, 1, &interrupt)));
}

gocclResult gocclCommMemory(gocclComm comm, uint64_t* bytes, int* suspended) {
  return result(WITH_HANDLE(commMemory(comm, bytes, suspended)));
}

gocclResult gocclCheckpointPrepare(gocclInterrupt interrupt) { return result(WITH_CORE(checkpoint(0, &interrupt))); }

gocclResult gocclCheckpointRestore(gocclInterrupt interrupt) { return result(WITH_CORE(checkpoint(1, &interrupt))); }

gocclResult gocclWorkerCreate(gocclWorker* worker, const gocclWorkerConfig* config) {
  if (worker) *worker = 0;
  return result(WITH_CORE(workerCreate(worker, (gocclWorkerConfig*)config)));
}

gocclResult gocclWorkerNext(gocclWorker worker, const gocclOutcome* last, gocclTask* task, gocclInterrupt interrupt) {
  return result(WITH_HANDLE(workerNext(worker, (gocclOutcome*)last, task, &interrupt)));
}

gocclResult gocclWorkerLeave(gocclWorker worker) { return result(WITH_HANDLE(workerLeave(worker))); }

gocclResult gocclWorkerHoldsLease(gocclWorker worker, uint64_t id, int* holds) {
  return result(WITH_HANDLE(workerHoldsLease(worker, id, holds)));
}

gocclResult gocclWorkerDestroy(gocclWorker worker) { return result(WITH_HANDLE(workerDestroy(worker))); }
