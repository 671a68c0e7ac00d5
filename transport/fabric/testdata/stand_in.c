/* Stands in for libfabric with an EFA adapter, and prints what goccl asks of it. Its provider takes over a signal,
 * fails to open a domain, and then never closes. */
#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "../abi.h"

static void onSignal(int number) { (void)number; }

static int openDomain(Object* fabric, Info* info, Object** domain, void* context) {
  dprintf(1, "remote %d, local %d\n", !!(info->caps & OFI_REMOTE_COMM), !!(info->caps & OFI_LOCAL_COMM));
  signal(SIGTERM, onSignal);
  return -EIO;
}

static int neverClose(Object* fabric) {
  struct sigaction action;
  sigaction(SIGTERM, NULL, &action);
  dprintf(1, "has the signal %d\n", action.sa_handler == onSignal);
  for (;;) pause();
}

static SendAttributes send;
static EndpointAttributes endpoint = {.largestMessage = 1 << 30};
static DomainAttributes domain = {.name = "rdmap0-rdm"};
static FabricAttributes provider = {.provider = "efa"};
static Info hints = {.send = &send, .endpoint = &endpoint, .domain = &domain};
static Info offer = {
    .caps = OFI_MSG | OFI_LOCAL_COMM | OFI_REMOTE_COMM, .endpoint = &endpoint, .domain = &domain, .fabric = &provider};
static CommonCalls common = {.close = neverClose};
static FabricCalls calls = {.openDomain = openDomain};
static Object fabric = {.common = &common, .fabric = &calls};

int fi_getinfo(uint32_t version, const char* node, const char* service, uint64_t flags, Info* asked, Info** list) {
  static const char* names[] = {"FI_UNIVERSE_SIZE", "FI_EFA_FORK_SAFE", "FI_VERBS_DGRAM_USE_NAME_SERVER",
                                "FI_OFI_RXM_SAR_LIMIT"};
  dprintf(1, "settings");
  for (int i = 0; i < 4; i++) dprintf(1, " %s", getenv(names[i]) ? getenv(names[i]) : "unset");
  dprintf(1, "\n");
  *list = &offer;
  return 0;
}

int fi_fabric(FabricAttributes* attributes, Object** opened, void* context) {
  *opened = &fabric;
  return 0;
}

Info* fi_dupinfo(const Info* info) { return &hints; }
void fi_freeinfo(Info* info) {}
const char* fi_strerror(int error) { return "no adapter"; }
