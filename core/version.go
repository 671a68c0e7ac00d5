package core

// #include "version.h"
import "C"

// Version is this release.
const Version = C.GOCCL_VERSION
