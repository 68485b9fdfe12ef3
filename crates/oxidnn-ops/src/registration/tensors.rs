//! The named tensors from which a problem is built.

use std::cell::Cell;
use std::ops::Index;

use oxidnn_core::plan::Operand;
use oxidnn_core::tensor::TensorDesc;
use oxidnn_core::{Result, invalid};

use super::Direction;

/// Descriptions by name. It remembers which of them an op has asked for, so that a misspelt name is found.
pub struct Tensors<'a>(Vec<Entry<'a>>);

struct Entry<'a> {
    name: &'a str,
    desc: TensorDesc,
    is_known: Cell<bool>,
}

impl<'a> FromIterator<(&'a str, TensorDesc)> for Tensors<'a> {
    fn from_iter<I: IntoIterator<Item = (&'a str, TensorDesc)>>(tensors: I) -> Self {
        Self(tensors.into_iter().map(|(name, desc)| Entry { name, desc, is_known: Cell::new(false) }).collect())
    }
}

impl Tensors<'_> {
    /// The tensors of a problem.
    pub fn from_operands(operands: &[Operand]) -> Self {
        operands.iter().map(|operand| (operand.name, operand.desc)).collect()
    }

    fn find(&self, matches: impl Fn(&str) -> bool) -> Option<&TensorDesc> {
        let entry = self.0.iter().find(|entry| matches(entry.name))?;
        entry.is_known.set(true);
        Some(&entry.desc)
    }

    fn tensor_or_gradient(&self, name: &str) -> Option<&TensorDesc> {
        self.find(|given| given == name).or_else(|| self.find(|given| given.strip_prefix('d') == Some(name)))
    }

    /// The tensor `NAME`, or else its gradient `dNAME`: one description serves for both.
    pub fn optional(&self, name: &str) -> Option<TensorDesc> {
        self.tensor_or_gradient(name).copied()
    }

    /// The tensor of exactly this name.
    pub fn exactly(&self, name: &str) -> Option<TensorDesc> {
        self.find(|given| given == name).copied()
    }

    /// Whether [`optional`](Self::optional) finds it.
    pub fn has(&self, name: &str) -> bool {
        self.tensor_or_gradient(name).is_some()
    }

    /// As [`optional`](Self::optional), for a tensor that cannot be inferred.
    pub fn required(&self, name: &str) -> Result<TensorDesc> {
        self.optional(name).ok_or_else(|| {
            let given = Vec::from_iter(self.0.iter().map(|entry| entry.name)).join(", ");
            invalid(format_args!("the tensor {name}"), "given", format_args!("only [{given}]"))
        })
    }

    /// The tensor if it is given, or else a packed one of `shape`, with the type and the layout of `model`.
    pub fn or_packed(&self, name: &str, model: &TensorDesc, shape: &[usize]) -> Result<TensorDesc> {
        self.optional(name).map_or_else(|| TensorDesc::packed(model.dtype(), shape, model.layout()), Ok)
    }

    /// As [`or_packed`](Self::or_packed), with the shape of `model`.
    pub fn or_like(&self, name: &str, model: &TensorDesc) -> Result<TensorDesc> {
        self.or_packed(name, model, model.shape())
    }

    /// As [`or_like`](Self::or_like), for a tensor that only the backward pass has.
    pub fn gradient(&self, pass: Direction, name: &str, model: &TensorDesc) -> Result<Option<TensorDesc>> {
        pass.is_backward().then(|| self.or_like(name, model)).transpose()
    }

    /// Fails for a tensor that is given twice, or that the op has neither asked for nor listed as an operand.
    pub(super) fn require_known(&self, op: &str, operands: &[Operand]) -> Result<()> {
        for (index, entry) in self.0.iter().enumerate() {
            if self.0[..index].iter().any(|earlier| earlier.name == entry.name) {
                return Err(invalid(format_args!("the tensor {}", entry.name), "given once", "it twice"));
            }
            if !entry.is_known.get() && operands.iter().all(|operand| operand.name != entry.name) {
                let names = Vec::from_iter(operands.iter().map(|operand| operand.name)).join(", ");
                let expected = format_args!("one that this pass of {op} takes ({names})");
                return Err(invalid("a tensor's name", expected, entry.name));
            }
        }
        Ok(())
    }
}

/// For a problem's own operands: one that it always lists, or its gradient.
impl Index<&str> for Tensors<'_> {
    type Output = TensorDesc;

    fn index(&self, name: &str) -> &TensorDesc {
        self.tensor_or_gradient(name).unwrap_or_else(|| unreachable!("the problem lists no tensor {name}"))
    }
}
