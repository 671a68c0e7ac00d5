/* The Go runtime ends the process when the system refuses it memory, a thread or a descriptor. These functions find
 * that out beforehand, and name the limit. */
#include <fcntl.h>
#include <limits.h>
#include <malloc.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#include "front.h"

enum { mebibyte = 1 << 20 };

static rlim_t softLimit(int resource) {
  struct rlimit limit;
  return getrlimit(resource, &limit) == 0 ? limit.rlim_cur : RLIM_INFINITY;
}

Status checkDescriptors(void) {
  /* Measured: the runtime takes 2, and a communicator of two ranks 12 more. Running out later is an ordinary error. */
  enum { needed = 16 };
  rlim_t limit = softLimit(RLIMIT_NOFILE);
  int available = 0;
  for (int fd = limit < INT_MAX ? (int)limit : INT_MAX; fd > 0 && available < needed; fd--) {
    if (fcntl(fd - 1, F_GETFD) < 0) available++;
  }
  if (available == needed) return 0;
  return fail(gocclSystemError,
              "%d free file descriptors are needed, but the limit on open files (ulimit -n, RLIMIT_NOFILE) is %llu, "
              "which leaves %d. Raise it, or close some files",
              needed, (unsigned long long)limit, available);
}

Status checkFileSize(off_t bytes) {
  rlim_t limit = softLimit(RLIMIT_FSIZE);
  if (limit == RLIM_INFINITY || (rlim_t)bytes <= limit) return 0;
  return fail(gocclSystemError,
              "a forked process needs a copy of the core, of %lld KiB, but the limit on a file's size (ulimit -f, "
              "RLIMIT_FSIZE) is %llu KiB. Raise it, or start the process with exec",
              (long long)(bytes >> 10) + 1, (unsigned long long)limit >> 10);
}

size_t defaultStackSize(void) {
  pthread_attr_t attributes;
  size_t size = 0;
  pthread_attr_init(&attributes);
  pthread_attr_getstacksize(&attributes, &size);
  pthread_attr_destroy(&attributes);
  return size;
}

/* A limit on memory, and the MiB that count against it besides the threads' stacks. */
typedef struct {
  int resource;
  const char* name;
  int statmColumn;   /* Where /proc/self/statm has the pages in use. */
  long long runtime; /* Measured: what loading the core and starting its runtime take. */
  long long room;    /* For the heap to grow, and for the links' shared memory. */
} MemoryLimit;

static const MemoryLimit memoryLimits[] = {
    /* Go reserves 1,100 MiB for tables that it hardly touches, and grows its heap by 64 MiB, with as much again to
       align it. */
    {RLIMIT_AS, "address space (ulimit -v, RLIMIT_AS)", 0, 1250, 150},
    {RLIMIT_DATA, "data (ulimit -d, RLIMIT_DATA)", 5, 80, 64},
};

/* Returns 0 if there is no /proc. */
static long long mebibytesInUse(const MemoryLimit* limit) {
  long long pages[6] = {0};
  FILE* statm = fopen("/proc/self/statm", "re");
  if (!statm) return 0;
  for (int i = 0; i <= limit->statmColumn; i++) {
    const int parsed = fscanf(statm, "%lld", &pages[i]);
    if (parsed != 1) break;
  }
  fclose(statm);
  return pages[limit->statmColumn] * sysconf(_SC_PAGESIZE) / mebibyte;
}

Status checkMemory(bool newRuntime, int newThreads) {
  enum { mallocArena = 64 }; /* MiB */
  long long stacks = ((long long)defaultStackSize() * newThreads + mebibyte - 1) / mebibyte;
  for (size_t i = 0; i < sizeof memoryLimits / sizeof *memoryLimits; i++) {
    const MemoryLimit* limit = &memoryLimits[i];
    rlim_t bytes = softLimit(limit->resource);
    if (bytes == RLIM_INFINITY) continue;
    long long allowed = bytes / mebibyte, left = allowed - mebibytesInUse(limit);
    long long needed = (newRuntime ? limit->runtime : 0) + limit->room + stacks;
    if (left < needed) {
      return fail(gocclSystemError,
                  "%lld MiB more are needed, but the limit on %s is %lld MiB, which leaves %lld. Raise it by at least "
                  "%lld MiB",
                  needed, limit->name, allowed, left > 0 ? left : 0, needed - left);
    }
    /* glibc gives each new thread an arena for as long as one fits, which would leave the runtime nothing. */
    if (limit->resource == RLIMIT_AS && left < needed + (long long)newThreads * mallocArena) mallopt(M_ARENA_MAX, 1);
  }
  return 0;
}

/* Returns -1 if the file is missing, or says "max". */
static long readCount(const char* directory, const char* name) {
  char path[PATH_MAX + 32];
  snprintf(path, sizeof path, "%s/%s", directory, name);
  FILE* file = fopen(path, "re");
  if (!file) return -1;
  long count;
  if (fscanf(file, "%ld", &count) != 1) count = -1;
  fclose(file);
  return count;
}

/* Finds the directory of this process's control group for the pids controller, in either version of cgroups. */
static bool findControlGroup(char directory[PATH_MAX]) {
  FILE* groups = fopen("/proc/self/cgroup", "re");
  if (!groups) return false;
  directory[0] = '\0';
  for (char line[PATH_MAX - 32]; fgets(line, sizeof line, groups);) {
    line[strcspn(line, "\n")] = '\0';
    const char* version1 = strstr(line, ":pids:");
    if (version1) {
      snprintf(directory, PATH_MAX, "/sys/fs/cgroup/pids%s", version1 + strlen(":pids:"));
      break;
    }
    if (strncmp(line, "0::", 3) == 0) snprintf(directory, PATH_MAX, "/sys/fs/cgroup%s", line + 3);
  }
  fclose(groups);
  return directory[0] != '\0';
}

/* Looks for a control group, from this process's own upwards, that has no room for so many threads. Returns its
 * pids.max and its directory, or -1. */
static long findFullControlGroup(int threads, char directory[PATH_MAX]) {
  if (!findControlGroup(directory)) return -1;
  while (strlen(directory) >= strlen("/sys/fs/cgroup")) {
    long most = readCount(directory, "pids.max");
    /* The factor of 2 allows for another rank that has just failed too, and has ended its threads. */
    if (most >= 0 && most - readCount(directory, "pids.current") < 2 * threads) return most;
    *strrchr(directory, '/') = '\0';
  }
  return -1;
}

Status threadLimitError(int needed, int made) {
  char directory[PATH_MAX], cause[PATH_MAX + 128];
  long groupLimit = findFullControlGroup(needed, directory);
  rlim_t userLimit = softLimit(RLIMIT_NPROC);
  if (groupLimit >= 0) {
    snprintf(cause, sizeof cause, "the control group's limit on threads (%s/pids.max) is %ld", directory, groupLimit);
  } else if (userLimit != RLIM_INFINITY) {
    snprintf(
        cause, sizeof cause,
        "the limit on a user's threads (ulimit -u, RLIMIT_NPROC) is %llu, and a container may have a lower pids.max",
        (unsigned long long)userLimit);
  } else {
    strcpy(cause, "ulimit -u sets no limit, so look at the container's pids.max, and at kernel.threads-max");
  }
  return fail(gocclSystemError,
              "this process needs %d more threads, but could start only %d: %s. Raise it for all ranks together",
              needed, made, cause);
}
