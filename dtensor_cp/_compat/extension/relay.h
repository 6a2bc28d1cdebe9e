// The twin of `_tensor/relay.py`.
#pragma once

#include <torch/csrc/autograd/function.h>

#include "python.h"

namespace torch::autograd {
// Their own header takes seconds to compile.
PyTypeObject* _initFunctionPyTypeObject(PyTypeObject&, const char*, PyGetSetDef*, PyMethodDef*);
void registerCppFunction(const std::type_info&, PyTypeObject*);
PyObject* functionToPyObject(const decltype(Edge::function)& node);
}  // namespace torch::autograd

namespace dtensor_cp {

using torch::autograd::variable_list;

class Relay : public torch::autograd::Node {
   public:
    Relay(const at::Tensor& source, Borrowed backward, Borrowed state, bool wants_zeros)
        : Node(torch::autograd::edge_list{torch::autograd::impl::gradient_edge(source)}),
          backward_(backward.inc_ref()),
          state_(state.inc_ref()),
          wants_zeros_(wants_zeros) {}

    ~Relay() override {
        if (!Py_IsInitialized()) return;
        pybind11::gil_scoped_acquire gil;
        backward_.dec_ref();
        state_.dec_ref();
    }

    static constexpr const char* NAME = "_RelayBackward";
    static inline std::string refusal;

    std::string name() const override { return NAME; }

    void compiled_args(torch::dynamo::autograd::CompiledNodeArgs&) const override {
        TORCH_CHECK_NOT_IMPLEMENTED(false, refusal);
    }

   private:
    variable_list apply(variable_list&& grads) override {
        if (wants_zeros_ && !grads[0].defined()) grads[0] = input_metadata(0).zeros_like();
        pybind11::gil_scoped_acquire gil;
        Owned passed = call(backward_, state_, checked(THPVariable_Wrap(grads[0])));
        return {passed.is_none() ? at::Tensor() : tensor_of(passed)};
    }

    const Borrowed backward_, state_;
    const bool wants_zeros_;
};

// torch 2.11 holds nodes by `shared_ptr`, and later releases by `intrusive_ptr`.
template <class Kind, class... Arguments>
decltype(torch::autograd::Edge::function) new_node(const Arguments&... arguments) {
    if constexpr (std::is_base_of_v<c10::intrusive_ptr_target, Kind>)
        return c10::make_intrusive<Kind>(arguments...);
    else
        return std::make_shared<Kind>(arguments...);
}

// Forward-mode gradients, `torch.func` and the tracer have their own ways with a Python node.
inline bool takes_relay(const at::Tensor& source) {
    auto included = c10::impl::tls_local_dispatch_key_set().included_;
    return c10::GradMode::is_enabled() && source.requires_grad() && !source._fw_grad(0).defined() &&
           !included.has(c10::DispatchKey::FuncTorchDynamicLayerFrontMode) &&
           !included.has(c10::DispatchKey::Tracer);
}

inline Owned attach(at::Tensor result, const at::Tensor& source, Borrowed backward, Borrowed state,
                    bool wants_zeros) {
    auto node = new_node<Relay>(source, backward, state, wants_zeros);
    torch::autograd::create_gradient_edge(result, node);
    return checked(torch::autograd::functionToPyObject(node));
}

class Attach {
   public:
    static constexpr const char* NAME = "attach";
    static constexpr int ARGUMENTS = 5;

    explicit Attach(Borrowed given) : original(given["original"]) {
        static PyTypeObject type = {PyVarObject_HEAD_INIT(nullptr, 0)};
        if (type.tp_name) return;
        torch::autograd::_initFunctionPyTypeObject(type, Relay::NAME, nullptr, nullptr);
        torch::autograd::registerCppFunction(typeid(Relay), &type);
        Relay::refusal = given["refusal"].cast<std::string>();
        given["node_class"].attr("register")(Borrowed((PyObject*)&type));
    }

    Owned operator()(PyObject* const* arguments) const {
        const at::Tensor &result = tensor_of(arguments[0]), &source = tensor_of(arguments[1]);
        if (!takes_relay(source))
            return checked(PyObject_Vectorcall(original.ptr(), arguments, ARGUMENTS, nullptr));
        return attach(result, source, arguments[2], arguments[3], is_true(arguments[4]));
    }

   private:
    const Owned original;
};

}  // namespace dtensor_cp
