#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "front.h"

Status fail(gocclResult code, const char* format, ...) {
  static const char prefix[] = "goccl: ";
  va_list args;
  va_start(args, format);
  char* text = NULL;
  int size = vasprintf(&text, format, args);
  va_end(args);
  if (size < 0) return OUT_OF_MEMORY;
  Failure* failure = malloc(sizeof(Failure) + sizeof prefix + size);
  if (failure) {
    failure->code = code;
    strcpy(stpcpy(failure->message, prefix), text);
  }
  free(text);
  return failure ? (Status)failure : OUT_OF_MEMORY;
}

gocclResult codeOf(Status status) {
  if (status == 0) return gocclSuccess;
  return status == OUT_OF_MEMORY ? gocclSystemError : ((const Failure*)status)->code;
}

const char* messageOf(Status status) {
  if (status == 0) return "";
  return status == OUT_OF_MEMORY ? "goccl: out of memory" : ((const Failure*)status)->message;
}

void freeStatus(Status status) {
  if (status != OUT_OF_MEMORY) free((void*)status);
}
