/* libnccl.so.2: the names that goccl refuses. They are exported because a missing one would stop a client from loading,
 * or bind to NVIDIA's library and hand it our handles. They read no argument, so they declare none. */
#include "nccl_front.h"

static Status unsupported(const char* name) {
  return fail(gocclInvalidUsage, "%s is not supported by goccl " GOCCL_VERSION, name);
}

#define REFUSE(name) \
  NCCL_API(ncclResult_t, name, void) { return record(unsupported(#name)); }

/* For a function that cannot return an error. */
#define REFUSE_WITH(type, value, name) \
  NCCL_API(type, name, void) {         \
    record(unsupported(#name));        \
    return value;                      \
  }

static const NcclTeam emptyTeam;

/* It still closes the group, and runs nothing. */
NCCL_API(ncclResult_t, ncclGroupSimulateEnd, ncclSimInfo_t* info) {
  (void)info;
  ncclResult_t result = recordInGroup(unsupported("ncclGroupSimulateEnd"));
  pncclGroupEnd();
  return result;
}

REFUSE(ncclGetCftDeviceLeInfo)
REFUSE(ncclGetLsaMultimemDevicePointer)
REFUSE(ncclGetMultimemDeviceLeInfo)
REFUSE(ncclGetMultimemDevicePointer)
REFUSE(ncclGetPeerDeviceLeInfo)
REFUSE(ncclGinBarrierCreateRequirement)
REFUSE(ncclGinInboxA2ACreateRequirement)
REFUSE(ncclGinOutboxCreateRequirement)
REFUSE(ncclSetEncryption)

REFUSE_WITH(NcclTeam, emptyTeam, ncclTeamCft)
REFUSE_WITH(NcclTeam, emptyTeam, ncclTeamCftMultimem)
