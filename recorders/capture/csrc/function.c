/* A callable that stands for a Python function, and calls it for whatever C does not handle.
 *
 * Unlike a built-in function it has a `__dict__`, so it can take on the Python function's name,
 * docstring and signature.
 */
#include "writer.h"

#include <structmember.h>

/* Vectorcall joined the stable ABI in 3.12. It is the same in 3.10 and 3.11. */
#ifndef Py_TPFLAGS_HAVE_VECTORCALL
#define Py_TPFLAGS_HAVE_VECTORCALL (1UL << 11)
#endif

/* Passes a call on to the Python function. */
PyObject *call_original(Function *function, PyObject *const *args, size_t count, PyObject *keywords)
{
    PyObject *tuple = PyTuple_New(count);
    for (size_t index = 0; tuple && index < count; index++) {
        PyTuple_SetItem(tuple, index, Py_NewRef(args[index]));
    }
    PyObject *dict = tuple ? PyDict_New() : NULL;
    for (Py_ssize_t index = 0; dict && keywords && index < Py_SIZE(keywords); index++) {
        if (PyDict_SetItem(dict, PyTuple_GetItem(keywords, index), args[count + index]) < 0) {
            Py_CLEAR(dict);
        }
    }
    PyObject *result = dict ? PyObject_Call(function->original, tuple, dict) : NULL;
    Py_XDECREF(dict);
    Py_XDECREF(tuple);
    return result;
}

/* `cache` may be NULL. */
PyObject *new_function(PyObject *module, Vectorcall call, PyObject *original, PyObject *cache)
{
    State *state = PyModule_GetState(module);
    PyTypeObject *type = (PyTypeObject *)state->objects[FUNCTION_TYPE];
    Function *function = (Function *)PyType_GenericAlloc(type, 0);
    if (function) {
        function->call = call;
        function->state = state;
        function->module = Py_NewRef(module);
        function->original = Py_NewRef(original);
        function->cache = Py_XNewRef(cache);
    }
    return (PyObject *)function;
}

/* Only an explicit `__call__` comes this way. */
static PyObject *function_call(PyObject *self, PyObject *args, PyObject *keywords)
{
    return PyObject_Call(((Function *)self)->original, args, keywords);
}

/* It does not bind. Having this makes `inspect` and `help` take it for a routine. */
static PyObject *function_get(PyObject *self, PyObject *Py_UNUSED(owner), PyObject *Py_UNUSED(type))
{
    return Py_NewRef(self);
}

static PyObject *function_repr(PyObject *self)
{
    return PyUnicode_FromFormat("<C version of %R>", ((Function *)self)->original);
}

/* It pickles by name, as a function does. */
static PyObject *function_reduce(PyObject *self, PyObject *Py_UNUSED(args))
{
    return PyObject_GetAttrString(self, "__qualname__");
}

static int function_traverse(PyObject *self, visitproc visit, void *arg)
{
    Function *function = (Function *)self;
    Py_VISIT(Py_TYPE(self));
    Py_VISIT(function->module);
    Py_VISIT(function->original);
    Py_VISIT(function->cache);
    Py_VISIT(function->dict);
    return 0;
}

static void function_dealloc(PyObject *self)
{
    Function *function = (Function *)self;
    PyObject *type = (PyObject *)Py_TYPE(self);
    PyObject_GC_UnTrack(self);
    if (function->weak_references) {
        PyObject_ClearWeakRefs(self);
    }
    Py_XDECREF(function->module);
    Py_XDECREF(function->original);
    Py_XDECREF(function->cache);
    Py_XDECREF(function->dict);
    PyObject_GC_Del(self);
    Py_DECREF(type);
}

static PyMemberDef function_members[] = {
    {"__vectorcalloffset__", T_PYSSIZET, offsetof(Function, call), READONLY, NULL},
    {"__dictoffset__", T_PYSSIZET, offsetof(Function, dict), READONLY, NULL},
    {"__weaklistoffset__", T_PYSSIZET, offsetof(Function, weak_references), READONLY, NULL},
    {NULL, 0, 0, 0, NULL},
};

static PyGetSetDef function_getters[] = {
    {"__dict__", PyObject_GenericGetDict, PyObject_GenericSetDict, NULL, NULL},
    {NULL, NULL, NULL, NULL, NULL},
};

static PyMethodDef function_methods[] = {
    {"__reduce__", function_reduce, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyType_Slot function_slots[] = {
    {Py_tp_call, function_call},
    {Py_tp_descr_get, function_get},
    {Py_tp_repr, function_repr},
    {Py_tp_traverse, function_traverse},
    {Py_tp_dealloc, function_dealloc},
    {Py_tp_members, function_members},
    {Py_tp_getset, function_getters},
    {Py_tp_methods, function_methods},
    {0, NULL},
};

PyType_Spec function_spec = {
    .name = "recorders.capture._c_writer.Function",
    .basicsize = sizeof(Function),
    .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_HAVE_VECTORCALL |
             Py_TPFLAGS_IMMUTABLETYPE | Py_TPFLAGS_DISALLOW_INSTANTIATION,
    .slots = function_slots,
};
