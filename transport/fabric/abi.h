/* The part of libfabric's binary interface that goccl uses, so that building needs no libfabric. Each structure stops
 * at the last field in use: the library allocates the real ones. testdata/abi.c holds this to the library's headers. */
#ifndef GOCCL_FABRIC_ABI_H_
#define GOCCL_FABRIC_ABI_H_

#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>

#define OFI_VERSION (1 << 16 | 9)
#define OFI_MSG (1ULL << 1)
#define OFI_RECV (1ULL << 10)
#define OFI_SEND (1ULL << 11)
#define OFI_TRANSMIT_COMPLETE (1ULL << 27)
#define OFI_LOCAL_COMM (1ULL << 51)
#define OFI_REMOTE_COMM (1ULL << 52)
#define OFI_CONTEXT2 (1ULL << 52)
#define OFI_CONTEXT (1ULL << 59)
#define OFI_ANY_ADDRESS UINT64_MAX

enum { OFI_MR_LOCAL = 4, OFI_MR_VIRT_ADDR = 16, OFI_MR_ALLOCATED = 32, OFI_MR_PROV_KEY = 64, OFI_MR_ENDPOINT = 512 };
enum { OFI_EP_RDM = 3, OFI_THREAD_DOMAIN = 3, OFI_RM_ENABLED = 2, OFI_CQ_FORMAT_MSG = 2, OFI_WAIT_FD = 3 };
enum { OFI_GETWAIT = 5, OFI_ENABLE = 6, OFI_EAVAIL = 259 };

typedef struct Object Object;
typedef void (*Unused)(void);

typedef struct {
  uint64_t caps, mode, opFlags;
} SendAttributes;

typedef struct {
  int type;
  uint32_t protocol, protocolVersion;
  size_t largestMessage;
} EndpointAttributes;

typedef struct {
  void* domain;
  char* name;
  int threading, controlProgress, dataProgress, resourceManagement, addressVector, registration;
} DomainAttributes;

typedef struct {
  void* fabric;
  char *name, *provider;
} FabricAttributes;

typedef struct {
  char* address;
  size_t mtu, bitsPerSecond;
} LinkAttributes;

typedef struct {
  void *object[3], *device, *bus;
  LinkAttributes* link;
} Adapter;

typedef struct Info {
  struct Info* next;
  uint64_t caps, mode;
  uint32_t addressFormat;
  size_t sourceLength, destinationLength;
  void *source, *destination, *handle;
  SendAttributes* send;
  void* receive;
  EndpointAttributes* endpoint;
  DomainAttributes* domain;
  FabricAttributes* fabric;
  Adapter* adapter;
} Info;

/* These three are passed in whole. */
typedef struct {
  int type, contextBits;
  size_t count, perNode;
  void *name, *map;
  uint64_t flags;
} VectorAttributes;

typedef struct {
  size_t size;
  uint64_t flags;
  int format, wait, signalingVector, condition;
  void* waitSet;
} QueueAttributes;

typedef struct {
  void* context;
  uint64_t flags;
  size_t length;
} Completion;

typedef struct {
  Completion completion;
  uint64_t between[4];
  int error, providerError;
  uint64_t rest[6]; /* with room for later versions */
} Failure;

typedef struct {
  size_t size;
  int (*close)(Object*);
  int (*bind)(Object*, Object* other, uint64_t flags);
  int (*control)(Object*, int command, void* argument);
} CommonCalls;

typedef struct {
  size_t size;
  int (*openDomain)(Object*, Info*, Object**, void*);
  Unused between[3];
  int (*tryWait)(Object*, Object** queues, int count);
} FabricCalls;

typedef struct {
  size_t size;
  int (*openVector)(Object*, VectorAttributes*, Object**, void*);
  int (*openQueue)(Object*, QueueAttributes*, Object**, void*);
  int (*openEndpoint)(Object*, Info*, Object**, void*);
} DomainCalls;

typedef struct {
  size_t size;
  int (*add)(Object*, const void*, size_t, uint64_t access, uint64_t offset, uint64_t key, uint64_t flags, Object**,
             void*);
} RegistrationCalls;

typedef struct {
  size_t size;
  int (*insert)(Object*, const void* names, size_t count, uint64_t* addresses, uint64_t flags, void*);
} VectorCalls;

typedef struct {
  size_t size;
  ssize_t (*read)(Object*, void* completions, size_t count);
  Unused between;
  ssize_t (*readFailure)(Object*, Failure*, uint64_t flags);
} QueueCalls;

typedef struct {
  size_t size;
  Unused before;
  int (*getName)(Object*, void* name, size_t* length);
} NameCalls;

typedef struct {
  size_t size;
  ssize_t (*receive)(Object*, void*, size_t, void* descriptor, uint64_t from, void* context);
  Unused between[2];
  ssize_t (*send)(Object*, const void*, size_t, void* descriptor, uint64_t to, void* context);
} MessageCalls;

/* Every object begins alike. What follows depends on its class. */
struct Object {
  size_t objectClass;
  void* context;
  CommonCalls* common;
  union {
    FabricCalls* fabric;
    DomainCalls* domain;
    VectorCalls* vector;
    QueueCalls* queue;
    void* descriptor; /* of a registration */
  };
  union {
    RegistrationCalls* registration; /* of a domain */
    NameCalls* names;                /* of an endpoint */
  };
  MessageCalls* messages;
};

#endif
