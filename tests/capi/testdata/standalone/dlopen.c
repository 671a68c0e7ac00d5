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
    if (!library || chdir("/") != 0) return puts(dlerror()), 1;
    ncclComm_t comm;
    if (FIND(ncclCommInitAll)(&comm, 1, NULL) != ncclSuccess) return puts(FIND(ncclGetLastError)(NULL)), 1;
    dlclose(library);
    int status;
    if (fork() == 0) _exit(0);
    if (wait(&status) < 0 || status != 0) return 1;
  }
  return 0;
}
