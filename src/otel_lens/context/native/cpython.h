/* The part of CPython's C interface that the publisher uses, so that one build serves every version
 * and needs no Python headers. All of it is the stable ABI, except the context functions: those are
 * public, and have not changed since they appeared. */
#pragma once
#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>

typedef struct object {
	ssize_t references;
	struct object *type;
} PyObject;

typedef struct {
	const char *name;
	void *function;
	int flags;
	const char *doc;
} PyMethodDef;

typedef struct {
	PyObject base;
	void *init;
	ssize_t index;
	PyObject *copy;
	const char *name, *doc;
	ssize_t size;
	PyMethodDef *methods;
	void *slots, *traverse, *clear, *free;
} PyModuleDef;

enum { METH_VARARGS = 1, METH_KEYWORDS = 2, METH_NOARGS = 4, METH_O = 8, METH_FASTCALL = 0x80 };
enum { Py_tp_init = 60, PYTHON_ABI_VERSION = 3 };

extern PyObject _Py_NoneStruct, PyCFunction_Type, PyWrapperDescr_Type, *PyExc_RuntimeError;
#define Py_None (&_Py_NoneStruct)

void Py_IncRef(PyObject *);
void Py_DecRef(PyObject *);
int Py_AtExit(void (*)(void));
int _PyArg_ParseTuple_SizeT(PyObject *, const char *, ...);
PyObject *PyBool_FromLong(long);
PyObject *PyCapsule_New(void *, const char *, void (*)(PyObject *));
void *PyCapsule_GetPointer(PyObject *, const char *);
void *PyCFunction_GetFunction(PyObject *);
PyObject *PyCFunction_NewEx(PyMethodDef *, PyObject *, PyObject *);
PyObject *PyDict_GetItem(PyObject *, PyObject *);
PyObject *PyDict_GetItemString(PyObject *, const char *);
int PyDict_SetItemString(PyObject *, const char *, PyObject *);
void PyErr_Clear(void);
void PyErr_Fetch(PyObject **, PyObject **, PyObject **);
PyObject *PyErr_Format(PyObject *, const char *, ...);
PyObject *PyErr_Occurred(void);
void PyErr_Restore(PyObject *, PyObject *, PyObject *);
void *PyInterpreterState_Get(void);
unsigned long long PyLong_AsUnsignedLongLongMask(PyObject *);
PyObject *PyLong_FromLong(long);
PyObject *PyModule_Create2(PyModuleDef *, int);
PyObject *PyNumber_Rshift(PyObject *, PyObject *);
PyObject *PyObject_CallFunctionObjArgs(PyObject *, ...);
PyObject *PyObject_CallObject(PyObject *, PyObject *);
PyObject *PyObject_GetAttr(PyObject *, PyObject *);
int PyObject_IsTrue(PyObject *);
int PyObject_SetAttr(PyObject *, PyObject *, PyObject *);
int PySet_Add(PyObject *, PyObject *);
int PySet_Contains(PyObject *, PyObject *);
ssize_t PySet_Size(PyObject *);
void *PyThreadState_Get(void);
PyObject *PyThreadState_GetDict(void);
uint64_t PyThreadState_GetID(void *);
PyObject *PyTuple_GetItem(PyObject *, ssize_t);
void *PyType_GetSlot(PyObject *, int);
int PyType_IsSubtype(PyObject *, PyObject *);
PyObject *PyUnicode_InternFromString(const char *);

PyObject *PyContext_CopyCurrent(void);
int PyContext_Enter(PyObject *);
int PyContext_Exit(PyObject *);
int PyContextVar_Get(PyObject *, PyObject *, PyObject **);
__attribute__((weak)) int PyContext_AddWatcher(int (*)(int, PyObject *)); /* 3.14 and later */

static inline PyObject *none(void)
{
	Py_IncRef(Py_None);
	return Py_None;
}
