//! What a solution costs.
//!
//! A solver counts its work: products, bytes, waves and launches. It returns those counts as a [`Cost`], which says which
//! of them add up and which run side by side. A [`CostTable`] holds the [`Price`] of each count on one architecture, and
//! turns a cost into microseconds. So a solver holds no measured figure, and a new GPU needs only a new table, which
//! [`fit`] makes from timings.

mod fit;
mod stored;
mod table;

use std::iter::Sum;
use std::ops::{Add, AddAssign, Mul};

pub use fit::{Measurement, fit, typical_error};
pub(crate) use stored::calibrated;
pub use table::CostTable;

/// The name of an entry in the cost tables. [`prices!`](crate::prices) declares them.
#[derive(Debug)]
pub struct Price {
    name: &'static str,
    key: u64,
}

/// Declares [`Price`]s. Each must have a line in the tables of `cost/tables`, which gives its value and its unit.
#[macro_export]
macro_rules! prices {
    ($($(#[$doc:meta])* $visibility:vis $price:ident = $name:literal;)+) => {
        $($(#[$doc])* $visibility static $price: $crate::cost::Price = $crate::cost::Price::named($name);)+
    };
}

prices! {
    /// A kernel that is bound by memory, from its launch to its end, besides its traffic.
    pub LAUNCH = "launch";
    /// The same for a kernel that starts while its predecessor drains, and needs no reduction.
    pub EARLY_LAUNCH = "early_launch";
    /// A byte that streams to or from device memory.
    pub DRAM_BYTE = "dram_byte";
    /// A cycle of one CPU core.
    pub CPU_CYCLE = "cpu.cycle";
    /// Handing work to the CPU's other threads, and waiting for them.
    pub CPU_FORK = "cpu.fork";
}

impl Price {
    /// Use [`prices!`](crate::prices).
    pub const fn named(name: &'static str) -> Self {
        Self { name, key: key_of(name) }
    }

    /// The cost of `count` of these.
    pub fn times(&'static self, count: impl Count) -> Cost {
        Cost(Node::Count(self, count.into_f64()))
    }

    /// The cost of one.
    pub fn once(&'static self) -> Cost {
        self.times(1.0)
    }
}

const fn key_of(name: &str) -> u64 {
    xxhash_rust::const_xxh3::xxh3_64(name.as_bytes())
}

/// A number of things. `true` is one, and `false` is none.
pub trait Count {
    /// The number.
    fn into_f64(self) -> f64;
}

impl Count for f64 {
    fn into_f64(self) -> f64 {
        self
    }
}

impl Count for usize {
    fn into_f64(self) -> f64 {
        self as f64
    }
}

impl Count for bool {
    fn into_f64(self) -> f64 {
        self.into()
    }
}

/// Counts of work. `+` puts two costs one after the other, and `*` repeats one.
#[derive(Clone, Debug)]
pub struct Cost(Node);

#[derive(Clone, Debug)]
enum Node {
    Count(&'static Price, f64),
    Sequence(Vec<Cost>),
    /// The longest part, and the share of the others that it fails to hide.
    Parallel(Vec<Cost>, Option<&'static Price>),
}

impl Cost {
    /// No work.
    pub const ZERO: Self = Self(Node::Sequence(Vec::new()));

    /// Limits of which only the worst shows, such as a unit's throughput and its latency.
    pub fn longest<const N: usize>(parts: [Self; N]) -> Self {
        Self(Node::Parallel(parts.into(), None))
    }

    /// Work that different units do at once. The share `exposed` of all but the longest part still shows.
    pub fn overlapped<const N: usize>(parts: [Self; N], exposed: &'static Price) -> Self {
        Self(Node::Parallel(parts.into(), Some(exposed)))
    }

    fn scale(&mut self, factor: f64) {
        match &mut self.0 {
            Node::Count(_, count) => *count *= factor,
            Node::Sequence(parts) | Node::Parallel(parts, _) => parts.iter_mut().for_each(|part| part.scale(factor)),
        }
    }

    /// The time, given the value of each price.
    fn evaluate(&self, value_of: &impl Fn(&Price) -> f64) -> f64 {
        match &self.0 {
            Node::Count(price, count) => count * value_of(price),
            Node::Sequence(parts) => parts.iter().fold(0.0, |sum, part| sum + part.evaluate(value_of)),
            Node::Parallel(parts, exposed) => {
                let times = parts.iter().map(|part| part.evaluate(value_of));
                let (longest, sum) = times.fold((0.0, 0.0), |(longest, sum), time| (time.max(longest), sum + time));
                longest + exposed.map_or(0.0, value_of) * (sum - longest)
            }
        }
    }

    /// Whether the time depends on the price with this key.
    fn depends_on(&self, key: u64) -> bool {
        match &self.0 {
            Node::Count(price, count) => price.key == key && *count != 0.0,
            Node::Parallel(_, Some(exposed)) if exposed.key == key => true,
            Node::Sequence(parts) | Node::Parallel(parts, _) => parts.iter().any(|part| part.depends_on(key)),
        }
    }
}

impl AddAssign for Cost {
    fn add_assign(&mut self, next: Self) {
        match &mut self.0 {
            Node::Sequence(parts) => parts.push(next),
            _ => {
                let mut parts = Vec::with_capacity(4);
                parts.extend([std::mem::replace(self, Self::ZERO), next]);
                self.0 = Node::Sequence(parts);
            }
        }
    }
}

impl Add for Cost {
    type Output = Self;

    fn add(mut self, next: Self) -> Self {
        self += next;
        self
    }
}

impl<N: Count> Mul<N> for Cost {
    type Output = Self;

    fn mul(mut self, repeats: N) -> Self {
        self.scale(repeats.into_f64());
        self
    }
}

impl Sum for Cost {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        Self(Node::Sequence(parts.collect()))
    }
}
