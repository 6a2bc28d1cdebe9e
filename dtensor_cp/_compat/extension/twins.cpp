// The entry points. See Note [Twins].
#include "shortcuts.h"

namespace dtensor_cp {

template <class Twin>
PyObject* run(PyObject* capsule, PyObject* const* arguments, Py_ssize_t count) {
    HANDLE_TH_ERRORS
    TORCH_CHECK_TYPE(count == Twin::ARGUMENTS, Twin::NAME, " got ", count, " arguments.");
    return (*(const Twin*)PyCapsule_GetPointer(capsule, nullptr))(arguments).release().ptr();
    END_HANDLE_TH_ERRORS
}

template <class Twin>
PyObject* new_function(PyObject* given) {
    HANDLE_TH_ERRORS
    static PyMethodDef method = {Twin::NAME, (PyCFunction)(void*)run<Twin>, METH_FASTCALL, nullptr};
    pybind11::capsule capsule(new Twin(given), [](void* twin) { delete (Twin*)twin; });
    return PyCFunction_New(&method, capsule.ptr());
    END_HANDLE_TH_ERRORS
}

#define EXPORTED extern "C" __attribute__((visibility("default")))
EXPORTED PyObject* twin_of_attach(PyObject* given) { return new_function<Attach>(given); }
EXPORTED PyObject* twin_of_take(PyObject* given) { return new_function<Take>(given); }

}  // namespace dtensor_cp
