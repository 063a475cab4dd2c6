/* The module `recorders.capture._c_writer`. A test holds its docstrings to the Python writer's. */
#include "writer.h"

#include <pthread.h>

PyDoc_STRVAR(
    record_doc,
    "record($module, event=None, step=None, /, **values)\n--\n\n"
    "Records that an event happened now. Does nothing before `initialize`, and never raises.\n"
    "\n"
    "It is safe on any thread and in signal handlers.\n"
    "\n"
    "Args:\n"
    "    event: An `Event`, its name, or a member of another enum with that name.\n"
    "    step: The optimizer step. It is converted at once, so it should not live on a device.\n"
    "    **values: Numbers to keep with the event. Tensors are read later, on another thread.\n"
    "        `event=` and `step=` stand for the two arguments above where those are not given, and\n"
    "        are ordinary values otherwise.");

PyDoc_STRVAR(
    record_at_doc,
    "record_at($module, monotonic_ns=None, event=None, step=None, /, *, on_thread=None, **values)"
    "\n--\n\n"
    "Records an event that happened earlier. It is otherwise like `record`.\n"
    "\n"
    "Args:\n"
    "    monotonic_ns: A `time.monotonic_ns()`. An event cannot go before the training thread's\n"
    "        previous step or phase event, and is then counted from there.\n"
    "    event: As for `record`.\n"
    "    step: As for `record`.\n"
    "    on_thread: A `threading.get_ident()`, to record the event for another thread.\n"
    "    **values: As for `record`.");

PyDoc_STRVAR(
    phase_doc,
    "phase($module, /, name)\n--\n\n"
    "Returns a context manager and decorator that marks time that is not training.\n"
    "\n"
    "Args:\n"
    "    name: A built-in phase, such as `data_loading`. Any other name makes a custom phase.");

PyDoc_STRVAR(
    section_doc,
    "section($module, /, name)\n--\n\n"
    "Returns a context manager and decorator that times a part of a step. It stays productive.\n"
    "\n"
    "Args:\n"
    "    name: Any name. `sync` means waiting for other ranks.");

static void replace(PyObject **place, PyObject *object)
{
    PyObject *old = *place;
    *place = Py_NewRef(object);
    Py_XDECREF(old);
}

static PyObject *use_blocks(PyObject *module, PyObject *args)
{
    PyObject **state = PyModule_GetState(module);
    PyObject *phases, *make_phase, *sections, *make_section;
    if (!PyArg_ParseTuple(args, "O!OO!O", &PyDict_Type, &phases, &make_phase, &PyDict_Type,
                          &sections, &make_section)) {
        return NULL;
    }
    replace(&state[PHASES], phases);
    replace(&state[MAKE_PHASE], make_phase);
    replace(&state[SECTIONS], sections);
    replace(&state[MAKE_SECTION], make_section);
    return Py_NewRef(Py_None);
}

static PyObject *read_clock(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
    return PyLong_FromLongLong(monotonic_ns());
}

#define FAST_FUNCTION(name) \
    {#name, (PyCFunction)(void (*)(void))name, METH_FASTCALL | METH_KEYWORDS, name##_doc}

static PyMethodDef functions[] = {
    FAST_FUNCTION(record),
    FAST_FUNCTION(record_at),
    FAST_FUNCTION(phase),
    FAST_FUNCTION(section),
    {"attach", attach, METH_O, "Sends events to that writer's ring, or nowhere."},
    {"use_blocks", use_blocks, METH_VARARGS, "Tells `phase` and `section` where blocks are kept."},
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
    static const char *const names[STATE_SIZE] = {
        [STR_BUFFER] = "buffer",
        [STR_NUMBER_OR_DEFER] = "number_or_defer",
        [STR_OBSERVER] = "observer",
        [STR_RECORD] = "record",
        [STR_SPAN_EVENT] = "span_event",
    };
    pthread_once(&once, watch_forks);
    PyObject **state = PyModule_GetState(module);
    for (int index = 0; index < STATE_SIZE; index++) {
        if (names[index] && !(state[index] = PyUnicode_InternFromString(names[index]))) {
            return -1;
        }
    }
    if (!(state[CURRENT] = Py_BuildValue("[O]", Py_None)) ||
        !(state[CURSOR_TYPE] = PyType_FromModuleAndSpec(module, &cursor_spec, NULL)) ||
        PyModule_AddObjectRef(module, "Cursor", state[CURSOR_TYPE]) < 0) {
        return -1;
    }
    PyObject *marker_type = PyType_FromModuleAndSpec(module, &marker_spec, NULL);
    int status = PyModule_AddObjectRef(module, "Marker", marker_type);
    Py_XDECREF(marker_type);
    return status < 0 ? -1 : PyModule_AddStringConstant(module, "SOURCE_CHECKSUM", SOURCE_CHECKSUM);
}

static int traverse_module(PyObject *module, visitproc visit, void *arg)
{
    PyObject **state = PyModule_GetState(module);
    for (int index = 0; index < STATE_SIZE; index++) {
        Py_VISIT(state[index]);
    }
    return 0;
}

static int clear_module(PyObject *module)
{
    PyObject **state = PyModule_GetState(module);
    for (int index = 0; index < STATE_SIZE; index++) {
        Py_CLEAR(state[index]);
    }
    return 0;
}

static void free_module(void *module)
{
    clear_module(module);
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
    .m_size = STATE_SIZE * sizeof(PyObject *),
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
