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
    s->step = name;            \
    const int result = (call); \
    if (result) return result; \
  } while (0)

static int openQueue(Station* s, size_t size) {
  QueueAttributes attributes = {.size = size, .format = OFI_CQ_FORMAT_MSG, .wait = OFI_WAIT_FD};
  if (s->domain->domain->openQueue(s->domain, &attributes, &s->queue, NULL) == 0) {
    if (s->queue->common->control(s->queue, OFI_GETWAIT, &s->waitFd) != 0) s->waitFd = -1;
    return 0;
  }
  s->queue = NULL;
  attributes.wait = 0;
  return s->domain->domain->openQueue(s->domain, &attributes, &s->queue, NULL);
}

int ofiOpen(Station* s, Info* info, size_t queueSize, void* memory, size_t bytes) {
  VectorAttributes vector = {.type = info->domain->addressVector};
  s->waitFd = -1;
  TRY("fi_fabric", openFabric(info->fabric, &s->fabric, NULL));
  TRY("fi_domain", s->fabric->fabric->openDomain(s->fabric, info, &s->domain, NULL));
  TRY("fi_av_open", s->domain->domain->openVector(s->domain, &vector, &s->vector, NULL));
  TRY("fi_cq_open", openQueue(s, queueSize));
  TRY("fi_endpoint", s->domain->domain->openEndpoint(s->domain, info, &s->endpoint, NULL));
  TRY("fi_ep_bind", s->endpoint->common->bind(s->endpoint, s->vector, 0));
  TRY("fi_ep_bind", s->endpoint->common->bind(s->endpoint, s->queue, OFI_SEND | OFI_RECV));
  TRY("fi_enable", s->endpoint->common->control(s->endpoint, OFI_ENABLE, NULL));
  /* No remote access is granted: peers can only send messages. */
  TRY("fi_mr_reg",
      s->domain->registration->add(s->domain, memory, bytes, OFI_SEND | OFI_RECV, 0, 1, 0, &s->registration, NULL));
  if (info->domain->registration & OFI_MR_ENDPOINT) {
    TRY("fi_mr_bind", s->registration->common->bind(s->registration, s->endpoint, 0));
    TRY("fi_mr_enable", s->registration->common->control(s->registration, OFI_ENABLE, NULL));
  }
  s->descriptor = s->registration->descriptor;
  return 0;
}

/* The endpoint goes first, which ends the operations that use the registration. */
void ofiClose(Station* s) {
  Object* objects[] = {s->endpoint, s->registration, s->queue, s->vector, s->domain, s->fabric};
  for (size_t i = 0; i < sizeof objects / sizeof *objects; i++) {
    if (objects[i]) objects[i]->common->close(objects[i]);
  }
}

int ofiName(Station* s, void* name, size_t* length) { return s->endpoint->names->getName(s->endpoint, name, length); }

int ofiInsert(Station* s, const void* name, uint64_t* address) {
  const int inserted = s->vector->vector->insert(s->vector, name, 1, address, 0, NULL);
  return inserted == 1 ? 0 : inserted < 0 ? inserted : -EADDRNOTAVAIL;
}

ssize_t ofiSend(Station* s, uintptr_t data, size_t length, uint64_t to, uintptr_t context) {
  return s->endpoint->messages->send(s->endpoint, (void*)data, length, s->descriptor, to, (void*)context);
}

ssize_t ofiReceive(Station* s, uintptr_t data, size_t length, uintptr_t context) {
  return s->endpoint->messages->receive(s->endpoint, (void*)data, length, s->descriptor, OFI_ANY_ADDRESS,
                                        (void*)context);
}

ssize_t ofiRead(Station* s, Completion* completions, size_t count) {
  return s->queue->queue->read(s->queue, completions, count);
}

ssize_t ofiReadFailure(Station* s, Failure* failure) {
  *failure = (Failure){0};
  return s->queue->queue->readFailure(s->queue, failure, 0);
}

int ofiMayWait(Station* s) { return s->waitFd < 0 ? 0 : s->fabric->fabric->tryWait(s->fabric, &s->queue, 1); }
