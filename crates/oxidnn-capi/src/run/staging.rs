//! Copies of operands in the handle's scratch.
//!
//! Nearly always a plan works on the caller's own memory. An operand is *staged* where MIOpen allows what the plan does
//! not: an input that an output overlaps, a parameter of another type, layout or alignment, an output that is left out.

use std::sync::Arc;

use oxidnn::{Args, Operation, Stream, TensorDesc, embed};

use super::call::{Argument, Place};
use super::plan::Operand;
use super::{Handle, Prepared};
use crate::abi::{Data, DataMut};
use crate::failure::{Result, require_room};
use crate::shapes::Shapes;

/// A move between the caller's memory and a stage.
pub struct Transfer {
    from: Data,
    to: DataMut,
    how: Move,
}

enum Move {
    Bytes(usize),
    Conversion(Arc<Prepared>),
}

impl Transfer {
    fn new(handle: &Handle, from: (TensorDesc, Data), to: (TensorDesc, DataMut), to_stage: bool) -> Result<Self> {
        // A copy of the whole span would overwrite what the caller keeps in the gaps.
        let has_gaps = to.0.span_bytes() != to.0.len() * to.0.dtype().size();
        let how = if from.0.lies_like(&to.0) && (to_stage || !has_gaps) {
            Move::Bytes(from.0.span_bytes())
        } else {
            let call = handle.call().input("x", from.0, from.1).output("y", to.0, to.1);
            Move::Conversion(call.plan(&(), |t, _| Ok(Operation::transform(&t["x"], &t["y"])?))?.plan)
        };
        Ok(Self { from: from.1, to: to.1, how })
    }

    pub fn queue(&self, stream: &Stream) -> oxidnn::Result<()> {
        let from = self.from.pointer();
        let to = self.to.pointer();
        // SAFETY: one side is an argument as C described it, and the other a stage with room for it. A conversion needs
        // no workspace.
        unsafe {
            match &self.how {
                Move::Bytes(bytes) => embed::copy(stream, to, from, *bytes),
                Move::Conversion(plan) => plan.run(&Args::new().stream(stream), &[from, to], std::ptr::null_mut()),
            }
        }
    }
}

/// The transfers around a run.
#[derive(Default)]
pub struct Staging {
    pub before: Vec<Transfer>,
    pub after: Vec<Transfer>,
}

impl Staging {
    /// What a stage takes of the scratch.
    pub fn room(operand: &Operand) -> usize {
        operand.desc.span_bytes().max(1).next_multiple_of(256)
    }

    pub fn add(&mut self, handle: &Handle, operand: &Operand, argument: &Argument, stage: DataMut) -> Result {
        let Operand { name, desc: ours, .. } = operand;
        let theirs = argument.desc.unwrap_or(*ours).reshaped(name, ours.shape())?;
        let (from, to) = match argument.place {
            Place::Read(from) => (Some(from), None),
            Place::Host(from, bytes) => require_room(name, bytes, theirs.span_bytes()).map(|()| (Some(from), None))?,
            Place::Written(to) => (None, Some(to)),
            Place::Updated(from, to) => (Some(from), Some(to)),
            Place::Discarded => (None, None),
        };
        if let Some(from) = from {
            self.before.push(Transfer::new(handle, (theirs, from), (*ours, stage), true)?);
        }
        if let Some(to) = to {
            self.after.push(Transfer::new(handle, (*ours, stage.read_only()), (theirs, to), false)?);
        }
        Ok(())
    }
}
