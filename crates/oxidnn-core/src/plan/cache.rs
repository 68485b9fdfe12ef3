//! The cache in which every front end keeps its plans.

use std::borrow::Borrow;
use std::hash::Hash;
use std::sync::{Mutex, MutexGuard, PoisonError};

use foldhash::fast::FixedState;
use lru::LruCache;

/// The most host memory that a cache holds by default.
pub const PLAN_CACHE_BYTES: usize = 64 << 20;

/// What the cache itself spends on an entry, rounded up generously.
const ENTRY_BYTES: usize = 512;

/// Plans, or values that hold plans, in a bounded number of bytes. The least recently used entry is evicted first.
///
/// The key is whatever a front end can build fastest from a call's arguments, so that a hit never constructs a problem.
/// No lock is held while a plan is made, so two threads may make the same one; the later replaces the earlier.
pub struct PlanCache<K, V> {
    capacity: usize,
    entries: Mutex<Entries<K, V>>,
}

struct Entries<K, V> {
    /// Each value with the bytes that it is charged.
    lru: LruCache<K, (V, usize), FixedState>,
    bytes: usize,
}

impl<K: Hash + Eq, V: Clone> Default for PlanCache<K, V> {
    fn default() -> Self {
        Self::with_capacity(PLAN_CACHE_BYTES)
    }
}

impl<K: Hash + Eq, V: Clone> PlanCache<K, V> {
    /// A cache that holds at most `capacity` bytes.
    pub fn with_capacity(capacity: usize) -> Self {
        let lru = LruCache::unbounded_with_hasher(FixedState::default());
        Self { capacity, entries: Mutex::new(Entries { lru, bytes: 0 }) }
    }

    /// The value of `key`, which becomes the most recently used.
    #[inline]
    pub fn get<Q: Hash + Eq + ?Sized>(&self, key: &Q) -> Option<V>
    where
        K: Borrow<Q>,
    {
        self.lock().lru.get(key).map(|(value, _)| value.clone())
    }

    /// Sets the value of `key`. `bytes` bounds the memory that both hold; see a plan's `host_bytes`.
    ///
    /// A value that is larger than the whole cache is not kept, and evicts no other.
    pub fn insert(&self, key: K, value: V, bytes: usize) {
        let bytes = bytes.saturating_add(ENTRY_BYTES);
        // Dropped after the lock is released, since a destructor may wait for a device or run Python code.
        let mut evicted = Vec::new();
        let mut entries = self.lock();
        let mut victim = entries.lru.pop_entry(&key);
        if bytes <= self.capacity {
            entries.lru.put(key, (value, bytes));
            entries.bytes += bytes;
        }
        loop {
            if let Some((key, (value, bytes))) = victim {
                entries.bytes -= bytes;
                evicted.push((key, value));
            }
            if entries.bytes <= self.capacity {
                break;
            }
            victim = entries.lru.pop_lru();
        }
        drop(entries);
    }

    /// The bytes that the entries are charged together.
    pub fn bytes(&self) -> usize {
        self.lock().bytes
    }

    fn lock(&self) -> MutexGuard<'_, Entries<K, V>> {
        self.entries.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TENTH: usize = PLAN_CACHE_BYTES / 10;

    #[test]
    fn it_is_bounded_in_bytes_and_keeps_what_is_in_use() {
        let cache = PlanCache::default();
        for key in 0..30 {
            cache.insert(key, key, TENTH);
            assert_eq!(cache.get(&0), Some(0));
            assert!(cache.bytes() <= PLAN_CACHE_BYTES);
        }
        let kept = Vec::from_iter((0..30).filter_map(|key| cache.get(&key)));
        assert_eq!(kept, [0, 22, 23, 24, 25, 26, 27, 28, 29]);
    }

    #[test]
    fn a_replaced_value_is_refunded_and_an_oversized_one_evicts_no_other() {
        let cache = PlanCache::default();
        cache.insert("small", 1, TENTH);
        cache.insert("small", 2, 0);
        cache.insert("huge", 3, usize::MAX);
        assert_eq!((cache.get("small"), cache.get("huge")), (Some(2), None));
        assert_eq!(cache.bytes(), ENTRY_BYTES);
    }
}
