/* libnccl.so.2: results, messages and the version. None of it loads the core. */
#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "nccl_front.h"

/* One for the process, as in NCCL: clients ask on another thread than the one that failed. The last byte stays 0. */
static char lastError[1 << 16];

ncclResult_t record(Status status) {
  if (status == 0) return ncclSuccess;
  static atomic_flag writing = ATOMIC_FLAG_INIT;
  gocclResult code = codeOf(status);
  if (code != gocclInProgress) {
    /* If two threads fail at once, either message may count as the last, so the second thread does not wait. */
    const bool busy = atomic_flag_test_and_set(&writing);
    if (!busy) {
      strncpy(lastError, messageOf(status), sizeof lastError - 1);
      atomic_flag_clear(&writing);
    }
  }
  freeStatus(status);
  switch (code) {
    case gocclMismatch:
      return ncclInvalidUsage;
    case gocclTimeout: /* Clients built before ncclTimeout throw on it. */
    case gocclAborted:
      return ncclRemoteError;
    default:
      return (ncclResult_t)code;
  }
}

NCCL_API(const char*, ncclGetLastError, ncclComm_t comm) {
  (void)comm;
  return lastError;
}

NCCL_API(const char*, ncclGetErrorString, ncclResult_t result) {
#define ASK " (ncclGetLastError has the cause)"
  static const char* const strings[ncclNumResults] = {
      [ncclSuccess] = "no error",
      [ncclUnhandledCudaError] = "CUDA error" ASK,
      [ncclSystemError] = "system error" ASK,
      [ncclInternalError] = "internal error in goccl" ASK,
      [ncclInvalidArgument] = "invalid argument" ASK,
      [ncclInvalidUsage] = "invalid usage" ASK,
      [ncclRemoteError] = "a rank was lost, was late or aborted" ASK,
      [ncclInProgress] = "in progress",
      [ncclTimeout] = "timed out",
  };
  return (unsigned)result < ncclNumResults ? strings[result] : "unknown result code";
}

/* Reads 22809 or 2.28.9, in any spaces and quotes. Returns 0 for nothing, and -1 for anything else. */
static int parseVersion(const char* text) {
  static const char padding[] = " \t\r\n\"'";
  int parts[3] = {0}, count = 0;
  text += strspn(text, padding);
  if (*text == '\0') return 0;
  for (;;) {
    if (!isdigit((unsigned char)*text)) return -1;
    char* end;
    long part = strtol(text, &end, 10);
    if (part > 99999) return -1;
    parts[count++] = (int)part;
    text = end;
    if (count == 3 || *text != '.') break;
    text++;
  }
  if (text[strspn(text, padding)] != '\0') return -1;
  if (count == 1) return parts[0] >= 1000 ? parts[0] : -1;
  if (parts[0] < 1 || parts[0] > 9 || parts[1] > 99 || parts[2] > 99) return -1;
  return NCCL_VERSION(parts[0], parts[1], parts[2]);
}

NCCL_API(ncclResult_t, ncclGetVersion, int* version) {
  if (!version) return record(fail(gocclInvalidArgument, "the pointer for the version is NULL"));
  const char* text = getenv("GOCCL_NCCL_VERSION");
  int chosen = text ? parseVersion(text) : 0;
  *version = chosen > 0 ? chosen : NCCL_VERSION_CODE; /* Many callers ignore the result. */
  if (chosen >= 0) return ncclSuccess;
  return record(
      fail(gocclInvalidArgument, "GOCCL_NCCL_VERSION=\"%s\": expected a version such as 22809 or 2.28.9", text));
}

/* Settings are read afresh for each communicator, so there is nothing to reset. */
NCCL_API(void, ncclResetDebugInit, void) {}
NCCL_API(void, ncclResetDebugInitInternal, void) {}
