//! The prices of one architecture, as text and in microseconds.
//!
//! A table's text has the line `NAME VALUE UNIT` for each price. The units are relative to the device's clock and
//! bandwidth, so one table suits all cards of an architecture.

use std::fmt;
use std::sync::LazyLock;

use super::{Cost, Price, key_of};
use crate::{Result, invalid, named_enum};

const H100: &str = include_str!("tables/sm_90.txt");
const AMD: &str = include_str!("tables/amd.txt");
const GRAPHICS: &str = include_str!("tables/sm_86.txt");

/// How an architecture's name starts, and the texts of its table. A later text's price replaces an earlier one's. The
/// first table also serves GPUs that have none.
const SHIPPED: [(&str, &[&str]); 14] = [
    ("sm_90", &[H100]),
    ("sm_70", &[H100, include_str!("tables/sm_70.txt")]),
    ("sm_75", &[H100, include_str!("tables/sm_75.txt")]),
    ("sm_80", &[H100, include_str!("tables/sm_80.txt")]),
    ("sm_86", &[H100, GRAPHICS]),
    ("sm_89", &[H100, GRAPHICS]),
    ("sm_12", &[H100, GRAPHICS]),
    ("cpu", &[include_str!("tables/cpu.txt")]),
    ("gfx90a", &[H100, AMD, include_str!("tables/gfx90a.txt")]),
    ("gfx942", &[H100, AMD, include_str!("tables/gfx942.txt")]),
    ("gfx950", &[H100, AMD, include_str!("tables/gfx950.txt")]),
    ("gfx11", &[H100, AMD, include_str!("tables/gfx11.txt")]),
    ("gfx12", &[H100, AMD, include_str!("tables/gfx12.txt")]),
    ("gfx", &[H100, AMD]),
];

/// What a product's name may contain, and the prices in which such a card differs from the rest of its architecture.
const OF_MODELS: [(&str, &str); 2] =
    [("GeForce RTX", include_str!("tables/geforce.txt")), ("GeForce GTX 16", include_str!("tables/gtx16.txt"))];

named_enum! {
    /// What a price's value counts.
    pub(super) enum Unit as "a price's unit" {
        Microseconds = "us",
        Cycles = "cycles",
        /// The time in which device memory moves a byte at its peak rate.
        PeakBytes = "peak_bytes",
        /// A share of some other time.
        Share = "share",
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Entry {
    pub name: String,
    pub key: u64,
    pub value: f64,
    pub unit: Unit,
}

/// What each count costs on one device.
#[derive(Clone, Debug, PartialEq)]
pub struct CostTable {
    /// Sorted by key.
    pub(super) entries: Vec<Entry>,
    /// The microseconds of each [`Unit`].
    scales: [f64; 4],
}

impl CostTable {
    /// The table that ships for `architecture`, on a device with this clock and this peak bandwidth.
    pub fn shipped(architecture: &str, cycles_per_us: f64, bytes_per_us: f64) -> Self {
        let (_, texts) = SHIPPED.iter().find(|(name, _)| architecture.starts_with(name)).unwrap_or(&SHIPPED[0]);
        let read = |text| parse(text).unwrap_or_else(|why| unreachable!("a test reads each shipped table: {why}"));
        let mut entries = Vec::from_iter(texts.iter().rev().copied().flat_map(read));
        entries.sort_by_key(|entry| entry.key);
        entries.dedup_by_key(|entry| entry.key);
        Self { entries, scales: [1.0, 1.0 / cycles_per_us, 1.0 / bytes_per_us, 1.0] }
    }

    /// This table with what ships for the card of this name, if that differs from its architecture.
    pub fn for_model(self, model: &str) -> Self {
        let Some((_, text)) = OF_MODELS.iter().find(|(name, _)| model.contains(name)) else { return self };
        self.updated(text).unwrap_or_else(|why| unreachable!("a test reads each shipped table: {why}"))
    }

    /// The table of every CPU, at a typical clock.
    pub fn of_cpu() -> &'static Self {
        static TABLE: LazyLock<CostTable> = LazyLock::new(|| CostTable::shipped("cpu", 3000.0, 1e4));
        &TABLE
    }

    /// This table with the values in `text`. A line for a price that no longer exists in that unit is passed over.
    pub fn updated(mut self, text: &str) -> Result<Self> {
        for new in parse(text)? {
            let known = self.entries.iter_mut().find(|entry| entry.name == new.name && entry.unit == new.unit);
            known.into_iter().for_each(|entry| entry.value = new.value);
        }
        Ok(self)
    }

    /// The estimated time of `cost`.
    pub fn microseconds(&self, cost: &Cost) -> f64 {
        cost.evaluate(&|price| self.value_of(price))
    }

    fn value_of(&self, price: &Price) -> f64 {
        let found = self.entries.binary_search_by_key(&price.key, |entry| entry.key);
        debug_assert!(found.is_ok(), "the cost table has no line for the price {}", price.name);
        found.map_or(f64::INFINITY, |index| self.entries[index].value * self.scales[self.entries[index].unit as usize])
    }
}

fn parse(text: &str) -> Result<Vec<Entry>> {
    let entry = |line: &str| {
        let [name, value, unit] = line.split_whitespace().collect::<Vec<_>>()[..] else {
            return Err(invalid("a line of a cost table", "a name, a value and a unit", line));
        };
        let positive = value.parse().ok().filter(|value: &f64| value.is_finite() && *value > 0.0);
        let value = positive.ok_or_else(|| invalid(format_args!("the price {name}"), "a positive number", value))?;
        Ok(Entry { name: name.into(), key: key_of(name), value, unit: unit.parse()? })
    };
    text.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with('#')).map(entry).collect()
}

/// The text, sorted by name.
impl fmt::Display for CostTable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut entries = Vec::from_iter(&self.entries);
        entries.sort_by_key(|entry| &entry.name);
        for Entry { name, value, unit, .. } in entries {
            // Four significant digits are more than any timing supports.
            let decimals = (3.0 - value.log10().floor()).max(0.0) as usize;
            writeln!(f, "{name:<44} {value:<12.decimals$} {unit}")?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;
    use crate::cost::{DRAM_BYTE, LAUNCH};

    #[test]
    fn every_shipped_table_reads_back_from_its_own_text() {
        for (name, texts) in SHIPPED {
            for text in texts {
                let entries = parse(text).unwrap();
                let keys = HashSet::<_>::from_iter(entries.iter().map(|entry| entry.key));
                assert_eq!(keys.len(), entries.len(), "{name} repeats a price");
            }
            let table = CostTable::shipped(name, 1000.0, 1e6);
            assert_eq!(table.clone().updated(texts.last().unwrap()).unwrap(), table, "{name} keeps an earlier price");
            assert_eq!(table.clone().updated(&table.to_string()).unwrap(), table);
        }
    }

    #[test]
    fn a_card_may_differ_from_its_architecture() {
        static PRODUCT: Price = Price::named("mma.half_product");
        let cycles = |model| CostTable::shipped("sm_75", 1.0, 1.0).for_model(model).value_of(&PRODUCT);
        let rates = ["Tesla T4", "NVIDIA GeForce RTX 2080 Ti", "NVIDIA GeForce GTX 1660"].map(|it| 1.0 / cycles(it));
        assert_eq!(rates.map(f64::round), [512.0, 256.0, 16.0]);
    }

    #[test]
    fn costs_add_up_overlap_and_scale_with_the_bandwidth() {
        let text = "launch 2 us\ndram_byte 1.25 peak_bytes\ngone 1 us";
        let table = CostTable::shipped("sm_90", 1000.0, 1e6).updated(text).unwrap();
        let streaming = || DRAM_BYTE.times(8e6);
        assert_eq!(table.microseconds(&((LAUNCH.once() + streaming()) * 2.0)), 24.0);
        assert_eq!(table.microseconds(&Cost::longest([LAUNCH.once(), streaming()])), 10.0);
    }

    #[test]
    fn a_bad_line_is_named() {
        let error = CostTable::shipped("sm_90", 1.0, 1.0).updated("launch -1 us").unwrap_err();
        assert!(error.to_string().contains("the price launch"), "{error}");
    }
}
