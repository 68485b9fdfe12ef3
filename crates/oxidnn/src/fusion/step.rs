//! A planned stage, and routing a run's arguments to it.

use oxidnn_core::device::Buffer;
use oxidnn_core::plan::{self as core, Access, Operand, Scalars};
use oxidnn_core::{invalid, require};

use crate::args::Argument;
use crate::view::Raw;
use crate::{Args, DType, Device, PackedWeights, Result, TensorDesc};

/// One stage, planned.
pub struct Step {
    pub plan: core::Plan,
    pub defaults: Scalars,
    pub tensors: Vec<(Operand, Source)>,
    /// What the operation calls each scalar that a run may change, and what the chain does.
    pub scalars: Vec<(&'static str, String)>,
}

/// Where an operand comes from.
pub enum Source {
    /// A run's argument of this name and description.
    Argument(String, TensorDesc),
    /// The plan's own copy.
    Constant(Buffer),
    Packed(PackedWeights),
    /// This far into the workspace.
    Between(usize),
}

/// The one tensor in `args` that is called `name`, checked against `desc`, and described as the operand is.
fn find<'a>(device: &Device, args: &Args<'a>, operand: &Operand, name: &str, desc: &TensorDesc) -> Result<Raw<'a>> {
    let how = if operand.is_output() { "given once, as an output" } else { "given once, as an input" };
    let mut given = args.tensors.iter().filter(|(known, _)| *known == name).map(|&(_, argument)| argument);
    let tensor = match (given.next(), given.next()) {
        (None, _) => return Err(invalid(name, how, "nothing")),
        (_, Some(_)) => return Err(invalid(name, how, "it twice")),
        (Some(Argument::Input(tensor)), _) if !operand.is_output() => tensor,
        (Some(Argument::Output(tensor)), _) if operand.is_output() => tensor,
        _ => return Err(invalid(name, how, "another kind of argument")),
    };
    device.check_owns(name, tensor.device.core())?;
    require(desc.same_elements(&tensor.desc), name, desc, tensor.desc)?;
    let aligned = !device.is_gpu() || desc.is_empty() || tensor.address.0.is_multiple_of(operand.desc.alignment());
    require(aligned, name, format_args!("aligned to {} bytes", operand.desc.alignment()), tensor.desc.alignment())?;
    Ok(Raw { desc: operand.desc, ..tensor })
}

impl Step {
    /// Takes over the tensors and the scalars that `constants` has for it.
    pub fn hold(&mut self, device: &Device, constants: &Args) -> Result<()> {
        for (inner, outer) in &self.scalars {
            let mut given = constants.scalars.iter().filter(|(name, _)| name == outer);
            given.try_for_each(|&(_, value)| self.defaults.set(inner, value))?;
        }
        let stream = &device.stream().0;
        let mut packing = Vec::new();
        for (operand, source) in &mut self.tensors {
            let Source::Argument(name, desc) = source else { continue };
            if constants.tensors.iter().all(|(known, _)| known != name) {
                continue;
            }
            require(!operand.is_output(), "a constant", "an input", &name)?;
            let tensor = find(device, constants, operand, name, desc)?;
            tensor.owner.iter().try_for_each(|buffer| buffer.before_read(stream))?;
            if operand.access == Access::Read {
                let copy = Buffer::uninitialized(stream, desc.span_bytes())?;
                // SAFETY: the view's span, whose owner outlives this stream's work, and a new buffer of that size.
                unsafe { stream.copy(copy.address(), tensor.address, desc.span_bytes())? };
                *source = Source::Constant(copy);
            } else {
                packing.push((operand.name, tensor.address));
            }
        }
        if self.tensors.iter().any(|(operand, _)| operand.access == Access::Folded) {
            self.tensors.retain(|(operand, _)| operand.access != Access::Folded);
            self.scalars.retain(|&(name, _)| name != "epsilon");
        }
        if let Some((_, source)) = self.tensors.iter_mut().find(|(operand, _)| operand.access == Access::Packed) {
            // SAFETY: the stage was planned for packing only because `constants` names every tensor that packing reads.
            // Each was checked above, and its owner outlives this stream's work.
            *source =
                Source::Packed(PackedWeights(unsafe { self.plan.pack_folding(stream, &packing, &self.defaults)? }));
        }
        Ok(())
    }

    pub fn arguments(&self) -> impl Iterator<Item = &str> {
        self.tensors
            .iter()
            .filter_map(|(_, source)| if let Source::Argument(name, _) = source { Some(&**name) } else { None })
    }

    /// Those of the chain's scalars that are the operation's, under its own names.
    pub fn own_scalars(&self, args: &Args) -> impl Iterator<Item = (&'static str, core::Scalar)> {
        let inner = |name| self.scalars.iter().find(|(_, outer)| outer == name).map(|&(inner, _)| inner);
        args.scalars.iter().filter_map(move |&(name, value)| Some((inner(name)?, value)))
    }

    /// The operation's own arguments, out of the chain's.
    pub fn route<'a>(&'a self, args: &Args<'a>, scratch: Raw<'a>) -> Result<Args<'a>> {
        let tensor = |(operand, source): &'a (Operand, Source)| {
            let name = operand.name;
            let desc = operand.desc;
            let tensor = match source {
                Source::Argument(name, desc) => find(scratch.device, args, operand, name, desc)?,
                Source::Constant(copy) => Raw { desc, address: copy.address(), owner: Some(copy), ..scratch },
                Source::Packed(weights) => return Ok((name, Argument::Packed(weights))),
                Source::Between(offset) => Raw { desc, address: scratch.address.plus(*offset), ..scratch },
            };
            Ok((name, if operand.is_output() { Argument::Output(tensor) } else { Argument::Input(tensor) }))
        };
        Ok(Args {
            tensors: self.tensors.iter().map(tensor).collect::<Result<_>>()?,
            scalars: self.own_scalars(args).collect(),
            workspace: Some(Raw { desc: TensorDesc::new(DType::U8, &[self.plan.workspace()])?, ..scratch }),
            stream: args.stream,
        })
    }
}
