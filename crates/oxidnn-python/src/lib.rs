//! `oxidnn._native`: plans that run by named tensors. The package in `../python` builds everything else on them.
//!
//! **Internal.** Only the Python package is stable.

mod array;
mod cache;
mod plan;
mod threads;
mod torch;

use pyo3::exceptions::{PyMemoryError, PyRuntimeError};
use pyo3::prelude::*;

pyo3::import_exception!(oxidnn._errors, ArgumentError);

/// What becomes a Python exception. Unlike `PyErr`, it converts from the library's error.
struct Failure(PyErr);

type Result<T> = std::result::Result<T, Failure>;

impl Failure {
    fn argument(message: impl ToString) -> Self {
        Self(ArgumentError::new_err(message.to_string()))
    }
}

impl From<oxidnn::Error> for Failure {
    fn from(error: oxidnn::Error) -> Self {
        match error {
            oxidnn::Error::InvalidArgument { .. } => Self::argument(error),
            oxidnn::Error::OutOfMemory { .. } => Self(PyMemoryError::new_err(error.to_string())),
            _ => Self(PyRuntimeError::new_err(error.to_string())),
        }
    }
}

impl From<PyErr> for Failure {
    fn from(error: PyErr) -> Self {
        Self(error)
    }
}

impl From<Failure> for PyErr {
    fn from(failure: Failure) -> Self {
        failure.0
    }
}

#[pymodule]
mod _native {
    use std::ffi::OsString;
    use std::io::Write;

    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::array::Array;
    #[pymodule_export]
    use crate::cache::PlanCache;
    #[pymodule_export]
    use crate::plan::{Device, MissingKernels, Plan};
    #[pymodule_export]
    use crate::torch::{Kernel, PackedWeights, Recipe, Scope, Untraced, attach};

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    /// Runs the `oxidnn` command, and returns its exit status.
    #[pyfunction]
    fn command(py: Python, arguments: Vec<OsString>) -> u8 {
        let status = py.detach(|| oxidnn_cli::run(arguments));
        // Python's exit knows nothing of Rust's buffer.
        let _ = std::io::stdout().flush();
        status
    }
}
