//! The callable that PyTorch's dispatcher holds.

use std::sync::{Arc, LazyLock};

use oxidnn::embed::PlanCache;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use super::host::Host;
use super::recipe::Recipe;
use super::scope::{self, Policy};
use super::signature::Call;
use crate::{Failure, Result};

type Recipes = PlanCache<Box<[i64]>, Arc<Py<Recipe>>>;

/// The recipes of all kernels, by signature.
static RECIPES: LazyLock<Recipes> = LazyLock::new(PlanCache::default);

/// Runs an op on oxidnn, or hands it on to PyTorch.
#[pyclass(frozen, module = "oxidnn._native")]
pub struct Kernel {
    label: Py<PyAny>,
    describe: Py<PyAny>,
    original: Option<Py<PyAny>>,
}

#[pymethods]
impl Kernel {
    /// `describe(policy, arguments, has_keywords)` returns a `Recipe`. It stands for the op in the cache, and so must live for ever.
    /// `label` names the op in the profiler. Without PyTorch's `original` kernel, it takes calls in no scope too.
    #[new]
    fn new(label: Py<PyAny>, describe: Py<PyAny>, original: Option<Py<PyAny>>) -> Self {
        Self { label, describe, original }
    }

    #[pyo3(signature = (*arguments, **keywords))]
    fn __call__(&self, arguments: &Bound<PyTuple>, keywords: Option<&Bound<PyDict>>) -> Result<Py<PyAny>> {
        let py = arguments.py();
        let host = Host::get(py)?;
        let active = scope::active(py, host)?;
        let policy = match (&active, &self.original) {
            (None, Some(original)) => return Ok(original.call(py, arguments, keywords)?),
            (Some(active), Some(_)) => active.policy,
            (_, None) => Policy::Raise,
        };

        let has_keywords = keywords.is_some_and(|keywords| !keywords.is_empty());
        let prefix = [self.describe.as_ptr().addr() as i64, policy as i64, has_keywords.into()];
        let call = Call::read(host, &prefix, arguments)?;
        let recipe = self.recipe(host, policy, &call.signature, arguments, has_keywords)?;
        let recipe = recipe.get();
        if let Some(active) = active {
            active.count(py, host, recipe.outcome)?;
        }
        match (&recipe.work, &self.original) {
            (Some(work), _) => host.profiled(self.label.bind(py), || work.run(py, host, call))?,
            (None, Some(original)) => Ok(original.call(py, arguments, keywords)?),
            (None, None) => Err(Failure::argument("the input must not be empty")),
        }
    }
}

impl Kernel {
    fn recipe(
        &self,
        host: &Host,
        policy: Policy,
        signature: &[i64],
        arguments: &Bound<PyTuple>,
        has_keywords: bool,
    ) -> PyResult<Arc<Py<Recipe>>> {
        let py = arguments.py();
        if let Some(known) = RECIPES.get(signature)
            && known.get().is_current(py)?
        {
            return Ok(known);
        }
        let recipe = host.untraced(py, || self.describe.call1(py, (policy as u8, arguments, has_keywords)))?;
        let recipe = Arc::new(recipe.extract::<Py<Recipe>>(py)?);
        RECIPES.insert(signature.into(), recipe.clone(), size_of_val(signature) + recipe.get().host_bytes());
        // Something is new, so the layers may now run elsewhere than they did.
        scope::watch_layers();
        Ok(recipe)
    }
}
