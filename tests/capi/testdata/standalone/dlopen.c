/* Opens the libnccl.so.2 given, leaves the directory, uses the library, closes it, and does it all again. */
#include <dlfcn.h>
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>

#include "nccl.h"

#define FIND(name) ((__typeof__(name)*)dlsym(library, #name))

int main(int argc, char** argv) {
  for (int round = 0; round < 2 && argc == 2; round++) {
    void* library = dlopen(round ? "libnccl.so.2" : argv[1], RTLD_NOW);
    if (!library || chdir("/") != 0) {
      puts(dlerror());
      return 1;
    }
    ncclComm_t comm;
    const ncclResult_t result = FIND(ncclCommInitAll)(&comm, 1, NULL);
    if (result != ncclSuccess) {
      puts(FIND(ncclGetLastError)(NULL));
      return 1;
    }
    dlclose(library);
    int status;
    const pid_t child = fork();
    if (child == 0) _exit(0);
    if (wait(&status) < 0 || status != 0) return 1;
  }
  return 0;
}
