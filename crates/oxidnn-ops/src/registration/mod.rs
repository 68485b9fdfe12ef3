//! An op is registered once, and every front end that takes ops by name derives from that.
//!
//! A problem type implements [`Registered`]: its settings are one serde struct, and [`Registered::build`] names its
//! tensors and infers those that are not given. [`register!`](crate::register) adds a name and a generator of random
//! cases, and the result goes into the `OPS` of the op's family. That puts the op under every check, and within reach
//! of Python.

mod field_names;
mod tensors;

use std::any::Any;

use oxidnn_core::plan::{Case, Op, Problem, Scalar, Scalars};
use oxidnn_core::{Result, invalid, named_enum};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

pub use tensors::Tensors;

named_enum! {
    /// The passes of most ops.
    pub enum Direction as "the pass" {
        /// The op itself.
        Forward = "forward",
        /// Its gradient.
        Backward = "backward",
    }
}

impl Direction {
    /// `Backward` if `is_backward`.
    pub fn backward_if(is_backward: bool) -> Self {
        if is_backward { Self::Backward } else { Self::Forward }
    }

    /// Whether this is the gradient.
    pub fn is_backward(self) -> bool {
        self == Self::Backward
    }
}

/// A problem that is built from settings and named tensors.
pub trait Registered: Op {
    /// Whatever selects a kernel and is not a tensor. Declare it with [`settings!`](crate::settings).
    type Settings: Clone + std::fmt::Debug + Serialize + DeserializeOwned;

    /// Checks the settings and the tensors. An output that is not given is inferred.
    fn build(settings: &Self::Settings, tensors: &Tensors) -> Result<Self>;

    /// The settings from which, with its operands, it is built again.
    fn settings(&self) -> Self::Settings;

    /// Checks values that are to become the defaults of its scalars.
    fn check_scalars(_: &Scalars) -> Result<()> {
        Ok(())
    }
}

/// Declares an op's settings. An unknown name is an error, and so is a missing one that has no default.
#[macro_export]
macro_rules! settings {
    ($settings:item) => {
        #[derive(Clone, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
        #[serde(deny_unknown_fields)]
        $settings
    };
}

/// Declares the constant `OP`: the [`Registration`] of a name, a problem type and a generator.
#[macro_export]
macro_rules! register {
    ($name:literal, $problem:ty, $generator:path) => {
        $crate::register!(OP = $name, $problem, $generator);
    };
    ($constant:ident = $name:literal, $problem:ty, $generator:path) => {
        #[doc = concat!("The op `", $name, "`.")]
        pub const $constant: $crate::registration::Registration = $crate::registration::Registration::new::<$problem>(
            $name,
            #[cfg(feature = "generators")]
            $generator,
        );
    };
}

/// Draws a random problem of one op.
#[cfg(feature = "generators")]
pub type Generator = fn(&mut fastrand::Rng) -> Result<Case>;

/// An op, whatever its types. Settings pass as JSON objects.
#[derive(Clone, Copy)]
pub struct Registration {
    /// What Python and `oxidnn selftest --op` call it.
    pub name: &'static str,
    /// Draws the cases on which every solver is checked.
    #[cfg(feature = "generators")]
    pub generator: Generator,
    build: fn(&Value, &Tensors) -> Result<Case>,
    settings: fn(&dyn Problem) -> Option<Value>,
    setting_names: fn() -> &'static [&'static str],
    check_scalars: fn(&Scalars) -> Result<()>,
}

impl Registration {
    /// What [`register!`](crate::register) calls.
    pub const fn new<P: Registered>(name: &'static str, #[cfg(feature = "generators")] generator: Generator) -> Self {
        Self {
            name,
            #[cfg(feature = "generators")]
            generator,
            build: |settings, tensors| P::build(&deserialize(settings)?, tensors).map(Case::new),
            settings: |problem| serde_json::to_value((problem as &dyn Any).downcast_ref::<P>()?.settings()).ok(),
            setting_names: field_names::of::<P::Settings>,
            check_scalars: P::check_scalars,
        }
    }

    /// The problem, with `scalars` in place of their defaults. Any name that the op does not know is an error.
    pub fn build(&self, settings: &Value, tensors: &Tensors, scalars: &[(&str, Scalar)]) -> Result<Case> {
        let mut case = (self.build)(settings, tensors)?;
        tensors.require_known(self.name, &case.problem.operands())?;
        for &(name, value) in scalars {
            case.scalars.set(name, value)?;
        }
        (self.check_scalars)(&case.scalars)?;
        Ok(case)
    }

    /// The names of its settings.
    pub fn setting_names(&self) -> &'static [&'static str] {
        (self.setting_names)()
    }

    /// The settings of `problem`, if it is one of this op.
    pub fn settings(&self, problem: &dyn Problem) -> Option<Value> {
        (self.settings)(problem)
    }
}

fn deserialize<S: DeserializeOwned>(settings: &Value) -> Result<S> {
    serde_path_to_error::deserialize(settings).map_err(|error| {
        let name = error.path().iter().next().map(ToString::to_string);
        let why = error.inner();
        match name {
            Some(name) => invalid(&name, format_args!("a setting that the op takes ({why})"), &settings[&name]),
            None => invalid("the settings", format_args!("complete ({why})"), settings),
        }
    })
}
