//! What a handle remembers between calls.

use std::any::Any;
use std::hash::{Hash, Hasher};
use std::sync::{Arc, Mutex};

use foldhash::fast::FixedState;
use lru::LruCache;
use oxidnn::front_end::PLAN_CACHE_BYTES;

use super::lock;
use crate::failure::Result;

/// What an entry takes besides its key and the memory that its value holds.
const ENTRY_BYTES: usize = 512;

/// A value that a cache can hold.
pub trait Cached: Any + Send + Sync {
    /// A bound on the memory that it holds, if that is more than a few words.
    fn held_bytes(&self) -> usize {
        0
    }
}

/// Values of any type, by keys of any type, in at most [`PLAN_CACHE_BYTES`]. The least recently used go first.
pub struct Cache(Mutex<Entries>);

struct Entries {
    key: Key,
    values: LruCache<Box<[u8]>, Entry, FixedState>,
    bytes: usize,
}

struct Entry {
    value: Arc<dyn Any + Send + Sync>,
    bytes: usize,
}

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
        let values = LruCache::unbounded_with_hasher(FixedState::default());
        Self(Mutex::new(Entries { key: Key(Vec::new()), values, bytes: 0 }))
    }

    /// `key` must determine what `make` returns. No lock is held while that runs.
    pub fn get<V: Cached>(&self, key: &impl Hash, make: impl FnOnce() -> Result<V>) -> Result<Arc<V>> {
        let known = {
            let entries = &mut *lock(&self.0);
            entries.values.get(entries.key.of(key)).and_then(|entry| Arc::clone(&entry.value).downcast().ok())
        };
        known.map_or_else(|| Ok(self.put(key, make()?)), Ok)
    }

    pub fn put<V: Cached>(&self, key: &impl Hash, value: V) -> Arc<V> {
        let entries = &mut *lock(&self.0);
        let value = Arc::new(value);
        let key = entries.key.of(key);
        let bytes = ENTRY_BYTES + key.len() + value.held_bytes();
        let replaced = entries.values.put(key.into(), Entry { value: value.clone(), bytes });
        entries.bytes = entries.bytes + bytes - replaced.map_or(0, |entry| entry.bytes);
        while entries.bytes > PLAN_CACHE_BYTES
            && let Some((_, oldest)) = entries.values.pop_lru()
        {
            entries.bytes -= oldest.bytes;
        }
        value
    }
}

#[test]
fn it_is_bounded_in_bytes_and_keeps_what_is_in_use() {
    struct Large(usize);

    impl Cached for Large {
        fn held_bytes(&self) -> usize {
            PLAN_CACHE_BYTES / 10
        }
    }

    let cache = Cache::new();
    let get = |key: usize, value: usize| cache.get(&key, || Ok(Large(value))).unwrap().0;
    for key in 0..30 {
        assert_eq!((get(key, key), get(0, 7)), (key, 0));
    }
    assert_eq!((get(1, 7), lock(&cache.0).values.len()), (7, 9));
}
