//! The element-wise pattern: load an element of each input, apply a formula, store an element of each output.
//!
//! An op implements [`Pointwise`] and lists [`solve_cpu`] and [`solve_gpu`]. A formula works in place on f32 values:
//! value i starts as input i, and ends up in output i. Strides, broadcasting, types, threads and vectors are dealt with
//! here.

mod cpu;
mod gpu;
#[cfg(feature = "generators")]
pub mod random;

use oxidnn_core::device::{Address, Target};
use oxidnn_core::gpu::Kernel;
use oxidnn_core::plan::{Access, Call, Op, Operand, Solutions, Work};
use oxidnn_core::tensor::{DType, Dims, HostView, MAX_RANK, TensorDesc};
use oxidnn_core::{Result, require};

pub use cpu::{Tile, solve_cpu};
pub use gpu::{Launcher, SOURCE, solve_gpu};

pub const MAX_INPUTS: usize = 8;
/// Inputs and outputs together.
const MAX_PORTS: usize = 13;

/// An op that is one or more maps, run in order.
pub trait Pointwise: Op {
    /// What the formula needs of one run. It is `repr(C)`, and follows the `Map` in the kernel's parameters.
    type Values: Copy + Sync;

    fn maps(&self) -> Vec<Map>;

    /// Checks the run's scalars, before anything is written.
    fn values(&self, call: &Call) -> Result<Self::Values>;

    /// The formula on a GPU, for the map at `stage` of the list.
    fn kernel(&self, stage: usize, launcher: &Launcher) -> Kernel;

    /// The formula on a CPU.
    fn compute(&self, stage: usize, values: &Self::Values, tile: &mut Tile);
}

/// The solutions of a map that is a step of another op.
pub fn solve<P: Pointwise>(problem: &P, target: &Target) -> Solutions {
    match target {
        Target::Cpu(cpu) => solve_cpu(problem, cpu),
        Target::Gpu(gpu) => solve_gpu(problem, gpu),
    }
}

/// Where a map reads or writes one value.
#[derive(Clone, Copy, Debug, Default)]
pub struct Port {
    operand: &'static str,
    /// `None` if it touches no memory.
    dtype: Option<DType>,
    /// In bytes, from the operand's first element.
    start: usize,
    alignment: usize,
    /// From the last axis to the first until a [`Map`] takes the port, and then by the map's axes.
    strides: [usize; MAX_RANK],
    blends: bool,
}

impl Port {
    /// An operand. It repeats along its axes of length 1, and along leading axes that it lacks.
    pub fn new(operand: &'static str, desc: &TensorDesc) -> Self {
        let mut strides = desc.broadcast_strides();
        strides[..desc.rank()].reverse();
        Self { operand, dtype: Some(desc.dtype()), start: 0, alignment: desc.alignment(), strides, blends: false }
    }

    /// An operand if the problem has it. Otherwise nothing is loaded or stored.
    pub fn optional(operand: &'static str, desc: Option<&TensorDesc>) -> Self {
        desc.map_or_else(Self::default, |desc| Self::new(operand, desc))
    }

    /// Touches no memory, but tells the formula the offset that each element would have in `desc`.
    pub fn position(desc: &TensorDesc) -> Self {
        Self { dtype: None, ..Self::new("", desc) }
    }

    /// Starts `elements` further on.
    pub fn skip(self, elements: usize) -> Self {
        Self { start: self.start + elements * self.size(), ..self }
    }

    /// For the old value of an output: it reads as zero, without a load, if the scalar `beta` is.
    pub fn blending(self) -> Self {
        Self { blends: true, ..self }
    }

    fn size(&self) -> usize {
        self.dtype.map_or(0, DType::size)
    }

    /// Null if this run does not touch it.
    fn address(&self, call: &Call) -> Address {
        let idle = self.dtype.is_none() || (self.blends && call.scalars.float_or("beta", 0.0) == 0.0);
        if idle { Address::NULL } else { call.tensor(self.operand).plus(self.start) }
    }
}

/// A shape and its ports, with the axes in the order in which they are best visited, fastest first, and merged wherever
/// every port allows. Output i may alias input i or a later one, element for element.
#[derive(Clone, Debug)]
pub struct Map {
    /// 1 past the rank.
    lengths: [usize; MAX_RANK],
    rank: usize,
    /// The inputs, then the outputs.
    ports: Vec<Port>,
    inputs: usize,
    /// The neighbours that the formula must see together.
    group: usize,
    /// Whether some input runs along the second axis rather than the first.
    transposes: bool,
}

impl Map {
    /// Follows the memory order of the first output.
    pub fn new(shape: &[usize], inputs: &[Port], outputs: &[Port]) -> Self {
        Self::in_groups(1, shape, inputs, outputs)
    }

    /// For a formula that needs each `group` neighbours of the last axis together. The group is 1 or 2.
    pub fn in_groups(group: usize, shape: &[usize], inputs: &[Port], outputs: &[Port]) -> Self {
        debug_assert!(inputs.len() <= MAX_INPUTS && outputs.len() <= inputs.len().min(MAX_PORTS - inputs.len()));
        let given = [inputs, outputs].concat();
        let leader = outputs.iter().find(|port| port.dtype.is_some()).copied().unwrap_or_default();
        let length = |axis: usize| shape[shape.len() - 1 - axis];
        let mut order: Vec<_> = (0..shape.len()).filter(|&axis| length(axis) != 1).collect();
        order.sort_by_key(|&axis| (group > 1 && axis > 0, leader.strides[axis]));

        let ports = given.iter().map(|&port| Port { strides: [0; MAX_RANK], ..port }).collect();
        let mut map = Self { lengths: [1; MAX_RANK], rank: 0, ports, inputs: inputs.len(), group, transposes: false };
        for axis in order {
            let continues = |&last: &usize| {
                let mut pairs = map.ports.iter().zip(&given);
                pairs
                    .all(|(port, given)| port.strides[last].checked_mul(map.lengths[last]) == Some(given.strides[axis]))
            };
            if let Some(last) = map.rank.checked_sub(1).filter(continues) {
                map.lengths[last] *= length(axis);
                continue;
            }
            map.ports.iter_mut().zip(&given).for_each(|(port, given)| port.strides[map.rank] = given.strides[axis]);
            map.lengths[map.rank] = length(axis);
            map.rank += 1;
        }
        map.rank = map.rank.max(1);

        let fastest =
            |port: &Port| (0..map.rank).filter(|&axis| port.strides[axis] > 0).min_by_key(|&axis| port.strides[axis]);
        let strided = map.ports.iter().filter(|port| port.dtype.is_some() && port.strides[0] > 1);
        if let Some(axis) = strided.filter_map(fastest).find(|&axis| axis > 0) {
            map.lengths[1..=axis].rotate_right(1);
            map.ports.iter_mut().for_each(|port| port.strides[1..=axis].rotate_right(1));
            map.transposes = true;
        }
        map
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.lengths.iter().product()
    }

    /// Whether every port's elements follow each other in memory, in one order.
    #[cfg(target_arch = "x86_64")]
    pub fn is_dense(&self) -> bool {
        self.rank == 1 && self.ports.iter().all(|port| port.strides[0] == 1)
    }

    /// The bytes that the ports load and store, repeats included.
    fn traffic(&self) -> f64 {
        self.len() as f64 * self.ports.iter().map(Port::size).sum::<usize>() as f64
    }
}

/// The work of an op that moves each of its operands once, or twice if it updates it.
pub fn work(operands: &[Operand], flops: usize) -> Work {
    let moves = |operand: &Operand| if operand.access == Access::Update { 2.0 } else { 1.0 };
    Work { flops: flops as f64, bytes: operands.iter().map(|it| moves(it) * it.desc.bytes() as f64).sum() }
}

/// Requires one of the three types that every op computes in.
pub fn require_float(name: &str, desc: &TensorDesc) -> Result<()> {
    require(desc.dtype().is_common_float(), format_args!("the type of {name}"), "fp32, fp16 or bf16", desc.dtype())
}

/// Requires a type and a shape.
pub fn require_like(name: &str, desc: &TensorDesc, dtype: DType, shape: &[usize]) -> Result<()> {
    require(desc.dtype() == dtype, format_args!("the type of {name}"), dtype, desc.dtype())?;
    require(desc.shape() == shape, format_args!("the shape of {name}"), Dims(shape), Dims(desc.shape()))
}

/// Checks that `desc` has the type of `x`, and this shape.
pub fn check_like(name: &str, desc: &TensorDesc, x: &TensorDesc, shape: &[usize]) -> Result<()> {
    require(x.dtype().is_common_float(), "the type of x", "fp32, fp16 or bf16", x.dtype())?;
    require(
        desc.dtype() == x.dtype(),
        format_args!("the type of {name}"),
        format_args!("that of x, {}", x.dtype()),
        desc.dtype(),
    )?;
    require(desc.shape() == shape, format_args!("the shape of {name}"), Dims(shape), Dims(desc.shape()))
}

/// Requires that `given` broadcasts to `shape`: counted from the last axis, each length is the same or 1.
pub fn require_broadcast(name: &str, given: &[usize], shape: &[usize]) -> Result<()> {
    let mut lengths = given.iter().rev().zip(shape.iter().rev());
    let fits = given.len() <= shape.len() && lengths.all(|(given, wanted)| given == wanted || *given == 1);
    require(
        fits,
        format_args!("the shape of {name}"),
        format_args!("one that broadcasts to {}", Dims(shape)),
        Dims(given),
    )
}

/// For references: the element of a broadcast tensor that serves the coordinates `at`.
pub fn broadcast(view: &HostView, at: &[usize]) -> f64 {
    view.at(&at[at.len() - view.desc().rank()..])
}
