// The twin of `take` in `_tensor/shortcuts.py`.
//
// Only Python stores shortcuts. So if the keys of the two ever differ, this one finds none.
#pragma once

#include <c10/util/ScopeExit.h>

#include "relay.h"

namespace dtensor_cp {

class Take {
   public:
    static constexpr const char* NAME = "take";
    static constexpr int ARGUMENTS = 3;

    explicit Take(Borrowed given) : given(owned(given)) {}

    Owned operator()(PyObject* const* arguments) const {
        Borrowed func = arguments[0], args = arguments[1], kwargs = arguments[2];
        Key key;
        key.add(func, boolean(c10::GradMode::is_enabled()),
                boolean(c10::InferenceMode::is_enabled()), call(is_any_autocast_enabled));
        if (!describe_call(args, kwargs, key) || !key.first_sharded)
            return call(original, func, args, kwargs);
        Owned known = memo.shortcuts(context.memo(x._context(key.first_sharded)));
        Owned found = owned(PyDict_GetItemWithError(known.ptr(), tuple_of(key.parts).ptr()));
        if (PyErr_Occurred()) throw_pending();
        return found ? run(found, key.tensors) : pybind11::none();
    }

   private:
    const Owned given;
    GIVEN(original);
    GIVEN(plain);
    GIVEN(constants);
    GIVEN(sequences);
    GIVEN(is_any_autocast_enabled);
    GIVEN(shard_of);
    GIVEN(share);
    GIVEN(move);
    GIVEN(result);
    GIVEN(make_wrapper);
    GIVEN(strided);
    GIVEN(grad_shard);
    GIVEN(note_view);
    // clang-format off
    FIELDS(x, "ShardedDTensor", FIELD(_shard) FIELD(_form) FIELD(_context) FIELD(_node)
                                FIELD(_aliases) FIELD(_viewed))
    FIELDS(tensor, "Tensor", FIELD(dtype) FIELD(device))
    FIELDS(aliases, "Aliases", FIELD(may_be_stale))
    FIELDS(context, "Context", FIELD(memo) FIELD(ranks))
    FIELDS(memo, "Memo", FIELD(shortcuts))
    FIELDS(form, "Form", FIELD(split) FIELD(shape) FIELD(strides) FIELD(dtype))
    FIELDS(shortcut, "Shortcut", FIELD(func) FIELD(in_list) FIELD(rest) FIELD(kwargs) FIELD(cuts)
                                 FIELD(anchor) FIELD(form) FIELD(own_strides) FIELD(is_alias)
                                 FIELD(is_view))
    // clang-format on

    struct Key {
        c10::SmallVector<Owned, 32> parts;
        c10::SmallVector<Owned, 4> tensors;
        Borrowed first_sharded;

        template <class... Parts>
        void add(const Parts&... more) {
            (parts.push_back(owned(more)), ...);
        }
    };

    bool is_sharded(Borrowed value) const { return class_of(value).is(x.own_class); }

    bool describe_call(Borrowed args, Borrowed kwargs, Key& key) const {
        if (kwargs.is_none()) return describe_all(items_of(args), key);
        if (!PyDict_CheckExact(kwargs.ptr())) return false;
        Owned names = checked(PyDict_Keys(kwargs.ptr()));
        Owned values = checked(PyDict_Values(kwargs.ptr()));
        for (Borrowed name : items_of(names)) key.add(name);
        return describe_all(items_of(args), key) && describe_all(items_of(values), key);
    }

    bool describe_all(c10::ArrayRef<PyObject*> values, Key& key) const {
        for (PyObject* value : values)
            if (!describe(value, key)) return false;
        return true;
    }

    bool describe(Borrowed value, Key& key) const {
        Borrowed kind = class_of(value);
        if (PyLong_CheckExact(value.ptr())) {
            key.add(value);
        } else if (is_sharded(value)) {
            key.add(x._form(value));
            key.tensors.push_back(owned(value));
            if (!key.first_sharded) key.first_sharded = value;
        } else if (is_in(constants, kind)) {
            key.add(kind, value);
        } else if (is_in(plain, kind) && tensor_of(value).layout() == at::kStrided) {
            const at::Tensor& own = tensor_of(value);
            key.add(integers(own.sizes()), integers(own.strides()), tensor.dtype(value));
            key.tensors.push_back(owned(value));
        } else if (PyFloat_CheckExact(value.ptr())) {
            key.add(kind, value.attr("hex")());
        } else if (PySlice_Check(value.ptr())) {
            auto* slice = (PySliceObject*)value.ptr();
            return describe_items(kind, {slice->start, slice->stop, slice->step}, key);
        } else {
            return is_in(sequences, kind) && describe_items(kind, items_of(value), key);
        }
        return true;
    }

    bool describe_items(Borrowed kind, c10::ArrayRef<PyObject*> items, Key& key) const {
        if (Py_EnterRecursiveCall("")) throw_pending();  // a list may hold itself
        auto leave = c10::make_scope_exit(Py_LeaveRecursiveCall);
        key.add(kind, checked(PyLong_FromSize_t(items.size())));
        return describe_all(items, key);
    }

    Owned run(Borrowed found, c10::ArrayRef<Owned> tensors) const {
        Owned anchor = tensors.at(PyLong_AsSize_t(shortcut.anchor(found).ptr()));
        Owned own_context = x._context(anchor), cuts = shortcut.cuts(found);
        c10::SmallVector<Owned, 8> operands;
        for (size_t i = 0; i < tensors.size(); i++)
            operands.push_back(operand(tensors[i], items_of(cuts).at(i), own_context));
        Owned first = operands[0], rest = shortcut.rest(found), kwargs = shortcut.kwargs(found);
        if (is_true(shortcut.in_list(found)))
            operands = {checked(PySequence_List(tuple_of(operands).ptr()))};
        for (Borrowed value : items_of(rest)) operands.push_back(owned(value));
        Owned shard = checked(PyObject_Call(shortcut.func(found).ptr(), tuple_of(operands).ptr(),
                                            is_true(kwargs) ? kwargs.ptr() : nullptr));
        if (shard.is(first) && tensors[0].is(anchor)) return anchor;

        Owned own_form = shortcut.form(found);
        bool is_alias = is_true(shortcut.is_alias(found));
        if (!is_in(plain, class_of(shard)) || !takes_relay(tensor_of(shard)) ||
            !(is_alias || are_equal(tensor_of(shard).strides(), shortcut.own_strides(found))) ||
            !tensor.dtype(shard).is(form.dtype(own_form)))
            return call(result, shard, found, anchor);
        Owned wrapper = wrap_in_graph(shard, own_form, own_context);
        if (is_alias) call(note_view, wrapper, anchor, boolean(!is_true(shortcut.is_view(found))));
        return wrapper;
    }

    Owned operand(Borrowed value, Borrowed cut, Borrowed own_context) const {
        if (is_sharded(value)) return is_ready(value) ? x._shard(value) : call(shard_of, value);
        if (cut.is_none()) return call(share, own_context, value);
        return call(move, value, Py_None, cut, context.ranks(own_context));
    }

    // Whether `shard_of` would give the shard as it is.
    bool is_ready(Borrowed value) const {
        Owned own = x._aliases(value);
        if (!own.is_none() && is_true(aliases.may_be_stale(own))) return false;
        if (!c10::GradMode::is_enabled()) return !tensor_of(x._shard(value)).requires_grad();
        const auto& node = tensor_of(value).grad_fn();
        return checked(torch::autograd::functionToPyObject(node)).is(x._node(value)) &&
               (node || !tensor_of(value).requires_grad());
    }

    // `wrap_as`, for a shard that `takes_relay`.
    Owned wrap_in_graph(Borrowed shard, Borrowed own_form, Borrowed own_context) const {
        Owned strides = form.strides(own_form), none = pybind11::none();
        Owned wrapper =
            call(make_wrapper, x.own_class, form.shape(own_form), is_true(strides) ? strides : none,
                 none, none, form.dtype(own_form), strided, tensor.device(shard));
        x._shard.set(wrapper, shard);
        x._form.set(wrapper, own_form);
        x._context.set(wrapper, own_context);
        x._aliases.set(wrapper, none);
        x._viewed.set(wrapper, none);
        Owned place = tuple_of(std::array{form.split(own_form), owned(own_context)});
        x._node.set(wrapper,
                    attach(tensor_of(wrapper), tensor_of(shard), grad_shard, place, false));
        return wrapper;
    }
};

}  // namespace dtensor_cp
