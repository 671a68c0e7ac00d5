/* Includes the front's source, to ask it before and after the library given, named libcuda.so.1, is loaded. */
#include "../../../../capi/front/nccl_driver.c"

int main(int argc, char** argv) {
  if (argc != 2 || driverIsLoaded() || driverIsLoaded()) return 1;
  return !dlopen(argv[1], RTLD_LAZY) || !driverIsLoaded();
}
