// A fake NVML. It includes NVIDIA's header, so its signatures, structures and constants are the real ones.
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "nvml.h"

// GPU n has a UUID that starts with the byte n, and lies on bus 0xa0 + n of domain 1.
enum { onSwitch = 1, hiddenSwitch, bridged, plain, partitioned, lost, hung, secretMode, mostLinks, gpus };
static const char uuidFormat[] = "GPU-%02x000000-0000-0000-0000-000000000000";
static const char instanceUuid[] = "MIG-f1000000-0000-0000-0000-000000000000";

static atomic_int users;

// Each call that changes the count of users leaves a letter in the file that FAKE_NVML_LOG names.
static void note(char letter) {
  FILE* log = fopen(getenv("FAKE_NVML_LOG"), "a");
  fputc(letter, log);
  fclose(log);
}

nvmlReturn_t nvmlInit_v2(void) {
#ifdef NO_DRIVER
  return NVML_ERROR_DRIVER_NOT_LOADED;
#endif
  users++;
  note('I');
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlShutdown(void) {
  users--;
  note('S');
  return NVML_SUCCESS;
}

static int numberOf(nvmlDevice_t device) { return (int)(size_t)device.handle; }

static nvmlReturn_t find(const char* format, int first, const char* name, nvmlDevice_t* device) {
  if (users <= 0) return NVML_ERROR_UNINITIALIZED;
  for (size_t n = 1; n < gpus; n++) {
    char own[NVML_DEVICE_UUID_V2_BUFFER_SIZE];
    snprintf(own, sizeof own, format, first + (int)n);
    if (strcmp(own, name) != 0) continue;
    while (n == hung) pause();
    device->handle = (void*)n;
    return NVML_SUCCESS;
  }
  return NVML_ERROR_NOT_FOUND;
}

nvmlReturn_t nvmlDeviceGetHandleByUUID(const char* uuid, nvmlDevice_t* device) {
  if (strcmp(uuid, instanceUuid) != 0) return find(uuidFormat, 0, uuid, device);
  device->handle = (void*)gpus;
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetHandleByPciBusId_v2(const char* busId, nvmlDevice_t* device) {
  return find("0001:%02x:00.0", 0xa0, busId, device);
}

nvmlReturn_t nvmlDeviceGetMigMode(nvmlDevice_t device, unsigned* current, unsigned* pending) {
  if (numberOf(device) == bridged || numberOf(device) == plain) return NVML_ERROR_NOT_SUPPORTED;
  if (numberOf(device) == secretMode) return NVML_ERROR_NO_PERMISSION;
  *current = numberOf(device) == partitioned ? NVML_DEVICE_MIG_ENABLE : NVML_DEVICE_MIG_DISABLE;
  *pending = numberOf(device) == onSwitch ? NVML_DEVICE_MIG_ENABLE : NVML_DEVICE_MIG_DISABLE;
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetNvLinkState(nvmlDevice_t device, unsigned link, nvmlEnableState_t* active) {
  if (numberOf(device) == plain) return link < 18 ? NVML_ERROR_NOT_SUPPORTED : NVML_ERROR_INVALID_ARGUMENT;
  if (numberOf(device) == lost) return NVML_ERROR_GPU_IS_LOST;
  if (link >= (numberOf(device) == mostLinks ? NVML_NVLINK_MAX_LINKS : 12)) return NVML_ERROR_INVALID_ARGUMENT;
  *active = numberOf(device) == bridged && link >= 5 ? NVML_FEATURE_DISABLED : NVML_FEATURE_ENABLED;
  return NVML_SUCCESS;
}

// The bridged GPU has four links to a GPU that this process cannot open, and a fifth to a GPU that has no address.
nvmlReturn_t nvmlDeviceGetNvLinkRemotePciInfo_v2(nvmlDevice_t device, unsigned link, nvmlPciInfo_t* pci) {
  if (numberOf(device) == onSwitch) {
    *pci = (nvmlPciInfo_t){.bus = 0xc0 + link % 2};
  } else if (numberOf(device) == bridged && link != 4) {
    *pci = (nvmlPciInfo_t){.domain = 2, .bus = 0x3b, .device = 4};
  } else {
    return NVML_ERROR_NOT_SUPPORTED;
  }
  return NVML_SUCCESS;
}

#ifndef OLD_DRIVER
nvmlReturn_t nvmlDeviceGetNvLinkRemoteDeviceType(nvmlDevice_t device, unsigned link, nvmlIntNvLinkDeviceType_t* type) {
  (void)link;
  if (numberOf(device) == hiddenSwitch) return NVML_ERROR_NOT_SUPPORTED;
  *type = numberOf(device) == bridged ? NVML_NVLINK_DEVICE_TYPE_GPU : NVML_NVLINK_DEVICE_TYPE_SWITCH;
  return NVML_SUCCESS;
}
#endif
