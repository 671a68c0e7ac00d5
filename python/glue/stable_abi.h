/* The few parts of Python's stable ABI that the glue uses, so that one build serves every interpreter and needs none.
 */
#ifndef GOCCL_STABLE_ABI_H_
#define GOCCL_STABLE_ABI_H_

#include <sys/types.h>

typedef struct PyObject PyObject;

typedef struct {
  void* buf;
  PyObject* obj;
  ssize_t len, itemsize;
  int readonly, ndim;
  char* format;
  ssize_t *shape, *strides, *suboffsets;
  void* internal;
} Py_buffer;

typedef struct {
  const char* name;
  PyObject* (*function)(PyObject* self, PyObject* const* arguments, ssize_t count);
  int flags;
  const char* doc;
} PyMethodDef;

enum { METH_FASTCALL = 0x80, PyBUF_WRITABLE = 1, PyBUF_FORMAT = 4, PyBUF_C_CONTIGUOUS = 0x38 };

extern PyObject _Py_NoneStruct;
extern PyObject* PyExc_KeyboardInterrupt;

PyObject* PyCFunction_NewEx(PyMethodDef*, PyObject* self, PyObject* module);
int PyObject_GetBuffer(PyObject*, Py_buffer*, int flags);
void PyBuffer_Release(Py_buffer*);
long long PyLong_AsLongLong(PyObject*);
unsigned long long PyLong_AsUnsignedLongLong(PyObject*);
PyObject* PyLong_FromLong(long);
void Py_DecRef(PyObject* orNull);
PyObject* PyErr_Occurred(void);
int PyErr_ExceptionMatches(PyObject*);
void PyErr_Clear(void);
int PyErr_CheckSignals(void);
void PyErr_Fetch(PyObject** type, PyObject** value, PyObject** traceback);
void PyErr_Restore(PyObject* type, PyObject* value, PyObject* traceback);
void* PyEval_SaveThread(void);
void PyEval_RestoreThread(void*);
int PyGILState_Ensure(void);
void PyGILState_Release(int);

#endif
