/* Go's runtime takes its tuning from the environment that the process started with. There it is meant for some other
 * program, and a value that this runtime dislikes, such as GOMEMLIMIT=4GB, would end the host. */
#include <string.h>

#include "front.h"

static char** startingEnvironment;

/* While the core starts, each of these variables is swapped for a placeholder, which is found again by its address. */
static struct {
  const char* prefix;
  char placeholder[sizeof "_GO="];
  char* entry;
} hidden[] = {{"GOGC=", "_GO=", NULL}, {"GOMEMLIMIT=", "_GO=", NULL}, {"GODEBUG=", "_GO=", NULL}};

enum { hiddenCount = sizeof hidden / sizeof *hidden };

/* glibc gives every constructor the arguments of main, and Go's looks for the environment just past them. */
__attribute__((constructor)) static void findEnvironment(int argc, char** argv) {
  if (argv) startingEnvironment = argv + argc + 1;
}

void hideGoSettings(void) {
  for (int i = 0; i < hiddenCount; i++) {
    for (char** entry = startingEnvironment; entry && *entry; entry++) {
      if (strncmp(*entry, hidden[i].prefix, strlen(hidden[i].prefix)) != 0) continue;
      hidden[i].entry = *entry;
      *entry = hidden[i].placeholder;
    }
  }
}

void restoreGoSettings(void) {
  for (int i = 0; i < hiddenCount; i++) {
    for (char** entry = startingEnvironment; entry && *entry; entry++) {
      if (*entry == hidden[i].placeholder) *entry = hidden[i].entry;
    }
  }
}
