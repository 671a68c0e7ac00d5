/* What the host process keeps: its threads, signals, descriptors and exit status. */
#include <fcntl.h>
#include <pthread.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/time.h>

#include "harness.h"

static ncclComm_t singleRankComm(void) {
  ncclComm_t comm;
  rank = 0;
  size = 1;
  OK(ncclCommInitAll(&comm, 1, NULL));
  checkNccl(comm);
  return comm;
}

SCENARIO(versionsAndEmptyGroupsStartNoThread) {
  int version;
  OK(ncclGetVersion(&version));
  EQUAL(version, 23203);
  CHECK(strcmp(gocclVersion(), EXPECTED_VERSION) == 0);
  OK(ncclGroupStart());
  OK(ncclGroupEnd());
  EQUAL(threads(), 1);
  EQUAL(cores(), 0);
  singleRankComm();
  CHECK(threads() > 1);
}

/* Descriptors and threads may close just after the call that let go of them. */
static void awaitAtMost(int (*count)(void), int limit) {
  for (double start = now(); count() > limit && now() - start < 5;) sleepFor(0.01);
  if (count() > limit) die(__FILE__, __LINE__, "%d are left; want at most %d", count(), limit);
}

static void makeAndEndMany(void) {
  int descriptorsBefore = 0, threadsBefore = 0;
  for (int i = 0; i < 205; i++) {
    if (i == 5) {
      descriptorsBefore = descriptors();
      threadsBefore = threads();
    }
    ncclComm_t comm = joinNccl();
    checkNccl(comm);
    hostBarrier();
    if (i % 4) OK(ncclCommDestroy(comm));
    if (i % 4 == 0) OK(ncclCommAbort(comm));
  }
  awaitAtMost(descriptors, descriptorsBefore);
  awaitAtMost(threads, threadsBefore + 6); /* Go keeps the threads that its busiest faultTime needed. */
}

SCENARIO(manyCommunicatorsLeaveNothing) { runRanks(2, makeAndEndMany); }

static void exitWhilePending(void) {
  static int data[1 << 20];
  gocclCall call = callOf(joinGoccl(), gocclAllReduce, ints(data, 1 << 20), ints(data, 1 << 20), 0);
  gocclWork work;
  hostBarrier();
  if (rank == 1) {
    awaitStep(1);
    return;
  }
  OK(gocclStart(&call, 1, &work));
  exit(42);
}

SCENARIO(exitWithPendingWorkKeepsItsStatus) {
  pid_t children[2];
  for (size = 2, rank = 0; rank < size; rank++) children[rank] = startChild(exitWhilePending);
  EQUAL(waitFor(children[0]), 42 << 8);
  shared->step = 1;
  EQUAL(waitFor(children[1]), 0);
}

/* Logs on every path: settings, progress and a failure. */
static void logOnEveryPath(void) {
  setenv("NCCL_DEBUG", "TRACE", 1);
  setenv("GOCCL_TIMEOUTT", "1", 1);
  ncclComm_t comm = joinNccl();
  int data[2] = {0};
  for (int i = 0; i < 1000; i++) fputs("the host's own message\n", stderr);
  checkNccl(comm);
  FAILS(ncclAllReduce(data, data, rank + 1, ncclInt32, ncclSum, comm, NULL), ncclInvalidUsage, "disagree");
  OK(ncclCommAbort(comm));
}

static void logToNothing(void) {
  logOnEveryPath();
  for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd += 2) {
    struct stat got, null;
    CHECK(fstat(fd, &got) == 0 && stat("/dev/null", &null) == 0 && got.st_rdev == null.st_rdev);
  }
}

SCENARIO(closedStandardError) {
  close(STDIN_FILENO);
  close(STDERR_FILENO);
  runRanks(2, logToNothing);
}

static void logToBrokenPipe(void) {
  int ends[2];
  stderr = fopen("/dev/null", "w"); /* Only goccl writes to the pipe. */
  CHECK(pipe(ends) == 0 && dup2(ends[1], STDERR_FILENO) >= 0 && close(ends[0]) == 0);
  OK(gocclGetUniqueId(&(gocclUniqueId){0}));
  signal(SIGPIPE, SIG_DFL); /* In place of Go's handler. */
  logOnEveryPath();
}

SCENARIO(brokenStandardError) { runRanks(2, logToBrokenPipe); }

static atomic_int caught;

static void count(int signal) {
  (void)signal;
  caught++;
}

static sighandler_t handlerOf(int signal) {
  struct sigaction action;
  sigaction(signal, NULL, &action);
  return action.sa_handler;
}

SCENARIO(handlersStayTheHosts) {
  int handled[] = {SIGINT, SIGTERM, SIGPROF, SIGCHLD, SIGUSR1};
  for (int i = 0; i < 5; i++) signal(handled[i], count);
  signal(SIGPIPE, SIG_IGN);
  singleRankComm();
  for (int i = 0; i < 5; i++) CHECK(handlerOf(handled[i]) == count && raise(handled[i]) == 0);
  EQUAL(caught, 5);
  CHECK(handlerOf(SIGPIPE) == SIG_IGN && handlerOf(SIGQUIT) == SIG_DFL && handlerOf(SIGABRT) == SIG_DFL);
}

SCENARIO(sigwaitGetsItsSignals) {
  singleRankComm();
  sigset_t wanted;
  sigemptyset(&wanted);
  sigaddset(&wanted, SIGTERM);
  sigaddset(&wanted, SIGINT);
  pthread_sigmask(SIG_BLOCK, &wanted, NULL);
  kill(getpid(), SIGINT);
  kill(getpid(), SIGTERM);
  sleepFor(0.1);
  EQUAL(sigwaitinfo(&wanted, NULL) + sigwaitinfo(&wanted, NULL), SIGINT + SIGTERM);
}

static void crash(void) {
  setrlimit(RLIMIT_CORE, &(struct rlimit){0});
  volatile int* volatile nowhere = NULL;
  *nowhere = 1;
}

static void breakPipe(void) {
  int ends[2];
  CHECK(pipe(ends) == 0 && close(ends[0]) == 0 && write(ends[1], "", 1) < 0);
}

static void exitAtOnce(int signal) { _exit(signal); }

static void (*ending)(void);

static void endAfterLoading(void) {
  singleRankComm();
  ending();
}

static void endInChild(void) {
  sighandler_t before = handlerOf(SIGSEGV);
  singleRankComm();
  if (fork() == 0) {
    CHECK(handlerOf(SIGSEGV) == before);
    endAfterLoading();
  }
  int status;
  wait(&status);
  exit(status == SIGSEGV ? 0 : 1);
}

SCENARIO(theHostsOwnFaultsEndItAsBefore) {
  ending = breakPipe;
  EQUAL(waitFor(startChild(endAfterLoading)), SIGPIPE);
  ending = crash;
  EQUAL(waitFor(startChild(endAfterLoading)) & 0x7f, SIGSEGV);
  EQUAL(waitFor(startChild(endInChild)), 0);
  signal(SIGSEGV, exitAtOnce);
  EQUAL(waitFor(startChild(endAfterLoading)), SIGSEGV << 8);
}

static void useMuchStack(int signal) {
  volatile char room[24 << 10];
  for (size_t i = 0; i < sizeof room; i += 8) room[i] = (char)0xff;
  count(signal);
}

/* signal() gives no SA_ONSTACK, so this handler runs on whatever stack it interrupts: Go's too. */
static void reduceUnderSignals(void) {
  ncclComm_t comm = joinNccl();
  signal(SIGALRM, useMuchStack);
  setitimer(ITIMER_REAL, &(struct itimerval){{0, 500}, {0, 500}}, NULL);
  for (int enough = 0; !enough;) {
    checkNccl(comm);
    enough = caught > 300;
    OK(ncclAllReduce(&enough, &enough, 1, ncclInt32, ncclMin, comm, NULL));
  }
  OK(ncclCommDestroy(comm));
}

SCENARIO(aLateHandlerWithoutItsOwnStack) { runRanks(2, reduceUnderSignals); }

static void reduceOnce(void) {
  const char *limit = getenv("GOMEMLIMIT"), *debug = getenv("GODEBUG");
  checkNccl(joinNccl());
  CHECK(getenv("GOMEMLIMIT") == limit && getenv("GODEBUG") == debug);
}

/* The Go side runs this one under several environments. */
SCENARIO(plainJob) { runRanks(2, reduceOnce); }
