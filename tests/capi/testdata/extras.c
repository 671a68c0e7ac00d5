/* Memory, registration, per-call options and parameters. */
#include "harness.h"

static void allocate(void) {
  ncclComm_t comm = joinNccl(), other = joinNccl();
  int *data, device = -1;
  void* registration;
  OK(ncclCommCuDevice(comm, &device));
  EQUAL(device, 0);
  OK(ncclMemAlloc((void**)&data, 1 << 20));
  OK(ncclCommRegister(comm, data, 1 << 20, &registration));
  data[7] = rank + 1;
  OK(ncclAllReduce(data, data, 1 << 18, ncclInt32, ncclSum, comm, NULL));
  EQUAL(data[7], 3);
  FAILS(ncclCommDeregister(other, registration), ncclInvalidUsage, "no such registration");
  hostBarrier();
  OK(ncclCommRevoke(comm, 0)); /* torch deregisters from a failed communicator. */
  OK(ncclCommDeregister(comm, registration));
  FAILS(ncclCommDeregister(comm, registration), ncclInvalidUsage, "no such registration");
  OK(ncclCommDeregister(comm, NULL));
  OK(ncclMemFree(data));
  OK(ncclMemFree(NULL));
  FAILS(ncclMemFree(&device), ncclInvalidArgument, "ncclMemAlloc");
}

SCENARIO(memoryAndRegistration) { runRanks(2, allocate); }

static void configure(void) {
  ncclComm_t comm = joinNccl();
  ncclCollConfig_t config = NCCL_COLLCONFIG_INITIALIZER;
  config.maxCTAs = 4;
  int in[2] = {1 + rank, 10 + rank}, out[8][2] = {{0}};
  OK(ncclGroupStart());
  OK(ncclAllReduceConfig(in, out[0], 2, ncclInt32, ncclSum, comm, NULL, &config));
  OK(ncclReduceConfig(in, out[1], 2, ncclInt32, ncclMax, 0, comm, NULL, &config));
  OK(ncclReduceScatterConfig(in, out[2], 1, ncclInt32, ncclProd, comm, NULL, NULL));
  OK(ncclBroadcastConfig(in, out[3], 2, ncclInt32, 1, comm, NULL, &config));
  OK(ncclAllGatherConfig(in, out[4], 1, ncclInt32, comm, NULL, &config));
  OK(ncclAlltoAllConfig(in, out[5], 1, ncclInt32, comm, NULL, &config));
  OK(ncclGatherConfig(in + 1, out[6], 1, ncclInt32, 1, comm, NULL, &config));
  OK(ncclScatterConfig(in, out[7], 1, ncclInt32, 0, comm, NULL, &config));
  OK(ncclGroupEnd());
  const int want[2][8][2] = {{{3, 21}, {2, 11}, {2}, {2, 11}, {1, 2}, {1, 2}, {0}, {1}},
                             {{3, 21}, {0}, {110}, {2, 11}, {1, 2}, {10, 11}, {10, 11}, {10}}};
  CHECK(memcmp(out, want[rank], sizeof out) == 0);

  config.algSelection = "NVLS";
  FAILS(ncclAllReduceConfig(in, in, 2, ncclInt32, ncclSum, comm, NULL, &config), ncclInvalidArgument, "NCCL_ALGO");
  config.forceAlgSelection = 0;
  OK(ncclAllReduceConfig(in, in, 2, ncclInt32, ncclSum, comm, NULL, &config));
  config.magic = 0;
  FAILS(ncclAllReduceConfig(in, in, 2, ncclInt32, ncclSum, comm, NULL, &config), ncclInvalidArgument, "INITIALIZER");
}

SCENARIO(collectivesWithAConfig) { runRanks(2, configure); }

SCENARIO(parameters) {
  setenv("GOCCL_TLS", "on", 1);
  setenv("NCCL_ALGO", "Ring", 1);
  setenv("GOCCL_TOKEN", "hush", 1);
  ncclParamHandle_t timeout, tls, algo;
  OK(ncclParamBind(&timeout, "GOCCL_INIT_TIMEOUT"));
  OK(ncclParamBind(&tls, "GOCCL_TLS"));
  OK(ncclParamBind(&algo, "NCCL_ALGO"));
  FAILS(ncclParamBind(&(ncclParamHandle_t){0}, "GOCCL_TOKEN"), ncclInvalidArgument, "no setting");

  int16_t seconds;
  uint8_t small;
  OK(ncclParamGetI16(timeout, &seconds));
  OK(ncclParamGetU8(tls, &small));
  EQUAL(seconds + small, 301);
  FAILS(ncclParamGetU8(timeout, &small), ncclInvalidArgument, "from 0 to 255");
  FAILS(ncclParamGetU8(algo, &small), ncclInvalidArgument, "Ring");
  FAILS(ncclParamGetU8(NULL, &small), ncclInvalidArgument, "handle");

  const char *text, *value, **keys;
  char copy[5];
  int length, count, found = 0;
  OK(ncclParamGetStr(algo, &text));
  OK(ncclParamGetParameter("NCCL_DEBUG", &value, &length));
  CHECK(strcmp(text, "Ring") == 0 && strcmp(value, "WARN") == 0 && length == 4);
  FAILS(ncclParamGet(algo, copy, 4, &length), ncclInvalidArgument, "5 bytes");
  OK(ncclParamGet(algo, copy, 5, &length));
  CHECK(strcmp(copy, "Ring") == 0);
  OK(ncclParamGetAllParameterKeys(&keys, &count));
  for (int i = 0; i < count; i++) found += strcmp(keys[i], "NCCL_SOCKET_IFNAME") == 0;
  EQUAL(found, 1);
}
