//! The functions of PyTorch that the hot path calls.

use pyo3::exceptions::PyRuntimeError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyTuple, PyType};

use super::signature::Exchange;

/// `_kernels.py` fills this in, mostly from `_private.py`.
#[derive(FromPyObject)]
pub struct Host {
    pub tensor_type: Py<PyType>,
    #[pyo3(attribute("any_tensor"), from_py_with = Exchange::of)]
    pub exchange: Exchange,
    pub is_grad_enabled: Py<PyAny>,
    pub is_profiling: Py<PyAny>,
    pub record_function: Py<PyAny>,
    pub set_frame_evaluator: Py<PyAny>,
    pub next_node_number: Py<PyAny>,
    pub running_node: Py<PyAny>,
    pub node_number: Py<PyAny>,
    pub attribute_to_layer: Py<PyAny>,
}

static HOST: PyOnceLock<Host> = PyOnceLock::new();

/// Hands over PyTorch's functions. Later calls change nothing.
#[pyfunction]
pub fn attach(py: Python, host: Host) {
    HOST.get_or_init(py, || host);
}

impl Host {
    pub fn get(py: Python<'_>) -> PyResult<&'static Self> {
        HOST.get(py).ok_or_else(|| PyRuntimeError::new_err("oxidnn.torch has not been imported"))
    }

    /// Calls Python code that `torch.compile` must not trace, as it would in the eager part of a compiled function.
    pub fn untraced<T>(&self, py: Python, call: impl FnOnce() -> PyResult<T>) -> PyResult<T> {
        let evaluator = self.set_frame_evaluator.call1(py, (py.None(),))?;
        let result = call();
        self.set_frame_evaluator.call1(py, (evaluator,))?;
        result
    }

    /// Runs `work` under this name in the profiler, if one is recording.
    pub fn profiled<T>(&self, name: &Bound<PyAny>, work: impl FnOnce() -> T) -> PyResult<T> {
        let py = name.py();
        if !self.is_profiling.call0(py)?.is_truthy(py)? {
            return Ok(work());
        }
        let range = self.untraced(py, || {
            let range = self.record_function.call1(py, (name,))?;
            range.call_method0(py, intern!(py, "__enter__"))?;
            Ok(range)
        })?;
        let result = work();
        self.untraced(py, || range.call_method1(py, intern!(py, "__exit__"), (py.None(), py.None(), py.None())))?;
        Ok(result)
    }
}

/// A Python function that `torch.compile` never traces. Unlike `torch.compiler.disable`, it does not import the compiler.
#[pyclass(frozen, module = "oxidnn._native")]
pub struct Untraced(Py<PyAny>);

#[pymethods]
impl Untraced {
    #[new]
    fn new(function: Py<PyAny>) -> Self {
        Self(function)
    }

    #[pyo3(signature = (*arguments, **keywords))]
    fn __call__(&self, arguments: &Bound<PyTuple>, keywords: Option<&Bound<PyDict>>) -> PyResult<Py<PyAny>> {
        let py = arguments.py();
        Host::get(py)?.untraced(py, || self.0.call(py, arguments, keywords))
    }
}
