#include "_cgo_export.h"

/* Go's runtime/cgo calls this when a thread that has been in Go exits, unless it is NULL. */
extern void (*x_crosscall2_ptr)(void (*)(void*), void*, int, size_t) __attribute__((weak));

static void abandon(void) {
  if (&x_crosscall2_ptr) x_crosscall2_ptr = NULL;
}

Bridge gocclBridge = {
    .version = BRIDGE_VERSION,
    .core =
        {
            .start = goStart,
            .abandon = abandon,
            .getUniqueId = goGetUniqueId,
            .commInit = goCommInit,
            .commRank = goCommRank,
            .commError = goCommError,
            .commAbort = goCommAbort,
            .commDestroy = goCommDestroy,
            .run = goRun,
            .startWork = goStartWork,
            .workWait = goWorkWait,
            .workJoin = goWorkJoin,
            .workSource = goWorkSource,
            .workFree = goWorkFree,
            .windowRegister = goWindowRegister,
            .windowDeregister = goWindowDeregister,
            .windowAddress = goWindowAddress,
            .windowPointer = goWindowPointer,
            .windowOnDevice = goWindowOnDevice,
            .memAlloc = goMemAlloc,
            .memFree = goMemFree,
            .commTeam = goCommTeam,
            .deviceCommCreate = goDeviceCommCreate,
            .deviceCommDestroy = goDeviceCommDestroy,
            .commFinalize = goCommFinalize,
            .ncclDevCommCreate = goNcclDevCommCreate,
            .commPause = goCommPause,
            .commMemory = goCommMemory,
            .checkpoint = goCheckpoint,
            .ncclWindowRegister = goNcclWindowRegister,
            .ncclInit = goNcclInit,
            .getUniqueIdAt = goGetUniqueIdAt,
            .initLimit = goInitLimit,
            .commSubgroup = goCommSubgroup,
            .commInitFromEnv = goCommInitFromEnv,
            .commSplit = goCommSplit,
            .commGrow = goCommGrow,
            .commShrink = goCommShrink,
            .commFailedRanks = goCommFailedRanks,
            .commRevoke = goCommRevoke,
            .ncclSplit = goNcclSplit,
            .ncclShrink = goNcclShrink,
            .ncclGrow = goNcclGrow,
            .ncclRevoke = goNcclRevoke,
            .ncclDevice = goNcclDevice,
            .ncclRegister = goNcclRegister,
            .ncclDeregister = goNcclDeregister,
            .ncclSettings = goNcclSettings,
            .ncclCall = goNcclCall,
            .ncclEnd = goNcclEnd,
            .ncclGroupEnd = goNcclGroupEnd,
            .ncclOpCreate = goNcclOpCreate,
            .ncclOpDestroy = goNcclOpDestroy,
        },
    .lock = PTHREAD_MUTEX_INITIALIZER,
};
