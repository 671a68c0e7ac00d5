/* libnccl.so.2: the parameter functions, over goccl's settings. A handle is a setting's place in their list, from 1. */
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "nccl_front.h"

/* Memory that the functions below have returned to a thread. It stays valid until that thread's next call of the
 * same kind. */
enum { keptString, keptParameter, keptNames, keptTable, keptKinds };
static pthread_key_t kept[keptKinds];

__attribute__((constructor)) static void makeKeys(void) {
  for (int kind = 0; kind < keptKinds; kind++) pthread_key_create(&kept[kind], free);
}

static void keep(int kind, void* memory) {
  free(pthread_getspecific(kept[kind]));
  pthread_setspecific(kept[kind], memory);
}

static char* after(char* text) { return text + strlen(text) + 1; }

typedef struct {
  char *list, *name, *value; /* The caller frees list, whatever the result. */
  uintptr_t place;
} Found;

/* Looks for a key or, if that is NULL, a handle. */
static Status find(Found* found, const char* key, ncclParamHandle_t handle) {
  *found = (Found){.place = 1};
  Status status = WITH_CORE(ncclSettings(&found->list));
  if (status) return status;
  for (found->name = found->list; *found->name; found->name = after(found->value), found->place++) {
    found->value = after(found->name);
    if (key ? strcmp(key, found->name) == 0 : found->place == (uintptr_t)handle) return 0;
  }
  if (key) return fail(gocclInvalidArgument, "goccl has no setting named \"%s\"", key);
  return fail(gocclInvalidArgument, "%p is not a parameter's handle", (void*)handle);
}

NCCL_API(ncclResult_t, ncclParamBind, ncclParamHandle_t* handle, const char* key) {
  if (!handle || !key) return record(isNull(key ? "the pointer for the handle" : "the key"));
  Found found;
  Status status = find(&found, key, NULL);
  *handle = status ? NULL : (ncclParamHandle_t)found.place;
  free(found.list);
  return record(status);
}

static Status number(ncclParamHandle_t handle, void* out, intmax_t least, intmax_t most, intmax_t* value) {
  if (!out) return isNull("the pointer for the value");
  Found found;
  Status status = find(&found, NULL, handle);
  if (!status) {
    char* end;
    errno = 0;
    *value = strtoimax(found.value, &end, 10);
    if (errno || end == found.value || *end || *value < least || *value > most) {
      status = fail(gocclInvalidArgument, "%s=\"%s\" is not a whole number from %jd to %jd", found.name, found.value,
                    least, most);
    }
  }
  free(found.list);
  return status;
}

#define GETTER(suffix, Type, least, most)                                             \
  NCCL_API(ncclResult_t, ncclParamGet##suffix, ncclParamHandle_t handle, Type* out) { \
    intmax_t value = 0;                                                               \
    Status status = number(handle, out, least, most, &value);                         \
    if (!status) *out = (Type)value;                                                  \
    return record(status);                                                            \
  }

GETTER(I8, int8_t, INT8_MIN, INT8_MAX)
GETTER(I16, int16_t, INT16_MIN, INT16_MAX)
GETTER(I32, int32_t, INT32_MIN, INT32_MAX)
GETTER(I64, int64_t, INT64_MIN, INT64_MAX)
GETTER(U8, uint8_t, 0, UINT8_MAX)
GETTER(U16, uint16_t, 0, UINT16_MAX)
GETTER(U32, uint32_t, 0, UINT32_MAX)
GETTER(U64, uint64_t, 0, INT64_MAX)

static Status text(int kind, const char* key, ncclParamHandle_t handle, const char** value) {
  if (!value) return isNull("the pointer for the value");
  Found found;
  Status status = find(&found, key, handle);
  *value = status ? NULL : found.value;
  keep(kind, found.list);
  return status;
}

NCCL_API(ncclResult_t, ncclParamGetStr, ncclParamHandle_t handle, const char** value) {
  return record(text(keptString, NULL, handle, value));
}

NCCL_API(ncclResult_t, ncclParamGetParameter, const char* key, const char** value, int* length) {
  if (!key || !length) return record(isNull(key ? "the pointer for the length" : "the key"));
  Status status = text(keptParameter, key, NULL, value);
  *length = status ? 0 : (int)strlen(*value);
  return record(status);
}

NCCL_API(ncclResult_t, ncclParamGet, ncclParamHandle_t handle, void* out, int room, int* length) {
  if (!out || !length) return record(isNull(out ? "the pointer for the length" : "the buffer"));
  Found found;
  Status status = find(&found, NULL, handle);
  *length = status ? 0 : (int)strlen(found.value) + 1;
  if (!status && *length > room) status = fail(gocclInvalidArgument, "%s needs %d bytes", found.name, *length);
  if (!status) memcpy(out, found.value, *length);
  free(found.list);
  return record(status);
}

NCCL_API(ncclResult_t, ncclParamGetAllParameterKeys, const char*** keys, int* count) {
  if (!keys || !count) return record(isNull(keys ? "the pointer for the count" : "the pointer for the keys"));
  char* list = NULL;
  Status status = WITH_CORE(ncclSettings(&list));
  if (status) return record(status);
  keep(keptNames, list);
  *count = 0;
  for (char* name = list; *name; name = after(after(name))) ++*count;
  *keys = calloc(*count, sizeof **keys);
  keep(keptTable, *keys);
  if (!*keys) return record(OUT_OF_MEMORY);
  for (int i = 0; i < *count; i++, list = after(after(list))) (*keys)[i] = list;
  return ncclSuccess;
}

NCCL_API(void, ncclParamDumpAll, void) {
  char* list = NULL;
  const ncclResult_t result = record(WITH_CORE(ncclSettings(&list)));
  if (result != ncclSuccess) return;
  for (char* name = list; *name; name = after(after(name))) printf("%s=%s\n", name, after(name));
  free(list);
}
