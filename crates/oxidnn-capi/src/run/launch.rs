//! Running a call: deciding which of its tensors need a staging copy, and handing the rest to the plan's binder as they are.

use std::sync::Arc;
use std::time::Duration;

use oxidnn::{Args, Stream};

use super::call::{Argument, Number, Place};
use super::handle::State;
use super::plan::Operand;
use super::staging::Staging;
use super::{Call, Prepared};
use crate::abi::{Data, DataMut};
use crate::failure::{Result, bad, require, require_room};

/// A call that has its plan.
pub type Ready<'a> = Call<'a, Arc<Prepared>>;

/// What a workspace needs, and what size queries take all data to have.
const ALIGNMENT: usize = 16;

#[derive(Clone, Copy)]
struct Extent {
    data: Data,
    bytes: usize,
}

impl Extent {
    /// The number of bytes that are in both.
    fn overlap(self, other: Self) -> usize {
        let end = |extent: Self| extent.data.address().saturating_add(extent.bytes);
        end(self).min(end(other)).saturating_sub(self.data.address().max(other.data.address()))
    }

    #[inline]
    fn require_apart(self, name: &str, other: Self, other_name: &str) -> Result {
        let bytes = self.overlap(other);
        require(bytes == 0, name, format_args!("apart from {other_name}"), format_args!("an overlap of {bytes} bytes"))
    }
}

/// An operand and its argument.
struct Binding<'a> {
    operand: &'a Operand,
    argument: &'a Argument,
    /// The caller's memory that it ends up in, or else that it comes from.
    extent: Extent,
    is_staged: bool,
}

impl Ready<'_> {
    pub fn prepared(&self) -> &Arc<Prepared> {
        &self.plan
    }

    pub fn workspace_bytes(&self) -> usize {
        self.plan.workspace_bytes()
    }

    /// Checks the tensors as a launch does, for a caller that has to write something first.
    pub fn check(&self) -> Result {
        self.bind(Extent { data: Data::NULL, bytes: 0 }).map(drop)
    }

    /// Runs with the handle's scratch as the workspace.
    pub fn launch(&self) -> Result {
        self.launch_with(DataMut::NULL, 0)
    }

    /// Runs in the caller's workspace, which must be as large as the size query said.
    pub fn launch_in(&self, workspace: DataMut, bytes: usize) -> Result {
        let bytes = if workspace.is_null() { 0 } else { bytes };
        // A query sees no pointers, so it cannot know of the other plan that misaligned data gets.
        let is_aligned = |argument: &Argument| argument.desc.is_none_or(|desc| desc.alignment() >= ALIGNMENT);
        if bytes < self.workspace_bytes() && (self.plan.operation().is_none() || self.tensors.0.iter().all(is_aligned))
        {
            require_room("the workspace", bytes, self.workspace_bytes())?;
        }
        self.launch_with(workspace, bytes)
    }

    /// Runs in the caller's workspace if that is large enough and aligned, and otherwise in the handle's scratch.
    pub fn launch_with(&self, workspace: DataMut, bytes: usize) -> Result {
        let needed = self.workspace_bytes();
        let is_usable = bytes >= needed && !workspace.is_null() && workspace.address().is_multiple_of(ALIGNMENT);
        let (theirs, ours) = if is_usable { (needed, 0) } else { (0, needed) };
        let bindings = self.bind(Extent { data: workspace.read_only(), bytes: theirs })?;
        let stages: usize = bindings.iter().filter(|it| it.is_staged).map(|it| Staging::room(it.operand)).sum();

        let State { stream, scratch, profiling, last_time, .. } = &mut *self.handle.state();
        let timer = profiling.then_some(last_time);
        if stages + ours == 0 {
            return self.queue(stream, &bindings, DataMut::NULL, workspace, timer);
        }
        scratch.with(stream, stages + ours, |memory| {
            // SAFETY: the block lives until all work that is given it is done.
            let memory = unsafe { DataMut::new(memory) };
            self.queue(stream, &bindings, memory, if is_usable { workspace } else { memory.plus(stages) }, timer)
        })
    }

    /// Queues the run, and the transfers to and from `stages`. With a timer, it waits and records their time.
    fn queue(
        &self,
        stream: &Stream,
        bindings: &[Binding],
        mut stages: DataMut,
        workspace: DataMut,
        timer: Option<&mut Duration>,
    ) -> Result {
        let mut addresses = Vec::from_iter(bindings.iter().map(|binding| binding.extent.data.pointer()));
        let mut staging = Staging::default();
        for (binding, address) in bindings.iter().zip(&mut addresses).filter(|it| it.0.is_staged) {
            staging.add(self.handle, binding.operand, binding.argument, stages)?;
            *address = stages.pointer();
            stages = stages.plus(Staging::room(binding.operand));
        }

        let args = self.scalars.iter().fold(Args::new().stream(stream), |args, (name, number)| match *number {
            Number::Float(value) => args.scalar(name, value),
            Number::Integer(value) => args.integer(name, value),
        });
        let queue = || {
            staging.before.iter().try_for_each(|transfer| transfer.queue(stream))?;
            // SAFETY: each address is a stage with room for its operand, or an argument that `bind` found to have the
            // operand's layout, and to be apart from all that is written. C orders its own uses of that through the stream.
            unsafe { self.plan.run(&args, &addresses, workspace.pointer()) }?;
            staging.after.iter().try_for_each(|transfer| transfer.queue(stream))
        };
        match timer {
            Some(time) => *time = stream.time(queue)?,
            None => queue()?,
        }
        Ok(())
    }

    /// Overlap is checked on the caller's own memory, since staging would hide it from the plan's binder.
    fn bind(&self, workspace: Extent) -> Result<Vec<Binding<'_>>> {
        if workspace.bytes > 0 {
            self.handle.check_memory("the workspace", workspace.data)?;
        }
        let mut bindings: Vec<Binding> = Vec::with_capacity(self.plan.operands.len());
        for operand in &self.plan.operands {
            let binding = self.bind_one(operand)?;
            let extent = binding.extent;
            extent.require_apart(&operand.name, workspace, "the workspace")?;
            // The inputs come first, so every output meets them all.
            for earlier in bindings.iter_mut().filter(|_| operand.is_output) {
                if earlier.operand.is_output {
                    extent.require_apart(&operand.name, earlier.extent, &earlier.operand.name)?;
                } else if !binding.is_staged && extent.overlap(earlier.extent) > 0 {
                    earlier.is_staged = true;
                }
            }
            bindings.push(binding);
        }
        Ok(bindings)
    }

    #[inline]
    fn bind_one<'a>(&'a self, operand: &'a Operand) -> Result<Binding<'a>> {
        let found = operand.find(&self.tensors)?.ok_or_else(|| bad(&operand.name, "given", "nothing"))?;
        let argument = &self.tensors.0[found.position];
        let bytes = found.span_bytes;
        let checked = |data: Data| {
            let extent = Extent { data, bytes };
            if bytes == 0 { Ok(extent) } else { self.handle.check_memory(&operand.name, data).map(|()| extent) }
        };
        let (extent, is_direct) = match argument.place {
            Place::Read(data) => (checked(data)?, true),
            Place::Written(data) => (checked(data.read_only())?, true),
            Place::Updated(from, to) if from == to.read_only() => (checked(from)?, true),
            Place::Updated(from, to) => (checked(from).and_then(|_| checked(to.read_only()))?, false),
            Place::Host(..) | Place::Discarded => (Extent { data: Data::NULL, bytes: 0 }, false),
        };
        let is_aligned = extent.data.address() & (operand.desc.alignment() - 1) == 0;
        Ok(Binding { operand, argument, extent, is_staged: !(is_direct && found.has_same_layout && is_aligned) })
    }
}
