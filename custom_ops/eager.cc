// The GEMM and the two layers as C functions that Python calls through ctypes, in eager
// mode.
//
// Paddle's way into an operator costs more than the launch, and grows with every operator loaded,
// as it copies their whole table on each call. It also copies strided views, which scales may be.
#include <dlfcn.h>

#include <exception>

#include "linear.h"
#include "matmul.h"
#include "moe.h"

using PyObject = struct _object;

// How Paddle's own bindings convert tensors and errors. Its header for them needs Python's.
namespace paddle::pybind {
bool PyCheckTensor(PyObject* object);
Tensor& CastPyArg2Tensor(PyObject* object, ssize_t position);
PyObject* ToPyObject(const Tensor& tensor, bool none_if_undefined);
void ThrowExceptionToPython(std::exception_ptr error);
}  // namespace paddle::pybind

namespace qgemm::ops {
namespace {

// Python's stable ABI, found in the running interpreter: one library serves every Python.
template <class Function>
Function* python(const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_DEFAULT, name));
}

const auto tuple_item = python<PyObject*(PyObject*, ssize_t)>("PyTuple_GetItem");
const auto as_utf8 = python<const char*(PyObject*, ssize_t*)>("PyUnicode_AsUTF8AndSize");
const auto is_none = python<int(PyObject*)>("Py_IsNone");
const auto unlock_interpreter = python<void*()>("PyEval_SaveThread");
const auto lock_interpreter = python<void(void*)>("PyEval_RestoreThread");

// Hands out the items of a Python tuple in order.
class Arguments {
 public:
  explicit Arguments(PyObject* tuple) : tuple_(tuple) {}

  const char* text() { return as_utf8(next(), nullptr); }

  Tensor& view(const char* name) {
    PyObject* object = next();
    if (is_none(object)) return absent_;
    if (paddle::pybind::PyCheckTensor(object)) {
      Tensor& tensor = paddle::pybind::CastPyArg2Tensor(object, 0);
      if (tensor.is_dense_tensor()) return tensor;
    }
    fail(Error::kType, name, " must be a dense Paddle tensor");
  }

  Tensor& contiguous(const char* name) {
    Tensor& tensor = view(name);
    if (tensor.defined()) require_contiguous(tensor, name);
    return tensor;
  }

  WeightTensors weight(const WeightNames& names) {
    return {contiguous(names.data), contiguous(names.meta), view(names.scale),
            contiguous(names.bias)};
  }

 private:
  PyObject* next() { return tuple_item(tuple_, position_++); }

  PyObject* tuple_;
  ssize_t position_ = 0;
  Tensor absent_;
};

// Other threads run meanwhile: the CPU path is long, and a launch waits if the queue is full.
struct InterpreterUnlocked {
  void* const thread = unlock_interpreter();
  ~InterpreterUnlocked() { lock_interpreter(thread); }
};

Tensor eager_matmul(Arguments arguments) {
  const MatmulCall call{MatmulOptions(arguments.text()), arguments.contiguous("x"),
                        arguments.view("x_scale"),       arguments.contiguous("w"),
                        arguments.contiguous("w_meta"),  arguments.view("w_scale"),
                        arguments.contiguous("groups"),  arguments.contiguous("span_sizes"),
                        arguments.contiguous("bias")};
  Tensor& out = arguments.contiguous("out");
  const InterpreterUnlocked unlocked;
  if (!out.defined()) return matmul(call);
  matmul_into(out, call);
  out.bump_inplace_version();  // autograd must learn that a tensor it saved has changed
  return {};
}

Tensor eager_linear(Arguments arguments) {
  const LinearCall call{LinearOptions(arguments.text()), arguments.contiguous("x"),
                        arguments.weight(kLinearNames)};
  const InterpreterUnlocked unlocked;
  return linear(call);
}

Tensor eager_moe(Arguments arguments) {
  const MoeCall call{MoeOptions(arguments.text()),
                     arguments.contiguous("x"),
                     arguments.view("x_scale"),
                     arguments.contiguous("topk_ids"),
                     arguments.contiguous("topk_weights"),
                     arguments.contiguous("counts"),
                     arguments.weight(kGateUpNames),
                     arguments.weight(kDownNames)};
  const InterpreterUnlocked unlocked;
  return moe(call);
}

// Returns the tensor, None if it is undefined, or null with Python's error set.
PyObject* to_python(Tensor (*function)(Arguments), PyObject* tuple) {
  try {
    return paddle::pybind::ToPyObject(function(Arguments(tuple)), true);
  } catch (...) {
    paddle::pybind::ThrowExceptionToPython(std::current_exception());
    return nullptr;
  }
}

}  // namespace
}  // namespace qgemm::ops

// Takes the options, the operator's inputs and `out`. Returns a new tensor, or None if given `out`.
extern "C" [[gnu::visibility("default")]] PyObject* qgemm_eager_matmul(PyObject* arguments) {
  return qgemm::ops::to_python(qgemm::ops::eager_matmul, arguments);
}

// These take the options and the operator's inputs.
extern "C" [[gnu::visibility("default")]] PyObject* qgemm_eager_linear(PyObject* arguments) {
  return qgemm::ops::to_python(qgemm::ops::eager_linear, arguments);
}

extern "C" [[gnu::visibility("default")]] PyObject* qgemm_eager_moe(PyObject* arguments) {
  return qgemm::ops::to_python(qgemm::ops::eager_moe, arguments);
}
