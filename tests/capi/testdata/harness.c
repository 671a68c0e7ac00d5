#include "harness.h"

#include <dirent.h>
#include <errno.h>
#include <stdarg.h>
#include <sys/mman.h>
#include <time.h>

int rank = -1, size;
struct Shared* shared;

static struct {
  const char* name;
  void (*run)(void);
} scenarios[128];
static int scenarioCount;

void addScenario(const char* name, void (*run)(void)) {
  scenarios[scenarioCount].name = name;
  scenarios[scenarioCount].run = run;
  scenarioCount++;
}

void die(const char* file, int line, const char* format, ...) {
  va_list args;
  va_start(args, format);
  printf("%s:%d: rank %d of %d: ", file, line, rank, size);
  vprintf(format, args);
  puts("");
  _exit(1);
}

void equal(const char* file, int line, const char* text, double got, double want) {
  if (got != want) die(file, line, "%s is %.17g, not %.17g", text, got, want);
}

void returns(const char* file, int line, const char* text, int got, int want, const char* part,
             const char* (*message)(void)) {
  if (got != want || !strstr(message(), part)) {
    die(file, line, "%s gave %d, \"%s\"; want %d, \"%s\"", text, got, message(), want, part);
  }
}

const char* lastNcclError(void) { return ncclGetLastError(NULL); }

pid_t startChild(void (*body)(void)) {
  pid_t child = fork();
  CHECK(child >= 0);
  if (child > 0) return child;
  body();
  exit(0);
}

int waitFor(pid_t child) {
  int status;
  while (waitpid(child, &status, 0) < 0) CHECK(errno == EINTR);
  return status;
}

void runRanksWithVictim(int count, int victim, void (*body)(void)) {
  memset(shared, 0, sizeof *shared);
  pid_t children[count];
  for (size = count, rank = 0; rank < count; rank++) children[rank] = startChild(body);
  for (int left = count; left > 0; left--) {
    int status;
    pid_t ended = wait(&status);
    for (rank = 0; rank < count - 1 && children[rank] != ended;) rank++;
    EQUAL(status, rank == victim ? SIGKILL : 0);
  }
}

void runRanks(int count, void (*body)(void)) { runRanksWithVictim(count, -1, body); }

void hostBarrier(void) {
  int goal = (shared->arrivals++ / size + 1) * size;
  while (shared->arrivals < goal) sleepFor(0.0005);
}

void awaitStep(int step) {
  while (shared->step < step) sleepFor(0.001);
}

gocclUniqueId shareId(void) {
  if (rank == 0) OK(gocclGetUniqueId(&shared->id));
  hostBarrier();
  gocclUniqueId id = shared->id;
  hostBarrier();
  return id;
}

gocclComm joinGoccl(void) {
  gocclUniqueId id = shareId();
  gocclComm comm;
  OK(gocclCommInit(&comm, &id, rank, size, NULL));
  return comm;
}

ncclUniqueId asNccl(gocclUniqueId id) {
  ncclUniqueId same;
  memcpy(&same, &id, sizeof same);
  return same;
}

ncclComm_t joinNccl(void) {
  ncclComm_t comm;
  OK(ncclCommInitRank(&comm, size, asNccl(shareId()), rank));
  return comm;
}

gocclBuffer ints(int* data, int64_t count) { return (gocclBuffer){.data = data, .count = count, .type = gocclInt32}; }

gocclCall callOf(gocclComm comm, gocclKind kind, gocclBuffer send, gocclBuffer recv, int root) {
  return (gocclCall){
      .structSize = sizeof(gocclCall), .comm = comm, .kind = kind, .root = root, .send = send, .recv = recv};
}

void checkGoccl(gocclComm comm) {
  int value = rank + 1;
  gocclCall call = callOf(comm, gocclAllReduce, ints(&value, 1), ints(&value, 1), 0);
  OK(gocclRun(&call, 1));
  EQUAL(value, size * (size + 1) / 2);
}

void checkNccl(ncclComm_t comm) {
  int value = rank + 1;
  OK(ncclAllReduce(&value, &value, 1, ncclInt32, ncclSum, comm, NULL));
  EQUAL(value, size * (size + 1) / 2);
}

double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + time.tv_nsec * 1e-9;
}

void sleepFor(double seconds) {
  const double end = now() + seconds;
  for (double left = seconds; left > 0; left = end - now()) usleep(left * 1e6);
}

static int entries(const char* path) {
  DIR* directory = opendir(path);
  CHECK(directory);
  int count = 0;
  for (struct dirent* entry = readdir(directory); entry; entry = readdir(directory)) count += entry->d_name[0] != '.';
  closedir(directory);
  return count;
}

int threads(void) { return entries("/proc/self/task"); }

int descriptors(void) { return entries("/proc/self/fd") - 1; }

int cores(void) {
  FILE* maps = fopen("/proc/self/maps", "r");
  CHECK(maps);
  int count = 0;
  for (char line[1024]; fgets(line, sizeof line, maps);)
    count += strstr(line, "libgoccl-core") && strstr(line, " r-xp ");
  fclose(maps);
  return count;
}

/* Runs the scenario that is named. With no argument it lists them, except those whose name starts with "_". */
int main(int argc, char** argv) {
  setvbuf(stdout, NULL, _IOLBF, 0);
  shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  for (int i = 0; i < scenarioCount; i++) {
    if (argc == 1) {
      if (scenarios[i].name[0] != '_') puts(scenarios[i].name);
    } else if (strcmp(argv[1], scenarios[i].name) == 0) {
      scenarios[i].run();
      return 0;
    }
  }
  return argc != 1;
}
