// Python's objects, without the cost of pybind11's conversions.
#pragma once

#include <torch/csrc/autograd/python_variable.h>

namespace dtensor_cp {

using Owned = pybind11::object;
using Borrowed = pybind11::handle;

// As autograd's engine wants a Python exception, which may cross threads.
[[noreturn]] inline void throw_pending() {
    python_error error;
    error.persist();
    throw error;
}

inline Owned checked(PyObject* result) {
    if (!result) throw_pending();
    return pybind11::reinterpret_steal<Owned>(result);
}

inline Owned owned(Borrowed value) { return pybind11::reinterpret_borrow<Owned>(value); }
inline Borrowed boolean(bool value) { return value ? Py_True : Py_False; }
inline Borrowed class_of(Borrowed value) { return (PyObject*)Py_TYPE(value.ptr()); }

inline bool answer(int status) { return status < 0 ? (throw_pending(), false) : status; }
inline bool is_true(Borrowed value) { return answer(PyObject_IsTrue(value.ptr())); }
inline bool is_in(Borrowed set, Borrowed value) {
    return answer(PySet_Contains(set.ptr(), value.ptr()));
}

// A slot or a property of a class. Looking it up on each use would cost as much as Python does.
class Field {
   public:
    Field(Borrowed owner, const char* name) : descriptor(owner.attr(name)) {
        TORCH_CHECK_TYPE(kind()->tp_descr_get && kind()->tp_descr_set, name, " must be a slot.");
    }

    Owned operator()(Borrowed object) const {
        return checked(kind()->tp_descr_get(descriptor.ptr(), object.ptr(), nullptr));
    }
    void set(Borrowed object, Borrowed value) const {
        answer(kind()->tp_descr_set(descriptor.ptr(), object.ptr(), value.ptr()));
    }

   private:
    PyTypeObject* kind() const { return Py_TYPE(descriptor.ptr()); }
    const Owned descriptor;
};

// Members of a twin, from the dict that it is `given`.
#define GIVEN(name) const Owned name = given[#name]
#define FIELD(name) const Field name{own_class, #name};
#define FIELDS(name, class_name, fields) \
    const struct {                       \
        const Owned own_class;           \
        fields                           \
    } name{given[class_name]};

template <class... Arguments>
Owned call(Borrowed function, const Arguments&... arguments) {
    std::array<PyObject*, sizeof...(Arguments)> given = {Borrowed(arguments).ptr()...};
    return checked(PyObject_Vectorcall(function.ptr(), given.data(), given.size(), nullptr));
}

inline const at::Tensor& tensor_of(Borrowed value) {
    TORCH_CHECK_TYPE(THPVariable_Check(value.ptr()), "dtensor_cp expected a tensor.");
    return THPVariable_Unpack(value.ptr());
}

// The items of a tuple or a list, for as long as no Python code changes it.
inline c10::ArrayRef<PyObject*> items_of(Borrowed values) {
    PyObject* own = values.ptr();
    TORCH_CHECK_TYPE(PyTuple_Check(own) || PyList_Check(own), "dtensor_cp expected a sequence.");
    return {PySequence_Fast_ITEMS(own), size_t(PySequence_Fast_GET_SIZE(own))};
}

template <class Items>
Owned tuple_of(const Items& items) {
    Owned tuple = checked(PyTuple_New(items.size()));
    for (size_t i = 0; i < items.size(); i++)
        PyTuple_SET_ITEM(tuple.ptr(), i, Borrowed(items[i]).inc_ref().ptr());
    return tuple;
}

inline Owned integers(c10::IntArrayRef values) {
    c10::SmallVector<Owned, 8> items;
    for (int64_t value : values) items.push_back(checked(PyLong_FromLongLong(value)));
    return tuple_of(items);
}

inline bool are_equal(c10::IntArrayRef values, Borrowed integers) {
    auto items = items_of(integers);
    return std::equal(values.begin(), values.end(), items.begin(), items.end(),
                      [](int64_t a, PyObject* b) { return a == PyLong_AsLongLong(b); });
}

}  // namespace dtensor_cp
