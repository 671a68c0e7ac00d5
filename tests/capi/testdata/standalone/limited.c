/* Usage: limited JOB LIMIT VALUE. Runs an all-reduce under one limit.
 *
 * JOB is goccl or nccl for two processes whose core that front loads, or together for eight ranks in one process.
 * LIMIT is address or data, with the MiB to spare; descriptors, with the number that are free; threads, with
 * RLIMIT_NPROC; or cgroup, with the cgroup.procs file of a group to join.
 *
 * Exits with 0 if the job gave the right sum; with 3 if goccl returned an error, which is printed; with 77 if the limit
 * cannot be set here; and with 1 otherwise. */
#include <fcntl.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "goccl.h"
#include "nccl.h"

enum { ranks = 2, refused = 3, count = 1 << 20 };

static struct {
  ncclUniqueId id;
  atomic_int forked, ready;
}* shared;

static float values[count];

static _Noreturn void exitWithErrno(const char* what, int status) {
  perror(what);
  exit(status);
}

static _Noreturn void exitWithMessage(const char* message, int status) {
  puts(message);
  exit(status);
}

static void setLimit(int resource, rlim_t value) {
  const int failed = setrlimit(resource, &(struct rlimit){value, value});
  if (failed) exitWithErrno("setrlimit", 1);
}

static rlim_t usedBytes(const char* field) {
  char text[8192] = "";
  int fd = open("/proc/self/status", O_RDONLY);
  if (read(fd, text, sizeof text - 1) <= 0) exit(1);
  close(fd);
  return strtoull(strstr(text, field) + strlen(field), NULL, 10) << 10;
}

/* RLIMIT_NPROC counts all threads of a user, and spares root. So the job becomes a user that runs nothing else. */
static void becomeLoneUser(void) {
  int failed = getuid() == 0 ? setuid(2000000000 + getpid()) : unshare(CLONE_NEWUSER);
  if (failed) exitWithErrno("cannot become another user", 77);
}

static void joinControlGroup(const char* procs) {
  int fd = open(procs, O_WRONLY);
  if (write(fd, "0", 1) != 1) exitWithErrno(procs, 77);
  close(fd);
}

static void limitRank(const char* limit, rlim_t value) {
  if (strcmp(limit, "address") == 0) setLimit(RLIMIT_AS, usedBytes("VmSize:") + (value << 20));
  if (strcmp(limit, "data") == 0) setLimit(RLIMIT_DATA, usedBytes("VmData:") + (value << 20));
  if (strcmp(limit, "descriptors") == 0) setLimit(RLIMIT_NOFILE, 3 + value);
  if (strcmp(limit, "threads") == 0) setLimit(RLIMIT_NPROC, value);
}

static void check(ncclResult_t result) {
  if (result != ncclSuccess) exitWithMessage(ncclGetLastError(NULL), refused);
}

static void runRank(int rank, const char* front) {
  double seconds;
  if (strcmp(front, "goccl") == 0 && gocclInitLimit(0, &seconds) != gocclSuccess)
    exitWithMessage(gocclLastError(), refused);
  ncclUniqueId own; /* Both ranks ask for one, so that they load their cores at the same time. */
  check(ncclGetUniqueId(&own));
  if (rank == 0) {
    shared->id = own;
    shared->ready = 1;
  }
  while (!shared->ready) usleep(1000);

  ncclComm_t comm;
  check(ncclCommInitRank(&comm, ranks, shared->id, rank));
  for (int i = 0; i < count; i++) values[i] = rank + 1;
  check(ncclAllReduce(values, values, count, ncclFloat, ncclSum, comm, NULL));
  for (int i = 0; i < count; i++) {
    if (values[i] != 3) exitWithMessage("a wrong sum", 1);
  }
  check(ncclCommDestroy(comm));
  exit(0);
}

static void runRanksTogether(void) {
  enum { size = 8 };
  ncclComm_t comms[size];
  check(ncclCommInitAll(comms, size, NULL));
  check(ncclGroupStart());
  for (int rank = 0; rank < size; rank++) {
    values[rank] = rank;
    check(ncclAllReduce(&values[rank], &values[rank], 1, ncclFloat, ncclSum, comms[rank], NULL));
  }
  check(ncclGroupEnd());
  exit(values[0] == 28 ? 0 : 1);
}

int main(int argc, char** argv) {
  if (argc != 4) return 1;
  setLimit(RLIMIT_CORE, 0);
  for (int fd = 3; fd < 64; fd++) close(fd); /* Inherited ones would count against the limit. */
  if (strcmp(argv[2], "threads") == 0) becomeLoneUser();
  if (strcmp(argv[2], "cgroup") == 0) joinControlGroup(argv[3]);
  if (strcmp(argv[1], "together") == 0) {
    limitRank(argv[2], strtoull(argv[3], NULL, 10));
    runRanksTogether();
  }
  shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  pid_t pids[ranks];
  for (int rank = 0; rank < ranks; rank++) {
    pids[rank] = fork();
    if (pids[rank] < 0) exitWithErrno("fork", 1);
    if (pids[rank] == 0) {
      while (!shared->forked) usleep(1000); /* This rank's threads must not take the other's place. */
      limitRank(argv[2], strtoull(argv[3], NULL, 10));
      runRank(rank, argv[1]);
    }
  }
  shared->forked = 1;
  int status, outcome = 0;
  for (pid_t pid = wait(&status); pid > 0; pid = wait(&status)) {
    if (WIFEXITED(status) && WEXITSTATUS(status) == refused) {
      if (outcome == 0) {
        outcome = refused;
        kill(pids[pid == pids[0]], SIGKILL); /* The other rank would wait for this one. */
      }
    } else if (status != 0 && !(outcome == refused && status == SIGKILL)) {
      printf("a rank ended with wait status %#x\n", status);
      outcome = 1;
    }
  }
  return outcome;
}
