/* Calls of libfabric, which Go cannot make through its tables of function pointers. Errors are negative. */
#ifndef GOCCL_FABRIC_SHIM_H_
#define GOCCL_FABRIC_SHIM_H_

#include "abi.h"

typedef struct {
  Object *fabric, *domain, *vector, *queue, *endpoint;
  int bindsMemory;  /* registrations must be bound to the endpoint */
  int waitFd;       /* -1 if the provider has none */
  const char* step; /* the call that failed */
} Endpoint;

/* Returns NULL, or why the library cannot be used. */
const char* ofiLoad(void);
const char* ofiDescribe(int error);
int ofiList(Info** list);
void ofiFree(Info* list);

/* Call ofiClose whether or not it succeeds. */
int ofiOpen(Endpoint* e, Info* info, size_t queueSize);
void ofiClose(Endpoint* e, Object** registrations, size_t count);
int ofiRegister(Endpoint* e, void* memory, size_t bytes, uint64_t key, Object** registration);
int ofiName(Endpoint* e, void* name, size_t* length);
int ofiInsert(Endpoint* e, const void* name, uint64_t* address);

ssize_t ofiSend(Endpoint* e, Object* registration, uintptr_t data, size_t length, uint64_t to, uintptr_t context);
ssize_t ofiReceive(Endpoint* e, Object* registration, uintptr_t data, size_t length, uintptr_t context);
ssize_t ofiRead(Endpoint* e, Completion* completions, size_t count);
ssize_t ofiReadFailure(Endpoint* e, Failure* failure);

/* Returns 0 if waitFd will tell of the next completion. */
int ofiMayWait(Endpoint* e);

/* Returns the most entries that a completion queue of the adapter can have, or 0 if that is unknown. */
int verbsLongestQueue(const char* adapter);

#endif
