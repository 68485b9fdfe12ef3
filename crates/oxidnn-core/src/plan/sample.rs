//! A problem's tensors, filled with seeded data, for tuning and for checks.

use std::sync::Arc;

use super::{Access, Call, Operand, Packed, Plan, Problem, Scalars};
use crate::device::{Address, Buffer, Device, Stream};
use crate::tensor::{Fill, Filler, VECTOR_BYTES};
use crate::{Result, require};

/// Every byte that nothing should read. As any float it is NaN.
pub const POISON: u8 = 0xff;

const GUARD_BYTES: usize = 4096;

/// A problem with the scalars to run it with.
#[derive(Clone, Debug)]
pub struct Case {
    /// The problem.
    pub problem: Arc<dyn Problem>,
    /// The scalars.
    pub scalars: Scalars,
    /// Whether to fill the inputs with small integers and demand the exact result.
    pub exact: bool,
}

impl Case {
    /// The problem with its default scalars and real data.
    pub fn new(problem: impl Problem + 'static) -> Self {
        Self { scalars: problem.scalars(), problem: Arc::new(problem), exact: false }
    }

    /// One line that describes it, in the notation of `device`.
    pub fn command(&self, device: &Device) -> String {
        (device.notation().command)(&*self.problem, &self.scalars)
    }

    /// Its arguments, on `stream`.
    pub fn sample(&self, stream: &Stream, seed: u64) -> Result<Sample> {
        let fill = |operand: Operand| if self.exact { operand.filled(Fill::integers(-3, 3)) } else { operand };
        Sample::new(stream, self.problem.operands().into_iter().map(fill).collect(), self.scalars, seed)
    }
}

/// Poisoned memory between two poisoned guard bands.
pub struct Guarded {
    /// The bands included.
    pub whole: Buffer,
    /// What lies between them.
    pub inside: std::ops::Range<usize>,
}

impl Guarded {
    /// `bytes` whose address is a multiple of `alignment` and, if that is below the highest class, of nothing larger.
    pub fn new(stream: &Stream, bytes: usize, alignment: usize) -> Result<Self> {
        let start = GUARD_BYTES + alignment % VECTOR_BYTES;
        let whole = Buffer::filled(stream, (start + bytes + GUARD_BYTES).next_multiple_of(VECTOR_BYTES), POISON)?;
        Ok(Self { whole, inside: start..start + bytes })
    }

    /// The first byte after the leading band.
    pub fn address(&self) -> Address {
        self.whole.address().plus(self.inside.start)
    }
}

/// Arguments for a problem. What a run reads is random; outputs that it does not read, and all gaps, are poison.
pub struct Sample {
    stream: Stream,
    /// Each operand and its memory.
    pub tensors: Vec<(Operand, Guarded)>,
    /// The scalars.
    pub scalars: Scalars,
}

/// The addresses for a call, and the packed weights that one of them may point into.
pub type Bound = (Vec<(&'static str, Address)>, Option<Packed>);

impl Sample {
    /// Allocates and fills. An operand's data depends on the seed, its name and its fill, and not on the device.
    pub fn new(stream: &Stream, operands: Vec<Operand>, scalars: Scalars, seed: u64) -> Result<Self> {
        stream.device().ensure_room(Operand::total_bytes(&operands))?;
        let make = |operand: Operand| {
            let Operand { name, desc, fill, .. } = &operand;
            let memory = Guarded::new(stream, desc.span_bytes(), desc.alignment())?;
            if operand.is_read(&scalars) {
                let seed = seed ^ xxhash_rust::xxh3::xxh3_64(name.as_bytes());
                // SAFETY: new memory of the tensor's span.
                unsafe { Filler::new(desc.dtype()).fill(stream, desc, memory.address(), *fill, seed)? };
            }
            Ok((operand, memory))
        };
        Ok(Self { stream: stream.clone(), tensors: operands.into_iter().map(make).collect::<Result<_>>()?, scalars })
    }

    /// The stream that all its work goes to.
    pub fn stream(&self) -> &Stream {
        &self.stream
    }

    /// Each operand's address.
    pub fn addresses(&self) -> Vec<(&'static str, Address)> {
        self.tensors.iter().map(|(operand, memory)| (operand.name, memory.address())).collect()
    }

    /// The addresses for a run of `plan`, with the weights packed if it wants them so.
    pub fn bind(&self, plan: &Plan) -> Result<Bound> {
        let device = plan.device().name();
        let stream_device = self.stream.device().name();
        require(stream_device == device, "the sample's device", format_args!("the plan's, {device}"), stream_device)?;
        let count = plan.operands().len();
        require(self.tensors.len() == count, "the number of the sample's tensors", count, self.tensors.len())?;
        for ((ours, memory), wanted) in self.tensors.iter().zip(plan.operands()) {
            let is_same = (ours.name, ours.desc) == (wanted.name, wanted.desc);
            let expected = format_args!("{} as {}", wanted.name, wanted.desc);
            require(is_same, "the sample's tensor", expected, format_args!("{} as {}", ours.name, ours.desc))?;
            // The fields are public, so that checks can look at the guard bands.
            let room = memory.whole.bytes().saturating_sub(memory.inside.start);
            let holds = room >= wanted.desc.span_bytes() && memory.whole.device().name() == device;
            let is_aligned = memory.address().0.is_multiple_of(wanted.desc.alignment());
            let given = format_args!("{room} bytes at {:#x} on {}", memory.address().0, memory.whole.device().name());
            require(holds && is_aligned, "the sample's memory", format_args!("able to hold {expected}"), given)?;
        }

        let mut tensors = self.addresses();
        let Some(index) = plan.operands().iter().position(|operand| operand.access == Access::Packed) else {
            return Ok((tensors, None));
        };
        let call = Call { stream: &self.stream, tensors: &tensors, scalars: &self.scalars, workspace: Address::NULL };
        // SAFETY: our own memory for those operands, which is freed in this stream's order.
        let packed = unsafe { plan.pack_folding(&call)? };
        tensors[index].1 = packed.buffer.address();
        Ok((tensors, Some(packed)))
    }
}
