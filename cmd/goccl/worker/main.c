/* Serves the commands of `goccl bench`, which ../internal/bench/worker.go describes. Between commands the process
 * sleeps in read. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <signal.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <time.h>
#include <unistd.h>

#include "worker.h"

enum { kLine = 64, kPage = 4096, kWindow = 256 << 10, kShown = 8 };

/* A region of the arena that holds a repeating tile. */
typedef struct Fill {
  size_t offset, bytes, tile_bytes;
  struct Fill* next;
  char tile[];
} Fill;

static int coordinator;
static char* fields; /* What is left of the command. */
static const Library* library;
static Call call, barrier;
static bool with_work;
static char* arena;
static size_t arena_bytes, used_bytes;
static Fill *fills, **last_fill = &fills;

static void vreply(const char* status, const char* format, va_list args) {
  char text[4096];
  vsnprintf(text, sizeof text, format, args);
  for (char* c = text; *c; c++) {
    if (*c == '\n') *c = ' ';
  }
  dprintf(coordinator, "%s\t%s\n", status, text);
}

__attribute__((format(printf, 1, 2))) static void reply(const char* format, ...) {
  va_list args;
  va_start(args, format);
  vreply("ok", format, args);
  va_end(args);
}

static void done(void) { reply("%s", ""); }

void fail(const char* format, ...) {
  va_list args;
  va_start(args, format);
  vreply("error", format, args);
  va_end(args);
  _exit(1);
}

void* open_library(const char* path, int flags) {
  void* handle = dlopen(path, RTLD_LAZY | flags);
  if (!handle) fail("%s", dlerror());
  return handle;
}

void* need_symbol(void* handle, const char* name) {
  void* symbol = dlsym(handle, name);
  if (!symbol) fail("%s", dlerror());
  return symbol;
}

void to_hex(char* text, const char* data, size_t bytes) {
  for (size_t i = 0; i < 2 * bytes; i++) text[i] = "0123456789abcdef"[data[i / 2] >> (i % 2 ? 0 : 4) & 15];
  text[2 * bytes] = 0;
}

static int digit(char c) { return c <= '9' ? c - '0' : c - 'a' + 10; }

void from_hex(char* data, const char* text, size_t bytes) {
  if (strlen(text) != 2 * bytes) fail("expected %zu bytes in hexadecimal", bytes);
  for (size_t i = 0; i < bytes; i++) data[i] = (char)(digit(text[2 * i]) << 4 | digit(text[2 * i + 1]));
}

static char* host_allocate(size_t bytes) {
  void* data;
  if (posix_memalign(&data, kPage, bytes)) fail("cannot allocate %zu bytes", bytes);
  return data;
}

static void host_release(char* data) { free(data); }
static void host_copy(char* to, const char* from, size_t bytes) { memcpy(to, from, bytes); }
static void nothing(void) {}

/* Writes to every cache line of the buffers. Other cores' caches could otherwise still hold the last call's data. */
static void host_work(void) {
  for (volatile char* at = arena; at < arena + used_bytes; at += kLine) *at = *at;
}

static Memory memory = {host_allocate, host_release, host_copy, host_copy, host_copy, host_work, nothing, NULL};

static size_t min(size_t a, size_t b) { return a < b ? a : b; }

static const char* word(void) {
  if (!fields) fail("a command is too short");
  return strsep(&fields, "\t");
}

static size_t number(void) { return strtoull(word(), NULL, 10); }

/* Returns the position of the next word among the names, which end with NULL. */
static int choice(const char* const* names) {
  const char* name = word();
  for (int i = 0; names[i]; i++) {
    if (strcmp(names[i], name) == 0) return i;
  }
  fail("unknown word %s", name);
}

static Fill* read_fill(void) {
  size_t offset = number();
  size_t bytes = number();
  const char* text = word();
  size_t tile_bytes = strlen(text) / 2;
  if (offset + bytes > arena_bytes || tile_bytes == 0 || tile_bytes > min(bytes, kWindow)) fail("a tile does not fit");
  Fill* fill = (Fill*)host_allocate(sizeof *fill + tile_bytes);
  *fill = (Fill){offset, bytes, tile_bytes, NULL};
  from_hex(fill->tile, text, tile_bytes);
  return fill;
}

static void on_env(void) {
  const char* name = word();
  if (fields) {
    setenv(name, word(), 1);
  } else {
    unsetenv(name);
  }
  done();
}

static void on_cuda(void) {
  int rank = (int)number(), gpus;
  char name[256];
  memory = cuda_memory(rank, &gpus, name, sizeof name);
  reply("%d\t%s", gpus, name);
}

static void on_work(void) {
  with_work = true;
  done();
}

static void on_load(void) {
  static const Library* const libraries[] = {&nccl_library, &mpich_library, &openmpi_library};
  library = libraries[choice((const char*[]){"nccl", "mpich", "openmpi", NULL})];
  reply("%s", library->load(word()));
}

static void on_token(void) { reply("%s", nccl_new_token()); }

static void on_join(void) {
  word(); /* This worker holds one library, and needs no name for it. */
  int rank = (int)number();
  int size = (int)number();
  rank = library->join(rank, size, word());
  char* cell = memory.allocate(sizeof(float));
  memory.write(cell, (const char*)&(float){0}, sizeof(float));
  barrier = (Call){kAllReduce, kFloat32, 1, sizeof(float), cell, cell, true, memory.stream};
  reply("%d", rank);
}

static void on_prepare(void) {
  word();
  call.operation = choice((const char*[]){"all_reduce", "broadcast", "reduce", "all_gather", "reduce_scatter",
                                          "all_to_all", "gather", "scatter", "send_recv", NULL});
  call.type = choice((const char*[]){"int8", "uint8", "int32", "uint32", "int64", "uint64", "float16", "float32",
                                     "float64", "bfloat16", "float8_e4m3fn", "float8_e5m2", NULL});
  call.count = number();
  call.bytes = number();
  call.in_place = number();
  size_t send = number();
  size_t recv = number();
  used_bytes = number();
  const bool shared = number(); /* It is the same each time, since this worker holds one library. */
  if (used_bytes > arena_bytes) {
    if (arena) (shared ? nccl_release : memory.release)(arena);
    arena = (shared ? nccl_allocate : memory.allocate)(used_bytes);
    arena_bytes = used_bytes;
  }
  call.send = arena + send;
  call.recv = arena + recv;
  call.stream = memory.stream;
  while (fills) {
    Fill* next = fills->next;
    free(fills);
    fills = next;
  }
  last_fill = &fills;
  done();
}

static void on_fill(void) {
  *last_fill = read_fill();
  last_fill = &(*last_fill)->next;
  done();
}

static void restore(void) {
  for (const Fill* fill = fills; fill; fill = fill->next) {
    char* start = arena + fill->offset;
    memory.write(start, fill->tile, fill->tile_bytes);
    for (size_t filled = fill->tile_bytes; filled < fill->bytes; filled *= 2) {
      memory.copy(start + filled, start, min(filled, fill->bytes - filled));
    }
  }
}

static int64_t nanoseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

static void on_run(void) {
  size_t bursts = number();
  size_t calls = number();
  int64_t total = 0;
  for (size_t burst = 0; burst < bursts; burst++) {
    restore();
    library->call(&barrier);
    memory.finish();
    int64_t start = nanoseconds();
    for (size_t i = 0; i < calls; i++) {
      if (with_work) memory.work();
      library->call(&call);
    }
    memory.finish();
    total += nanoseconds() - start;
  }
  reply("%lld", (long long)total);
}

static void on_expect(void) {
  static char want[kWindow], got[kWindow];
  Fill* fill = read_fill();
  size_t window = 0;
  for (; window < fill->bytes && window + fill->tile_bytes <= kWindow; window += fill->tile_bytes) {
    memcpy(want + window, fill->tile, fill->tile_bytes);
  }
  size_t at = 0;
  while (at < fill->bytes) {
    size_t bytes = min(window, fill->bytes - at);
    memory.read(got, arena + fill->offset + at, bytes);
    if (memcmp(got, want, bytes) != 0) {
      for (size_t i = 0; got[i] == want[i]; i++) at++;
      break;
    }
    at += bytes;
  }
  if (at == fill->bytes) {
    done();
  } else {
    char text[2 * kShown + 1];
    size_t start = at - at % kShown, bytes = min(kShown, fill->bytes - start);
    memory.read(got, arena + fill->offset + start, bytes);
    to_hex(text, got, bytes);
    reply("%zu\t%s", start, text);
  }
  free(fill);
}

static void on_read(void) {
  static char data[kWindow], text[2 * kWindow + 1];
  size_t offset = number();
  size_t bytes = number();
  if (offset + bytes > arena_bytes || bytes > kWindow) fail("a region does not fit");
  memory.read(data, arena + offset, bytes);
  to_hex(text, data, bytes);
  dprintf(coordinator, "ok\t%s\n", text);
}

static FILE* dial(const char* name) {
  struct sockaddr_un address = {.sun_family = AF_UNIX};
  size_t length = min(strlen(name), sizeof address.sun_path - 1);
  memcpy(address.sun_path + 1, name, length);
  coordinator = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
  socklen_t size = offsetof(struct sockaddr_un, sun_path) + 1 + length;
  return connect(coordinator, (struct sockaddr*)&address, size) == 0 ? fdopen(coordinator, "r") : NULL;
}

int main(int argc, char** argv) {
  static const char* const names[] = {"env",     "cuda", "work", "load",   "token", "join",
                                      "prepare", "fill", "run",  "expect", "read",  NULL};
  static void (*const handlers[])(void) = {on_env,     on_cuda, on_work, on_load,   on_token, on_join,
                                           on_prepare, on_fill, on_run,  on_expect, on_read};
  prctl(PR_SET_PDEATHSIG, SIGKILL); /* Its parent may be mpirun. */
  FILE* commands = argc == 2 ? dial(argv[1]) : NULL;
  if (!commands) {
    fputs("goccl-bench-worker: this program is started by `goccl bench`\n", stderr);
    return 2;
  }
  reply("goccl-bench 3");
  char* line = NULL;
  for (size_t capacity = 0; getline(&line, &capacity, commands) > 0;) {
    line[strcspn(line, "\n")] = 0;
    fields = line;
    handlers[choice(names)]();
  }
  if (library) library->leave();
  return 0;
}
