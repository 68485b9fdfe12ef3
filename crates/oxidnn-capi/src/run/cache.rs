//! What a handle remembers between calls.

use std::any::Any;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use oxidnn::embed::PlanCache;

use crate::failure::Result;

/// A value that a cache can hold.
pub trait Cached: Any + Send + Sync {
    /// A bound on the memory that it holds, if that is more than a few words.
    fn held_bytes(&self) -> usize {
        0
    }
}

/// A plan cache, for values of any type under keys of any type.
#[derive(Default)]
pub struct Cache(PlanCache<Box<[u8]>, Arc<dyn Any + Send + Sync>>);

/// All the bytes that a key hashes. They tell keys apart exactly, so a key may be borrowed and need not be cloned.
struct KeyBytes(Vec<u8>);

impl KeyBytes {
    fn of(key: &impl Hash) -> Vec<u8> {
        // Enough for nearly every key, and small enough for the allocator's per-thread cache.
        let mut bytes = Self(Vec::with_capacity(1000));
        key.hash(&mut bytes);
        bytes.0
    }
}

impl Hasher for KeyBytes {
    #[inline]
    fn write(&mut self, bytes: &[u8]) {
        self.0.extend_from_slice(bytes);
    }

    fn finish(&self) -> u64 {
        unreachable!("the bytes themselves are the key")
    }
}

impl Cache {
    /// `key` must determine what `make` returns. No lock is held while that runs.
    pub fn get<V: Cached>(&self, key: &impl Hash, make: impl FnOnce() -> Result<V>) -> Result<Arc<V>> {
        match self.0.get(&*KeyBytes::of(key)).and_then(|value| value.downcast().ok()) {
            Some(value) => Ok(value),
            None => Ok(self.put(key, make()?)),
        }
    }

    pub fn put<V: Cached>(&self, key: &impl Hash, value: V) -> Arc<V> {
        let key = KeyBytes::of(key).into_boxed_slice();
        let bytes = key.len() + value.held_bytes();
        let value = Arc::new(value);
        self.0.insert(key, value.clone(), bytes);
        value
    }
}
