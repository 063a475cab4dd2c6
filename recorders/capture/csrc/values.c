/* Values that are neither floats nor ints, such as tensors. See ../tensor_reader.py. */
#include "writer.h"

/* As `ValueKind` there. */
enum { UNKNOWN_KIND, HOST_NUMBER, DEVICE_ARRAY, TORCH_TENSOR };

/* Clears an `Exception`. Returns false for another, such as KeyboardInterrupt, which must go on. */
static bool clear_error(void)
{
    if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception)) {
        return false;
    }
    PyErr_Clear();
    return true;
}

/* Returns a new reference to a tensor that has no graph, or NULL on an exception. */
static PyObject *without_graph(State *state, PyObject *tensor)
{
    PyObject *requires_grad = PyObject_GetAttr(tensor, state->objects[STR_REQUIRES_GRAD]);
    if (!requires_grad) {
        return NULL;
    }
    bool has_graph = requires_grad != Py_False;
    Py_DECREF(requires_grad);
    return has_graph ? PyObject_CallMethodObjArgs(tensor, state->objects[STR_DETACH], NULL)
                     : Py_NewRef(tensor);
}

/* Puts an array of no dimensions in the reader's queue, and says whether it did. If it did not, an
 * exception may be set. */
static bool defer(State *state, Target *target, PyObject *key, PyObject *value, bool is_tensor)
{
    if (take_int(PyObject_GetAttr(value, state->objects[STR_NDIM])) != 0 ||
        PyObject_Size(target->waiting_values) >= target->max_waiting_values) {
        return false;
    }
    PyObject *held = is_tensor ? without_graph(state, value) : Py_NewRef(value);
    if (!held) {
        return false;
    }
    PyObject *version = is_tensor ? PyObject_GetAttr(held, state->objects[STR_VERSION]) : NULL;
    PyObject *ident = clear_error() ? PyLong_FromUnsignedLong(PyThread_get_thread_ident()) : NULL;
    PyObject *item = ident ? PyTuple_Pack(4, key, held, version ? version : Py_None, ident) : NULL;
    PyObject *result = NULL;
    if (item) {
        PyObject *append = state->objects[STR_APPEND];
        result = PyObject_CallMethodObjArgs(target->waiting_values, append, item, NULL);
    }
    bool is_deferred = result != NULL;
    Py_XDECREF(result);
    Py_XDECREF(item);
    Py_XDECREF(ident);
    Py_XDECREF(version);
    Py_DECREF(held);
    return is_deferred;
}

/* Takes a float, None or NULL, and returns as `convert_value` does. */
static int take_number(PyObject *result, double *number)
{
    if (!result) {
        return -1;
    }
    bool is_number = PyFloat_Check(result);
    if (is_number) {
        *number = PyFloat_AsDouble(result);
    }
    Py_DECREF(result);
    return is_number;
}

/* Returns 1 with the number, 0 if it is to be read later or was dropped, and -1 on an exception. */
int convert_value(State *state, Target *target, const ValueKey *key, PyObject *value,
                  double *number)
{
    PyObject *known = dict_item(target->value_kinds, (PyObject *)Py_TYPE(value));
    int64_t kind = known ? take_int(known) : UNKNOWN_KIND;
    if (kind == HOST_NUMBER && take_number(PyNumber_Float(value), number) > 0) {
        return 1;
    }
    if (!clear_error()) {
        return -1;
    }
    PyObject *tuple = Py_BuildValue("LLLO", (long long)key->mono_ns, (long long)key->thread,
                                    (long long)key->step, key->name);
    if (!tuple) {
        return -1;
    }
    int status;
    if (kind >= DEVICE_ARRAY && defer(state, target, tuple, value, kind == TORCH_TENSOR)) {
        status = 0;
    } else if (clear_error()) {
        PyObject *method = state->objects[STR_NUMBER_OR_DEFER];
        status = take_number(
            PyObject_CallMethodObjArgs(target->tensors, method, tuple, value, NULL), number);
    } else {
        status = -1;
    }
    Py_DECREF(tuple);
    return status;
}
