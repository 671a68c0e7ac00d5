/* goccl's version. This is the only place that states it. */
#ifndef GOCCL_VERSION_H_
#define GOCCL_VERSION_H_

#define GOCCL_VERSION_MAJOR 0
#define GOCCL_VERSION_MINOR 2
#define GOCCL_VERSION_PATCH 0

/* For comparisons: 1.2.3 is 10203. */
#define GOCCL_VERSION_CODE (GOCCL_VERSION_MAJOR * 10000 + GOCCL_VERSION_MINOR * 100 + GOCCL_VERSION_PATCH)

#define GOCCL_QUOTE_(text) #text
#define GOCCL_JOIN_(major, minor, patch) GOCCL_QUOTE_(major) "." GOCCL_QUOTE_(minor) "." GOCCL_QUOTE_(patch)
#define GOCCL_VERSION GOCCL_JOIN_(GOCCL_VERSION_MAJOR, GOCCL_VERSION_MINOR, GOCCL_VERSION_PATCH)

#endif
