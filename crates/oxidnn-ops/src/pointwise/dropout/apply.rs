//! Dropout as a map: with Philox, or with a given mask.

use oxidnn_core::device::Address;
use oxidnn_core::gpu::{GpuInfo, Kernel, SourceFile};
use oxidnn_core::plan::{Call, Decline, Solutions};
use oxidnn_core::{Result, dispatch, source_file};
use oxidnn_cpu::CpuInfo;
use oxidnn_cpu::math::select;

use super::{Dropout, Generator, Mask};
use crate::engines::map::{self, Launcher, Map, Pointwise, Port, Tile};
use crate::engines::philox::{self, Philox, Rate};

static SOURCE: SourceFile = source_file!("apply.cu", philox::SOURCE, map::SOURCE);

/// The input that numbers the draws.
const POSITION: usize = 2;

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Values {
    philox: Philox,
    /// Null if there is none.
    counter: Address,
    rate: Rate,
}

pub fn solve_gpu(problem: &Dropout, gpu: &GpuInfo) -> Solutions {
    problem.require_no_states().and_then(|()| map::solve_gpu(problem, gpu))
}

pub fn solve_cpu(problem: &Dropout, cpu: &CpuInfo) -> Solutions {
    problem.require_no_states().and_then(|()| map::solve_cpu(problem, cpu))
}

impl Dropout {
    fn require_no_states(&self) -> Result<(), Decline> {
        Decline::unless(!matches!(self.generator, Some(Generator::Xorwow { .. })), "Philox or a given mask")
    }

    /// The same tensors, with the mask read from memory.
    pub(super) fn with_given_mask(&self) -> Self {
        Self { mask: Mask::Given, generator: None, ..*self }
    }

    /// The second stage, if there is one, reads the mask that the first has drawn.
    fn draws_at(&self, stage: usize) -> bool {
        self.generator.is_some() && stage == 0
    }
}

impl Pointwise for Dropout {
    type Values = Values;

    fn maps(&self) -> Vec<Map> {
        let [from, to] = self.names();
        let shape = self.from.shape();
        let none = Port::default();
        let from = Port::new(from, &self.from);
        let to = Port::new(to, self.result());
        let mask = Port::new("mask", &self.noise);
        let position = Port::position(&self.noise);
        let apply = Map::new(shape, &[from, mask, none], &[to, none]);
        match self.mask {
            Mask::Given => vec![apply],
            Mask::Absent => vec![Map::new(shape, &[from, none, position], &[to, none])],
            // Each byte of the mask must have one writer.
            Mask::Stored if self.broadcasts() => {
                vec![Map::new(self.noise.shape(), &[none, none, position], &[none, mask]), apply]
            }
            Mask::Stored => vec![Map::new(shape, &[from, none, position], &[to, mask])],
        }
    }

    fn values(&self, call: &Call) -> Result<Values> {
        let mut philox =
            Philox { seed: call.scalars.integer_or("seed", 0), offset: call.scalars.integer_or("offset", 0) };
        let counter = call.tensor_or_null("counter");
        if counter != Address::NULL && !call.stream.device().is_gpu() {
            // SAFETY: the operand's two numbers, in host memory. Only a solution's `run` calls this.
            let [seed, offset] = unsafe { counter.cast::<[u64; 2]>().read() };
            philox = Philox { seed: philox.seed.wrapping_add(seed), offset: philox.offset.wrapping_add(offset) };
        }
        Ok(Values { philox, counter, rate: Self::rate(call.scalars)? })
    }

    fn kernel(&self, stage: usize, launcher: &Launcher) -> Kernel {
        let draws = match self.draws_at(stage) {
            false => "given",
            true if launcher.lanes > 1 && launcher.repeats(POSITION) => "shared",
            true if launcher.lanes > 1 && launcher.is_consecutive(POSITION) => "consecutive",
            true => "separate",
        };
        let counter = self.generator == Some(Generator::Philox { counter: true });
        launcher.kernel::<Values>(&SOURCE, "drop_elements").text("DRAWS", draws).flag("COUNTER", counter)
    }

    fn compute(&self, stage: usize, &Values { philox, rate, .. }: &Values, tile: &mut Tile) {
        let [first, across, down] = tile.position(POSITION).map(|it| it as u64);
        let Tile { isa, values: [values, mask, ..], columns, .. } = tile;
        let run = if down == across * *columns as u64 { mask.len() } else { *columns };
        dispatch!(*isa, |_simd| {
            if self.draws_at(stage) {
                for (row, mask) in (0..).zip(mask.chunks_mut(run)) {
                    philox.mask(rate, first + row * down, across, mask);
                }
            }
            apply(rate, mask, values);
        })
    }
}

/// Scales the values that `mask` keeps, and zeroes the others.
#[inline(always)]
pub(super) fn apply(rate: Rate, mask: &[f32], values: &mut [f32]) {
    for (value, &keep) in values.iter_mut().zip(mask) {
        *value = select((keep != 0.0) & (rate.scale != 0.0), *value * rate.scale, 0.0);
    }
}
