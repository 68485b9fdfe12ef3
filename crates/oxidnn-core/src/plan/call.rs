//! Run arguments: whatever changes between calls.

use crate::cpu::Pool;
use crate::device::{Address, Stream};
use crate::{Error, Result, invalid};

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
        let Some((_, slot)) = self.0.iter_mut().flatten().find(|(known, _)| *known == name) else {
            return Err(unknown_name("scalar", name, self.names()));
        };
        *slot = match (*slot, value.into()) {
            (Scalar::Integer(_), Scalar::Float(float)) => return Err(invalid(name, "an integer", float)),
            (Scalar::Float(_), Scalar::Integer(integer)) => Scalar::Float(integer as f64),
            (_, value) => value,
        };
        Ok(())
    }

    /// Each name and value.
    pub fn iter(&self) -> impl Iterator<Item = (&'static str, Scalar)> + Clone + '_ {
        self.0.iter().map_while(|slot| *slot)
    }

    fn names(&self) -> impl Iterator<Item = &'static str> + '_ {
        self.iter().map(|(name, _)| name)
    }

    fn find(&self, name: &str) -> Option<Scalar> {
        self.iter().find(|(known, _)| *known == name).map(|(_, value)| value)
    }

    /// A value, if the problem takes it.
    pub fn get(&self, name: &str) -> Option<f64> {
        self.find(name).map(|value| match value {
            Scalar::Float(float) => float,
            Scalar::Integer(integer) => integer as f64,
        })
    }

    /// A value that the problem takes. Any other name is a [bug](Call#names).
    #[track_caller]
    pub fn float(&self, name: &str) -> f64 {
        let value = self.get(name);
        debug_assert!(value.is_some(), "{}", unknown_name("scalar", name, self.names()));
        value.unwrap_or(f64::NAN)
    }

    /// A value that only some of the op's problems take, or `absent` for the others.
    pub fn float_or(&self, name: &str, absent: f64) -> f64 {
        self.get(name).unwrap_or(absent)
    }

    /// An integer that the problem takes. Any other name is a [bug](Call#names).
    #[track_caller]
    pub fn integer(&self, name: &str) -> u64 {
        debug_assert!(matches!(self.find(name), Some(Scalar::Integer(_))), "the problem takes no integer {name}");
        self.integer_or(name, u64::MAX)
    }

    /// An integer that only some of the op's problems take, or `absent` for the others.
    pub fn integer_or(&self, name: &str, absent: u64) -> u64 {
        match self.find(name) {
            Some(Scalar::Integer(integer)) => integer,
            _ => absent,
        }
    }
}

/// The error for a `name` that is not among the `known` names of this `kind` of argument.
#[cold]
pub fn unknown_name<'a>(kind: &str, name: &str, known: impl IntoIterator<Item = &'a str>) -> Error {
    let known = Vec::from_iter(known);
    let what = format_args!("a {kind}'s name");
    if known.is_empty() {
        return invalid(what, format_args!("left out, since this operation takes no {kind}s"), name);
    }
    invalid(what, format_args!("one of {}", known.join(", ")), name)
}

/// The arguments of one run.
///
/// # Names
/// A caller's names are checked before a call is made, and a wrong one is an error. A solver that asks for a name which
/// its problem lacks has a bug, which fails an assertion in every test that runs the solver. What a problem may lack is
/// asked for with [`tensor_or_null`](Self::tensor_or_null), [`Scalars::float_or`] or [`Scalars::integer_or`].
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
    /// The address of an operand that the problem has. Any other name is a [bug](Self#names).
    #[track_caller]
    pub fn tensor(&self, name: &str) -> Address {
        let address = self.find(name);
        debug_assert!(address.is_some(), "{}", unknown_name("tensor", name, self.tensors.iter().map(|it| it.0)));
        address.unwrap_or(Address::NULL)
    }

    /// The address of an operand that only some of the op's problems have, or null for the others.
    pub fn tensor_or_null(&self, name: &str) -> Address {
        self.find(name).unwrap_or(Address::NULL)
    }

    fn find(&self, name: &str) -> Option<Address> {
        self.tensors.iter().find(|(known, _)| *known == name).map(|&(_, address)| address)
    }

    /// The device's threads.
    pub fn pool(&self) -> &Pool {
        self.stream.device().pool()
    }
}

#[cfg(all(test, debug_assertions))]
mod tests {
    use super::*;
    use crate::device::Device;

    #[test]
    #[should_panic = "a scalar's name must be one of alpha, got alhpa"]
    fn a_misspelt_scalar_fails_a_test() {
        Scalars::default().with("alpha", 1.0).float("alhpa");
    }

    #[test]
    #[should_panic = "a tensor's name must be one of x, got y"]
    fn a_misspelt_tensor_fails_a_test() {
        let stream = &Stream::new(&Device::cpu(&Default::default()).unwrap()).unwrap();
        let scalars = &Scalars::default();
        Call { stream, tensors: &[("x", Address(16))], scalars, workspace: Address::NULL }.tensor("y");
    }
}
