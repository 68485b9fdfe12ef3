//! What a handle remembers between calls.

use std::any::Any;
use std::hash::{Hash, Hasher};
use std::num::NonZero;
use std::sync::{Arc, Mutex};

use foldhash::fast::FixedState;
use lru::LruCache;

use super::lock;
use crate::failure::Result;

const CAPACITY: NonZero<usize> = NonZero::new(4096).unwrap();

type Entries = LruCache<Box<[u8]>, Arc<dyn Any + Send + Sync>, FixedState>;

/// Values of any type, by keys of any type. The least recently used go first.
pub struct Cache(Mutex<(Key, Entries)>);

/// All the bytes that a key hashes. They tell keys apart exactly, so a key may be borrowed and need not be cloned.
struct Key(Vec<u8>);

impl Key {
    fn of(&mut self, key: &impl Hash) -> &[u8] {
        self.0.clear();
        key.hash(self);
        &self.0
    }
}

impl Hasher for Key {
    #[inline]
    fn write(&mut self, bytes: &[u8]) {
        self.0.extend_from_slice(bytes);
    }

    fn finish(&self) -> u64 {
        unreachable!("the bytes themselves are the key")
    }
}

impl Cache {
    pub fn new() -> Self {
        Self(Mutex::new((Key(Vec::new()), LruCache::with_hasher(CAPACITY, FixedState::default()))))
    }

    /// `key` must determine what `make` returns. No lock is held while that runs.
    pub fn get<V: Any + Send + Sync>(&self, key: &impl Hash, make: impl FnOnce() -> Result<V>) -> Result<Arc<V>> {
        let known = {
            let (bytes, entries) = &mut *lock(&self.0);
            entries.get(bytes.of(key)).and_then(|value| Arc::clone(value).downcast().ok())
        };
        known.map_or_else(|| Ok(self.put(key, make()?)), Ok)
    }

    pub fn put<V: Any + Send + Sync>(&self, key: &impl Hash, value: V) -> Arc<V> {
        let ((bytes, entries), value) = (&mut *lock(&self.0), Arc::new(value));
        entries.put(bytes.of(key).into(), value.clone());
        value
    }
}

#[test]
fn it_is_bounded_and_keeps_what_is_in_use() {
    let cache = Cache::new();
    let get = |key: usize, value: usize| *cache.get(&key, || Ok(value)).unwrap();
    for key in 0..2 * CAPACITY.get() {
        assert_eq!((get(key, key), get(0, 7)), (key, 0));
    }
    assert_eq!((get(1, 7), lock(&cache.0).1.len()), (7, CAPACITY.get()));
}
