#include "shim.h"

#include <dlfcn.h>
#include <errno.h>
#include <signal.h>

static int (*getInfo)(uint32_t version, const char* node, const char* service, uint64_t flags, Info* hints, Info**);
static Info* (*copyInfo)(const Info*);
static void (*freeInfo)(Info*);
static int (*openFabric)(FabricAttributes*, Object**, void*);
static const char* (*errorText)(int);

/* Some providers' libraries take over signals as they start. The host program, and Go, need those back. */
static const int kSignals[] = {SIGINT, SIGILL, SIGABRT, SIGBUS, SIGSEGV, SIGTERM};
typedef struct {
  struct sigaction of[sizeof kSignals / sizeof *kSignals];
} Handlers;

static Handlers saveHandlers(void) {
  Handlers saved;
  for (size_t i = 0; i < sizeof kSignals / sizeof *kSignals; i++) sigaction(kSignals[i], NULL, &saved.of[i]);
  return saved;
}

static void restoreHandlers(const Handlers* saved) {
  for (size_t i = 0; i < sizeof kSignals / sizeof *kSignals; i++) sigaction(kSignals[i], &saved->of[i], NULL);
}

const char* ofiLoad(void) {
  const Handlers saved = saveHandlers();
  void* library = dlopen("libfabric.so.1", RTLD_LAZY | RTLD_LOCAL);
  restoreHandlers(&saved);
  if (library && (getInfo = dlsym(library, "fi_getinfo")) && (copyInfo = dlsym(library, "fi_dupinfo")) &&
      (freeInfo = dlsym(library, "fi_freeinfo")) && (openFabric = dlsym(library, "fi_fabric")) &&
      (errorText = dlsym(library, "fi_strerror"))) {
    return NULL;
  }
  return dlerror();
}

const char* ofiDescribe(int error) { return errorText(error); }

void ofiFree(Info* list) { freeInfo(list); }

/* The hints list what goccl can do for a provider: give each operation a context that is the provider's until it
 * completes, use only registered memory, and serialise all calls. */
int ofiList(Info** list) {
  Info* hints = copyInfo(NULL);
  if (!hints) return -ENOMEM;
  hints->caps = OFI_MSG;
  hints->mode = OFI_CONTEXT | OFI_CONTEXT2;
  hints->send->opFlags = OFI_TRANSMIT_COMPLETE;
  hints->endpoint->type = OFI_EP_RDM;
  hints->domain->threading = OFI_THREAD_DOMAIN;
  hints->domain->resourceManagement = OFI_RM_ENABLED;
  hints->domain->registration = OFI_MR_LOCAL | OFI_MR_VIRT_ADDR | OFI_MR_ALLOCATED | OFI_MR_PROV_KEY | OFI_MR_ENDPOINT;
  const Handlers saved = saveHandlers();
  const int result = getInfo(OFI_VERSION, NULL, NULL, 0, hints, list);
  restoreHandlers(&saved);
  freeInfo(hints);
  return result;
}

#define TRY(name, call)        \
  do {                         \
    e->step = name;            \
    const int result = (call); \
    if (result) return result; \
  } while (0)

static int openQueue(Endpoint* e, size_t size) {
  QueueAttributes attributes = {.size = size, .format = OFI_CQ_FORMAT_MSG, .wait = OFI_WAIT_FD};
  if (e->domain->domain->openQueue(e->domain, &attributes, &e->queue, NULL) == 0) {
    if (e->queue->common->control(e->queue, OFI_GETWAIT, &e->waitFd) != 0) e->waitFd = -1;
    return 0;
  }
  e->queue = NULL;
  attributes.wait = 0;
  return e->domain->domain->openQueue(e->domain, &attributes, &e->queue, NULL);
}

static int openEndpoint(Endpoint* e, Info* info, size_t queueSize) {
  VectorAttributes vector = {.type = info->domain->addressVector};
  e->waitFd = -1;
  TRY("fi_fabric", openFabric(info->fabric, &e->fabric, NULL));
  TRY("fi_domain", e->fabric->fabric->openDomain(e->fabric, info, &e->domain, NULL));
  TRY("fi_av_open", e->domain->domain->openVector(e->domain, &vector, &e->vector, NULL));
  TRY("fi_cq_open", openQueue(e, queueSize));
  TRY("fi_endpoint", e->domain->domain->openEndpoint(e->domain, info, &e->endpoint, NULL));
  TRY("fi_ep_bind", e->endpoint->common->bind(e->endpoint, e->vector, 0));
  TRY("fi_ep_bind", e->endpoint->common->bind(e->endpoint, e->queue, OFI_SEND | OFI_RECV));
  TRY("fi_enable", e->endpoint->common->control(e->endpoint, OFI_ENABLE, NULL));
  e->bindsMemory = (info->domain->registration & OFI_MR_ENDPOINT) != 0;
  return 0;
}

int ofiOpen(Endpoint* e, Info* info, size_t queueSize) {
  const Handlers saved = saveHandlers();
  const int result = openEndpoint(e, info, queueSize);
  restoreHandlers(&saved);
  return result;
}

static void closeObject(Object* object) {
  if (object) object->common->close(object);
}

/* The endpoint goes first, which ends the operations that use the registrations. */
void ofiClose(Endpoint* e, Object** registrations, size_t count) {
  closeObject(e->endpoint);
  for (size_t i = 0; i < count; i++) closeObject(registrations[i]);
  Object* objects[] = {e->queue, e->vector, e->domain, e->fabric};
  for (size_t i = 0; i < sizeof objects / sizeof *objects; i++) closeObject(objects[i]);
}

/* This asks for no remote access. rxm and efa add some by themselves. */
int ofiRegister(Endpoint* e, void* memory, size_t bytes, uint64_t key, Object** registration) {
  int result =
      e->domain->registration->add(e->domain, memory, bytes, OFI_SEND | OFI_RECV, 0, key, 0, registration, NULL);
  if (result || !e->bindsMemory) return result;
  Object* made = *registration;
  result = made->common->bind(made, e->endpoint, 0);
  if (!result) result = made->common->control(made, OFI_ENABLE, NULL);
  if (result) closeObject(made);
  return result;
}

int ofiName(Endpoint* e, void* name, size_t* length) { return e->endpoint->names->getName(e->endpoint, name, length); }

int ofiInsert(Endpoint* e, const void* name, uint64_t* address) {
  const int inserted = e->vector->vector->insert(e->vector, name, 1, address, 0, NULL);
  return inserted == 1 ? 0 : inserted < 0 ? inserted : -EADDRNOTAVAIL;
}

ssize_t ofiSend(Endpoint* e, Object* registration, uintptr_t data, size_t length, uint64_t to, uintptr_t context) {
  return e->endpoint->messages->send(e->endpoint, (void*)data, length, registration->descriptor, to, (void*)context);
}

ssize_t ofiReceive(Endpoint* e, Object* registration, uintptr_t data, size_t length, uintptr_t context) {
  return e->endpoint->messages->receive(e->endpoint, (void*)data, length, registration->descriptor, OFI_ANY_ADDRESS,
                                        (void*)context);
}

ssize_t ofiRead(Endpoint* e, Completion* completions, size_t count) {
  return e->queue->queue->read(e->queue, completions, count);
}

ssize_t ofiReadFailure(Endpoint* e, Failure* failure) {
  *failure = (Failure){0};
  return e->queue->queue->readFailure(e->queue, failure, 0);
}

int ofiMayWait(Endpoint* e) { return e->waitFd < 0 ? 0 : e->fabric->fabric->tryWait(e->fabric, &e->queue, 1); }
