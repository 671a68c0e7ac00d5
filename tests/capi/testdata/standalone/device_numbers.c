/* Checks that a worker of `goccl run --share-gpu` has three numbers for its one GPU, however it reaches CUDA.
 * With LIBRARY defined as a release of CUDA, this is instead a stand-in for its driver, its runtime and NVML, which
 * knows only device 0. */
#define _GNU_SOURCE
#include <assert.h>
#include <dlfcn.h>
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { invalidDevice = 101, workers = 3 };

typedef struct {
  int type, id, flags;
} Access;

#ifdef LIBRARY

static int check(int device) { return device == 0 ? 0 : invalidDevice; }

int cuDeviceGetCount(int* count) { return *count = 1, 0; }
int cuDeviceGet(int* handle, int device) { return *handle = 0, check(device); }
int cuMemCreate(uint64_t* handle, size_t size, const int* properties, uint64_t flags) { return check(properties[3]); }
int cuMemSetAccess(uint64_t address, size_t size, const Access* accesses, size_t count) {
  return check(accesses[0].id) ?: accesses[1].id == 2 ? 0 : 1;
}
int cuGetProcAddress_v2(const char* name, void** function, int version, uint64_t flags, int* status) {
  *function = strcmp(name, "cuMemCreate") == 0 ? (void*)cuMemCreate : (void*)cuGetProcAddress_v2;
  return 0;
}
int cudaGetDeviceCount(int* count) { return *count = 1, 0; }
int cudaSetDevice(int device) { return check(device); }
int cudaGetDevice(int* device) { return *device = 0, 0; }
int cudaDeviceGetAttribute(int* value, int attribute, int device) { return *value = attribute, check(device); }
int cudaPointerGetAttributes(int* attributes, const void* pointer) { return attributes[1] = pointer ? 0 : -2, 0; }
int cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* active) { return check(device); }
int cudaGetDeviceProperties(int* release, int device) { return *release = LIBRARY, check(device); }
#if LIBRARY == 12
int cudaGetDeviceProperties_v2(int* release, int device) { return *release = LIBRARY, check(device); }
#endif
int nvmlInit(void) { return 0; }
int nvmlInit_v2(void) { return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, long* handle) { return *handle = index, index < 8 ? 0 : 2; }
int nvmlDeviceGetHandleByUUID(const char* uuid, long* handle) { return *handle = 5, strcmp(uuid, "GPU-5") ? 6 : 0; }

#else

int cuDeviceGetCount(int*), cuDeviceGet(int*, int), cuMemSetAccess(uint64_t, size_t, const Access*, size_t);
int cudaGetDeviceCount(int*), cudaSetDevice(int), cudaGetDevice(int*), cudaDeviceGetAttribute(int*, int, int);

int cudaPointerGetAttributes(int*, const void*), cuDevicePrimaryCtxGetState(int, unsigned*, int*);

static void* startsAtDeviceZero(void* unused) {
  int device = -1;
  assert(cudaGetDevice(&device) == 0 && device == 0);
  return NULL;
}

static void linked(void) {
  int value = 0;
  assert(cudaGetDeviceCount(&value) == 0 && value == workers);
  assert(cuDeviceGetCount(&value) == 0 && value == 1);
  assert(cudaSetDevice(2) == 0 && cudaSetDevice(workers) == invalidDevice && cudaSetDevice(-1) == invalidDevice);
  assert(cudaGetDevice(&value) == 0 && value == 2);
  assert(cudaDeviceGetAttribute(&value, 2, 1) == 0 && value == 2);
  assert(cuDeviceGet(&value, 2) == 0 && cuDeviceGet(&value, workers) == invalidDevice);
  assert(cuDevicePrimaryCtxGetState(2, NULL, NULL) == 0);

  int attributes[2];
  assert(cudaPointerGetAttributes(attributes, &value) == 0 && attributes[1] == 2);
  assert(cudaPointerGetAttributes(attributes, NULL) == 0 && attributes[1] == -2);

  const Access gpuAndHostNode[] = {{.type = 1, .id = 2}, {.type = 3, .id = 2}};
  assert(cuMemSetAccess(0, 0, gpuAndHostNode, 2) == 0 && gpuAndHostNode[0].id == 2);

  pthread_t thread;
  assert(pthread_create(&thread, NULL, startsAtDeviceZero, NULL) == 0 && pthread_join(thread, NULL) == 0);
}

static void lookedUp(void) {
  void* library = dlopen("libcuda.so.1", RTLD_LAZY);
  int (*get)(int*, int) = dlsym(library, "cuDeviceGet"), handle;
  assert(get(&handle, 2) == 0);
  assert(!dlsym(library, "cudaInitDevice"));
  assert(!dlsym(library, "nvmlInit") && dlerror() && dlsym(library, "nvmlInit_v2"));

  /* The runtime asks the driver for the function with which it then finds the others. */
  int (*find)(const char*, void*, int, uint64_t, int*) = dlsym(library, "cuGetProcAddress_v2");
  int (*create)(uint64_t*, size_t, const int*, uint64_t);
  assert(find("cuGetProcAddress", &find, 13000, 0, NULL) == 0 && find("cuMemCreate", &create, 13000, 0, NULL) == 0);
  const int onDeviceTwo[8] = {1, 0, 1, 2};
  assert(create(NULL, 0, onDeviceTwo, 0) == 0);

  /* The next library after this program is the preloaded one. Counted from that one, it would be the stand-in. */
  assert(dlsym(RTLD_NEXT, "cuDeviceGet") == (void*)get);
}

/* A plug-in may bring a runtime of another release than the program's. */
static void inPlugIns(void) {
  void *older = dlopen("libcudart.so.12", RTLD_LAZY), *newer = dlopen("libcudart.so.13", RTLD_LAZY);
  int (*of12)(int*, int) = dlsym(older, "cudaGetDeviceProperties_v2");
  int (*of13)(int*, int) = dlsym(newer, "cudaGetDeviceProperties"), release;
  assert(of12(&release, 2) == 0 && release == 12);
  assert(of13(&release, 2) == 0 && release == 13);
}

/* The worker's GPU is NVML's number 5, which has the UUID GPU-5. */
static void throughNVML(void) {
  int (*byIndex)(unsigned, long*) = dlsym(dlopen("libnvidia-ml.so.1", RTLD_LAZY), "nvmlDeviceGetHandleByIndex_v2");
  long handle;
  int entries = 1;
  for (const char* comma = getenv("CUDA_VISIBLE_DEVICES"); (comma = strchr(comma, ',')); comma++, entries++) {
    assert(byIndex(atoi(comma + 1), &handle) == 0 && handle == 5);
  }
  assert(entries == workers);
  assert(byIndex(2, &handle) == 0 && handle == 2 && byIndex(8, &handle) != 0 && byIndex(-1, &handle) != 0);
}

int main(void) {
  linked();
  lookedUp();
  inPlugIns();
  throughNVML();
}

#endif
