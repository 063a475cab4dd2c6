/* The module `recorders.capture._c_writer`. */
#include "writer.h"

#include <pthread.h>

static PyObject *wrap_record(PyObject *module, PyObject *original)
{
    return new_function(module, record, original, NULL);
}

static PyObject *wrap_record_at(PyObject *module, PyObject *original)
{
    return new_function(module, record_at, original, NULL);
}

static PyObject *wrap_cached(PyObject *module, PyObject *args)
{
    PyObject *original, *cache;
    if (!PyArg_ParseTuple(args, "OO!", &original, &PyDict_Type, &cache)) {
        return NULL;
    }
    return new_function(module, find_block, original, cache);
}

static PyObject *read_clock(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
    return PyLong_FromLongLong(monotonic_ns());
}

static PyMethodDef functions[] = {
    {"wrap_record", wrap_record, METH_O, "Returns the C version of `record`."},
    {"wrap_record_at", wrap_record_at, METH_O, "Returns the C version of `record_at`."},
    {"wrap_cached", wrap_cached, METH_VARARGS, "Returns the C version of `phase` or `section`."},
    {"attach", attach, METH_VARARGS, "Takes a writer and a clock. Either may be None."},
    {"expect_observer", expect_observer, METH_NOARGS, "Has C look for the writer's observer."},
    {"monotonic_ns", read_clock, METH_NOARGS, "Reads the clock that events get their time from."},
    {NULL, NULL, 0, NULL},
};

static void count_fork(void)
{
    fork_count++;
}

static void watch_forks(void)
{
    pthread_atfork(NULL, NULL, count_fork);
}

static int exec_module(PyObject *module)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    static const char *const names[OBJECT_COUNT] = {
        [STR_APPEND] = "append",
        [STR_BUFFER] = "buffer",
        [STR_DETACH] = "detach",
        [STR_NDIM] = "ndim",
        [STR_NUMBER_OR_DEFER] = "number_or_defer",
        [STR_OBSERVER] = "observer",
        [STR_REQUIRES_GRAD] = "requires_grad",
        [STR_SPAN_EVENT] = "span_event",
        [STR_VERSION] = "_version",
    };
    pthread_once(&once, watch_forks);
    PyObject **objects = ((State *)PyModule_GetState(module))->objects;
    for (int index = 0; index < OBJECT_COUNT; index++) {
        if (names[index] && !(objects[index] = PyUnicode_InternFromString(names[index]))) {
            return -1;
        }
    }
    if (!(objects[CURRENT] = Py_BuildValue("[O]", Py_None)) ||
        !(objects[CURSOR_TYPE] = PyType_FromModuleAndSpec(module, &cursor_spec, NULL)) ||
        !(objects[FUNCTION_TYPE] = PyType_FromModuleAndSpec(module, &function_spec, NULL)) ||
        PyModule_AddObjectRef(module, "Cursor", objects[CURSOR_TYPE]) < 0) {
        return -1;
    }
    PyObject *marker_type = PyType_FromModuleAndSpec(module, &marker_spec, NULL);
    int status = PyModule_AddObjectRef(module, "Marker", marker_type);
    Py_XDECREF(marker_type);
    return status < 0 ? -1 : PyModule_AddStringConstant(module, "SOURCE_CHECKSUM", SOURCE_CHECKSUM);
}

static int traverse_module(PyObject *module, visitproc visit, void *arg)
{
    PyObject **objects = ((State *)PyModule_GetState(module))->objects;
    for (int index = 0; index < OBJECT_COUNT; index++) {
        Py_VISIT(objects[index]);
    }
    return 0;
}

static int clear_module(PyObject *module)
{
    State *state = PyModule_GetState(module);
    set_target(state, NULL);
    Py_CLEAR(state->objects[CURRENT]);
    Py_CLEAR(state->objects[CURSOR_TYPE]);
    Py_CLEAR(state->objects[FUNCTION_TYPE]);
    return 0;
}

/* The names go only now, since a cursor may still be used after the module is cleared. */
static void free_module(void *module)
{
    clear_module(module);
    PyObject **objects = ((State *)PyModule_GetState(module))->objects;
    for (int index = 0; index < OBJECT_COUNT; index++) {
        Py_CLEAR(objects[index]);
    }
}

static PyModuleDef_Slot module_slots[] = {
    {Py_mod_exec, exec_module},
#ifdef Py_GIL_DISABLED
    {Py_mod_gil, Py_MOD_GIL_NOT_USED},
#endif
    {0, NULL},
};

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "recorders.capture._c_writer",
    .m_doc = "The hot path in C.",
    .m_size = sizeof(State),
    .m_methods = functions,
    .m_slots = module_slots,
    .m_traverse = traverse_module,
    .m_clear = clear_module,
    .m_free = free_module,
};

PyMODINIT_FUNC PyInit__c_writer(void)
{
    return PyModuleDef_Init(&definition);
}
