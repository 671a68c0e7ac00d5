/* Opens each library that is named, and prints its version of NCCL. With LIBRARY, it is such a library instead. */
#include <dlfcn.h>
#include <stdio.h>

#ifdef LIBRARY
int ncclGetVersion(int* version) {
  *version = 1;
  return 0;
}
#else
int main(int argc, char** argv) {
  for (int i = 1; i < argc; i++) {
    void* library = dlopen(argv[i], RTLD_LAZY);
    if (!library) return puts(dlerror()), 1;
    int version = 0;
    ((int (*)(int*))dlsym(library, "ncclGetVersion"))(&version);
    printf("%d\n", version);
  }
}
#endif
