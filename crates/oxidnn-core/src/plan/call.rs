//! Run arguments: whatever changes between calls.

use crate::cpu::Pool;
use crate::device::{Address, Stream};
use crate::{Result, invalid};

/// A scalar run argument.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scalar {
    /// A factor, a rate or an epsilon.
    Float(f64),
    /// A seed, an offset or a step.
    Integer(u64),
}

impl From<f64> for Scalar {
    fn from(value: f64) -> Self {
        Self::Float(value)
    }
}

impl From<u64> for Scalar {
    fn from(value: u64) -> Self {
        Self::Integer(value)
    }
}

/// A problem's scalars by name. They are stored inline, so that a run allocates nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Scalars([Option<(&'static str, Scalar)>; 12]);

impl Scalars {
    /// Declares one more.
    pub fn with(mut self, name: &'static str, default: impl Into<Scalar>) -> Self {
        match self.0.iter_mut().find(|slot| slot.is_none()) {
            Some(free) => *free = Some((name, default.into())),
            None => debug_assert!(false, "no room for the scalar {name}"),
        }
        self
    }

    /// Changes one that was declared.
    pub fn set(&mut self, name: &str, value: impl Into<Scalar>) -> Result<()> {
        let value = value.into();
        match (self.0.iter_mut().flatten().find(|(known, _)| *known == name), value) {
            (Some((_, Scalar::Integer(_))), Scalar::Float(float)) => Err(invalid(name, "an integer", float)),
            (Some((_, Scalar::Float(slot))), Scalar::Integer(integer)) => {
                *slot = integer as f64;
                Ok(())
            }
            (Some((_, slot)), _) => {
                *slot = value;
                Ok(())
            }
            (None, _) => {
                let names: Vec<_> = self.iter().map(|(name, _)| name).collect();
                Err(invalid(
                    "a scalar's name",
                    format_args!("one that this problem takes ({})", names.join(", ")),
                    name,
                ))
            }
        }
    }

    /// Each name and value.
    pub fn iter(&self) -> impl Iterator<Item = (&'static str, Scalar)> + '_ {
        self.0.iter().map_while(|slot| *slot)
    }

    /// A value, if the problem takes it.
    pub fn get(&self, name: &str) -> Option<f64> {
        self.iter().find(|(known, _)| *known == name).map(|(_, value)| match value {
            Scalar::Float(float) => float,
            Scalar::Integer(integer) => integer as f64,
        })
    }

    /// A value, or zero if the problem does not take it.
    pub fn float(&self, name: &str) -> f64 {
        self.get(name).unwrap_or(0.0)
    }

    /// An integer, or zero if the problem does not take it.
    pub fn integer(&self, name: &str) -> u64 {
        match self.iter().find(|(known, _)| *known == name) {
            Some((_, Scalar::Integer(integer))) => integer,
            _ => 0,
        }
    }
}

/// The arguments of one run.
#[derive(Clone, Copy)]
pub struct Call<'a> {
    /// Where the work goes.
    pub stream: &'a Stream,
    /// The first element of each operand.
    pub tensors: &'a [(&'static str, Address)],
    /// Every scalar that the problem takes.
    pub scalars: &'a Scalars,
    /// The solution's scratch memory, aligned to 16 bytes.
    pub workspace: Address,
}

impl Call<'_> {
    /// An operand's address, or null if the problem does not have it.
    pub fn tensor(&self, name: &str) -> Address {
        self.tensors.iter().find(|(known, _)| *known == name).map_or(Address::NULL, |&(_, address)| address)
    }

    /// The device's threads.
    pub fn pool(&self) -> &Pool {
        self.stream.device().pool()
    }
}
