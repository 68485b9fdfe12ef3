//! The library's plan cache, under Python's keys.

use std::sync::Arc;

use oxidnn::embed;
use pyo3::prelude::*;

/// A key's hash, and its place among the keys that have that hash.
///
/// Comparing two keys may run Python code and so let another thread in, which must not happen under the cache's lock. So
/// the cache knows only slots, and the keys are compared afterwards. Collisions are real: -1 and -2 hash alike.
type Slot = (isize, usize);

struct Entry {
    key: Py<PyAny>,
    value: Py<PyAny>,
}

/// Plans, and values that hold plans, in a bounded number of bytes. The least recently used go first.
#[pyclass(frozen, module = "oxidnn._native")]
pub struct PlanCache(embed::PlanCache<Slot, Arc<Entry>>);

#[pymethods]
impl PlanCache {
    #[new]
    #[pyo3(signature = (capacity = None))]
    fn new(capacity: Option<usize>) -> Self {
        Self(capacity.map_or_else(Default::default, embed::PlanCache::with_capacity))
    }

    /// The value of `key`, or `None`.
    #[pyo3(signature = (key, /))]
    fn get(&self, key: &Bound<PyAny>) -> PyResult<Option<Py<PyAny>>> {
        let (_, entry) = self.find(key)?;
        Ok(entry.map(|entry| entry.value.clone_ref(key.py())))
    }

    /// Sets the value of `key`. `size` bounds the bytes that both hold.
    fn insert(&self, key: Bound<PyAny>, value: Py<PyAny>, size: usize) -> PyResult<()> {
        let (slot, _) = self.find(&key)?;
        self.0.insert(slot, Arc::new(Entry { key: key.unbind(), value }), size);
        Ok(())
    }

    /// The bytes that the entries are charged together.
    #[getter]
    fn size(&self) -> usize {
        self.0.bytes()
    }
}

impl PlanCache {
    /// The slot of `key` and its entry, or else the first free slot for its hash.
    fn find(&self, key: &Bound<PyAny>) -> PyResult<(Slot, Option<Arc<Entry>>)> {
        let mut slot = (key.hash()?, 0);
        while let Some(entry) = self.0.get(&slot) {
            if key.eq(&entry.key)? {
                return Ok((slot, Some(entry)));
            }
            slot.1 += 1;
        }
        Ok((slot, None))
    }
}
