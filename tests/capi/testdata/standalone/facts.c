/* Prints the constants and layouts of whichever nccl.h it is built with. */
#include <stddef.h>
#include <stdio.h>

#include "nccl.h"

#define VALUE(name) printf("%s %lld\n", #name, (long long)(name))
#define FIELD(name) printf("%s at %zu, %zu bytes\n", #name, offsetof(ncclConfig_t, name), sizeof config.name)

int main(void) {
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  FIELD(size), FIELD(magic), FIELD(version), FIELD(blocking), FIELD(cgaClusterSize), FIELD(minCTAs), FIELD(maxCTAs);
  FIELD(netName), FIELD(splitShare), FIELD(trafficClass), FIELD(commName), FIELD(CTAPolicy), FIELD(nvlsHostMode);
  ncclSimInfo_t simulation = NCCL_SIM_INFO_INITIALIZER;
  VALUE(simulation.size), VALUE(simulation.magic), VALUE(simulation.estimatedTime), VALUE(NCCL_CTA_POLICY_ZERO);
  VALUE(config.size), VALUE(config.nvlsHostMode);
  VALUE(config.magic), VALUE(config.blocking), VALUE(config.maxCTAs), VALUE(config.trafficClass),
      VALUE(config.commName);
  VALUE(NCCL_VERSION(2, 8, 4)), VALUE(NCCL_VERSION(2, 9, 6)), VALUE(NCCL_VERSION(3, 0, 1));
  VALUE(NCCL_VERSION(NCCL_MAJOR, NCCL_MINOR, NCCL_PATCH) - NCCL_VERSION_CODE), VALUE(NCCL_CONFIG_UNDEF_INT);
  VALUE(sizeof(ncclUniqueId)), VALUE(_Alignof(ncclUniqueId)), VALUE(sizeof(ncclComm_t)), VALUE(sizeof(ncclRedOp_t));
  VALUE(ncclSuccess), VALUE(ncclUnhandledCudaError), VALUE(ncclSystemError), VALUE(ncclInternalError);
  VALUE(ncclInvalidArgument), VALUE(ncclInvalidUsage), VALUE(ncclRemoteError), VALUE(ncclInProgress);
  VALUE(ncclTimeout), VALUE(ncclNumResults), VALUE(ncclScalarDevice), VALUE(ncclScalarHostImmediate);
  VALUE(ncclSum), VALUE(ncclProd), VALUE(ncclMax), VALUE(ncclMin), VALUE(ncclAvg), VALUE(ncclNumOps),
      VALUE(ncclMaxRedOp);
  VALUE(ncclInt8), VALUE(ncclUint8), VALUE(ncclInt32), VALUE(ncclUint32), VALUE(ncclInt64), VALUE(ncclUint64);
  VALUE(ncclFloat16), VALUE(ncclFloat32), VALUE(ncclFloat64), VALUE(ncclBfloat16), VALUE(ncclFloat8e4m3);
  VALUE(ncclFloat8e5m2), VALUE(ncclNumTypes), VALUE(ncclChar), VALUE(ncclInt), VALUE(ncclHalf), VALUE(ncclFloat);
  VALUE(ncclDouble);
#define COLL_FIELD(name) VALUE(offsetof(ncclCollConfig_t, name))
  ncclCollConfig_t options = NCCL_COLLCONFIG_INITIALIZER;
  COLL_FIELD(algSelection), COLL_FIELD(forceAlgSelection), COLL_FIELD(CTAPolicy), COLL_FIELD(launchCompletionEvent);
  VALUE(options.size), VALUE(options.magic), VALUE(options.forceAlgSelection), VALUE(options.maxCTAs);
  VALUE(NCCL_SPLIT_NOCOLOR), VALUE(NCCL_SHRINK_DEFAULT), VALUE(NCCL_SHRINK_ABORT), VALUE(NCCL_REVOKE_DEFAULT);
  VALUE(NCCL_SUSPEND_MEM), VALUE(ncclStatGpuMemSuspend), VALUE(ncclStatGpuMemSuspended), VALUE(ncclStatGpuMemPersist);
  VALUE(ncclStatGpuMemTotal), VALUE(NCCL_WIN_COLL_SYMMETRIC), VALUE(NCCL_WIN_STRICT_ORDERING);
#define WAIT_FIELD(name) VALUE(offsetof(ncclWaitSignalDesc_t, name))
  WAIT_FIELD(opCnt), WAIT_FIELD(peer), WAIT_FIELD(sigIdx), WAIT_FIELD(ctx), VALUE(sizeof(ncclWaitSignalDesc_t));
  return 0;
}
