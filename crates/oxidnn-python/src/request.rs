//! The tensors and the settings that Python asks for a plan with.

use std::str::FromStr;

use oxidnn::{Activation, TensorDesc};
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::{Failure, Result};

/// A tensor without its data, as Python writes it: name, type, shape, strides in elements, and address modulo 16.
pub type Described = (String, String, Vec<usize>, Vec<usize>, usize);

pub struct Request<'py> {
    pub tensors: Vec<(String, TensorDesc)>,
    settings: Bound<'py, PyDict>,
}

impl<'py> Request<'py> {
    pub fn new(tensors: Vec<Described>, settings: Bound<'py, PyDict>) -> Result<Self> {
        let describe = |(name, dtype, shape, strides, address): Described| {
            Ok((name, TensorDesc::strided(dtype.parse()?, &shape, &strides)?.aligned_to(address)))
        };
        Ok(Self { tensors: tensors.into_iter().map(describe).collect::<Result<_>>()?, settings })
    }

    /// The tensor of this name, or else its gradient: layers describe both alike.
    pub fn optional(&self, name: &str) -> Option<&TensorDesc> {
        self.exactly(name).or_else(|| self.exactly(&format!("d{name}")))
    }

    fn exactly(&self, name: &str) -> Option<&TensorDesc> {
        self.tensors.iter().find(|(given, _)| given == name).map(|(_, desc)| desc)
    }

    pub fn tensor(&self, name: &str) -> Result<&TensorDesc> {
        self.optional(name).ok_or_else(|| Failure::argument(format_args!("the tensor {name} is missing")))
    }

    /// Applies a builder's method if the tensor is there.
    pub fn with<L>(&self, name: &str, layer: L, declare: impl FnOnce(L, &TensorDesc) -> L) -> L {
        match self.optional(name) {
            Some(desc) => declare(layer, desc),
            None => layer,
        }
    }

    /// Gives a layer the caller's `y` or `dy`, if there is one.
    pub fn output<L>(&self, layer: L, declare: impl FnOnce(L, &TensorDesc) -> oxidnn::Result<L>) -> Result<L> {
        Ok(match self.optional("y") {
            Some(y) => declare(layer, y)?,
            None => layer,
        })
    }

    /// A setting, or its type's default if it is absent.
    pub fn get<T: FromPyObjectOwned<'py> + Default>(&self, name: &str) -> Result<T> {
        let Some(value) = self.settings.get_item(name)? else { return Ok(T::default()) };
        value.extract().map_err(|error| {
            let cause = Into::<PyErr>::into(error).into_value(value.py());
            Failure::argument(format_args!("{name} cannot be {value}: {cause}"))
        })
    }

    /// A number for each spatial axis, or one for all.
    pub fn per_axis(&self, name: &str) -> Result<oxidnn::PerAxis> {
        Ok(self.get::<Vec<usize>>(name)?.as_slice().into())
    }

    /// An enum by its name.
    pub fn choice<T: FromStr<Err = oxidnn::Error>>(&self, name: &str) -> Result<T> {
        Ok(self.get::<String>(name)?.parse()?)
    }

    /// The settings `activation` and `alpha`.
    pub fn activation(&self) -> Result<Activation> {
        let name = self.get::<Option<String>>("activation")?;
        let alpha = self.get("alpha")?;
        let known = [
            ("relu", Activation::Relu),
            ("relu6", Activation::ClippedRelu(6.0)),
            ("leaky_relu", Activation::LeakyRelu(alpha)),
            ("elu", Activation::Elu(alpha)),
            ("gelu", Activation::Gelu),
            ("gelu_tanh", Activation::GeluTanh),
            ("silu", Activation::Silu),
            ("mish", Activation::Mish),
            ("hardswish", Activation::HardSwish),
            ("sigmoid", Activation::Sigmoid),
            ("tanh", Activation::Tanh),
        ];
        let Some(name) = name else { return Ok(Activation::Identity) };
        known.iter().find(|(known, _)| *known == name).map(|&(_, activation)| activation).ok_or_else(|| {
            let names = known.map(|(name, _)| name).join(", ");
            Failure::argument(format_args!("the activation must be one of {names}, got {name}"))
        })
    }
}
