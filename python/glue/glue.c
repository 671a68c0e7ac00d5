/* What goccl.Communicator cannot do well through ctypes: a small call in under a microsecond, and Ctrl-C in a wait. */
#include <goccl.h>
#include <limits.h>
#include <stdbool.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "stable_abi.h"

/* What a signal handler raised during this thread's call. */
typedef struct {
  PyObject *type, *value, *traceback;
  bool stops; /* It is a KeyboardInterrupt. */
} Raised;

static __thread Raised raised;

/* Needs the GIL. Keeps the first exception, unless a KeyboardInterrupt follows it. */
static void runSignalHandlers(void) {
  Raised kept = raised;
  raised = (Raised){0}; /* A handler may make calls of its own, which must not raise this one's exception. */
  if (PyErr_CheckSignals() != 0) {
    const bool stops = PyErr_ExceptionMatches(PyExc_KeyboardInterrupt);
    if (kept.type && !stops) {
      PyErr_Clear();
    } else {
      const Raised earlier = kept;
      PyErr_Fetch(&kept.type, &kept.value, &kept.traceback);
      kept.stops = stops;
      Py_DecRef(earlier.type);
      Py_DecRef(earlier.value);
      Py_DecRef(earlier.traceback);
    }
  }
  raised = kept;
}

/* A gocclInterrupt. Only a KeyboardInterrupt stops the call. Any other exception waits until the call has finished, so
 * that the ranks stay in step and the program can still save a checkpoint.
 *
 * Only the main thread runs handlers, and another that took the GIL during exit would be ended. */
int gocclPythonInterrupted(void* unused) {
  (void)unused;
  if (raised.stops || syscall(SYS_gettid) != getpid()) return raised.stops;
  int state = PyGILState_Ensure();
  runSignalHandlers();
  PyGILState_Release(state);
  return raised.stops;
}

/* Raises what a handler raised during the call that has just returned. Needs the GIL. */
int gocclPythonReraise(void) {
  if (!raised.type) return 0;
  const Raised taken = raised;
  raised = (Raised){0};
  PyErr_Restore(taken.type, taken.value, taken.traceback);
  return 1;
}

/* Returns a gocclType for a format of the struct module, or -1. */
int gocclPythonType(const char* format, ssize_t size) {
  if (*format == '@' || *format == '=' || *format == '<') format++;
  if (*format == 'Z') return format[1] == 'f' ? gocclComplex64 : format[1] == 'd' ? (int)gocclComplex128 : -1;
  if (!format[0] || format[1]) return -1;
  switch (*format) {
    case 'f':
      return gocclFloat32;
    case 'd':
      return gocclFloat64;
    case 'e':
      return gocclFloat16;
    case '?':
      return gocclBool;
  }
  if (strchr("bhilqn", *format))
    return size == 1 ? gocclInt8 : size == 2 ? gocclInt16 : size == 4 ? gocclInt32 : gocclInt64;
  if (strchr("cBHILQN", *format))
    return size == 1 ? gocclUint8 : size == 2 ? gocclUint16 : size == 4 ? gocclUint32 : gocclUint64;
  return -1;
}

/* Describes a contiguous array in `out`, or returns false. Either way, the caller releases `view`. */
static bool getBuffer(PyObject* array, int flags, Py_buffer* view, gocclBuffer* out) {
  if (array == &_Py_NoneStruct || PyObject_GetBuffer(array, view, flags | PyBUF_FORMAT | PyBUF_C_CONTIGUOUS) != 0) {
    view->obj = NULL;
    return false;
  }
  int type = gocclPythonType(view->format, view->itemsize);
  if (type >= 0) *out = (gocclBuffer){view->buf, view->len / view->itemsize, NULL, type, gocclHostMemory};
  return type >= 0;
}

static long long integer(PyObject* number) { return PyErr_Occurred() ? -1 : PyLong_AsLongLong(number); }

/* The fast path: run(comm, kind, send, recv, op, root) makes a call, and returns a gocclResult. It takes only plain
 * host arrays of exactly the right sizes. For anything else it does nothing and returns gocclInvalidArgument, and
 * the caller then takes the general path. An array that the call lacks is None. A one-sided call passes its window
 * as recv, and as op either its offset in elements or its number of signals. */
static PyObject* run(PyObject* self, PyObject* const* arguments, ssize_t count) {
  (void)self;
  (void)count;
  gocclCall call = {.structSize = sizeof call, .interrupt = {gocclPythonInterrupted, NULL}};
  Py_buffer send = {0}, recv = {0};
  call.comm = PyLong_AsUnsignedLongLong(arguments[0]);
  call.kind = PyLong_AsLongLong(arguments[1]);
  const long long op = integer(arguments[4]), root = integer(arguments[5]);
  call.root = root;
  bool ready = op >= 0 && root >= 0 && root <= INT_MAX;
  if (ready && call.kind == gocclPutSignal) {
    call.window = PyLong_AsUnsignedLongLong(arguments[3]);
    ready = !PyErr_Occurred() && getBuffer(arguments[2], 0, &send, &call.send) &&
            !__builtin_mul_overflow(op, send.itemsize, &call.offset);
  } else if (call.kind >= gocclPut) {
    call.signals = op;
  } else {
    call.op = op;
    ready = ready && op < gocclPreMulSum &&
            (call.kind == gocclSend || getBuffer(arguments[3], PyBUF_WRITABLE, &recv, &call.recv));
    if (ready && arguments[2] == arguments[3]) {
      call.send = call.recv;
    } else if (ready && call.kind != gocclRecv) {
      ready = getBuffer(arguments[2], 0, &send, &call.send);
    }
  }
  gocclResult result = gocclInvalidArgument;
  if (ready) {
    void* thread = PyEval_SaveThread();
    result = gocclRun(&call, 1);
    PyEval_RestoreThread(thread);
  } else {
    PyErr_Clear();
  }
  PyBuffer_Release(&send);
  PyBuffer_Release(&recv);
  return gocclPythonReraise() ? NULL : PyLong_FromLong(result);
}

PyObject* gocclPythonRun(void) {
  static PyMethodDef definition = {"run", run, METH_FASTCALL, NULL};
  return PyCFunction_NewEx(&definition, NULL, NULL);
}
