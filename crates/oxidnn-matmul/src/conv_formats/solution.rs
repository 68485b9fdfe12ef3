//! Each of the convolution's solutions, with the copies around it.

use std::sync::Arc;

use oxidnn_core::Result;
use oxidnn_core::cost::Cost;
use oxidnn_core::device::Target;
use oxidnn_core::gpu::Kernel;
use oxidnn_core::plan::{Call, Candidates, Decline, Place, Program, Solution, Solutions, Step, boxed};
use oxidnn_core::tensor::{DType, TensorDesc};
use oxidnn_ops::engines::cast::{Cast, CastCopy};

use super::{ConvFormats, Staged};

pub fn solve(problem: &ConvFormats, target: &Target) -> Solutions {
    let (output, desc) = problem.plain.output();
    let mut before = Program::default();
    let mut places = Vec::new();
    let mut copy_out = None;
    for staged in &problem.staged {
        let [stored, plain] = staged.views().map_err(|why| Decline::needs("tensors that can be copied", why))?;
        let place = before.allocate(staged.plain.bytes());
        places.push((staged.name, place));
        let ends = [(stored, Place::operand(staged.name)), (plain, place)];
        let copy = |[(from, source), (to, destination)]: [(TensorDesc, Place); 2], wrap: fn(_) -> Arc<dyn Solution>| {
            let solutions = CastCopy { from, to, cast: staged.format.cast.unwrap_or(Cast::F32) }.solve(target)?;
            let solution = solutions.into_iter().next().ok_or(Decline::Needs("tensors that can be copied"))?;
            Ok::<_, Decline>(Arc::new(Step::new(wrap(solution)).tensor("from", source).tensor("to", destination)))
        };
        if staged.name != output {
            before.push(copy(ends, Arc::from)?);
            continue;
        }
        if desc.dtype().is_common_float() {
            before.push(copy(ends, |copy| Arc::new(IfBlending(copy)))?);
        }
        copy_out = Some(copy([ends[1], ends[0]], Arc::from)?);
    }

    let Candidates { offered, withheld, .. } = Candidates::of(&problem.plain, target);
    boxed(offered.iter().chain(&withheld).map(|conv| {
        let mut program = before.clone().named(conv.label());
        let step = Step::new(conv.solution().clone()).inherit_operands();
        program.push(places.iter().fold(step, |step, &(name, place)| step.tensor(name, place)));
        copy_out.iter().for_each(|step| program.push(step.clone()));
        program
    }))
}

impl Staged {
    /// The stored tensor and the plain one, with the same axes.
    fn views(&self) -> Result<[TensorDesc; 2]> {
        let Some(layout) = self.format.layout else { return Ok([self.stored, self.plain]) };
        let mut strides = self.plain.strides().to_vec();
        strides.push(1);
        strides[1] = layout.length();
        let plain = TensorDesc::strided(self.plain.dtype(), self.stored.shape(), &strides)?;
        if plain.dtype() != DType::I32 {
            return Ok([self.stored, plain]);
        }
        // Copies pass through f32, which holds every byte but not every int32.
        let as_bytes = |desc: &TensorDesc| {
            let size = desc.dtype().size();
            let axes = desc.axes().map(|(length, stride)| (length, stride * size));
            let (shape, strides): (Vec<_>, Vec<_>) = axes.chain([(size, 1)]).unzip();
            TensorDesc::strided(DType::U8, &shape, &strides).map(|bytes| bytes.aligned_to(desc.alignment()))
        };
        Ok([as_bytes(&self.stored)?, as_bytes(&plain)?])
    }
}

/// A copy of the old output, which only a run with a `beta` needs.
struct IfBlending(Box<dyn Solution>);

impl Solution for IfBlending {
    fn config(&self) -> String {
        self.0.config()
    }

    fn cost(&self) -> Cost {
        Cost::ZERO
    }

    fn kernels(&self) -> Vec<&Kernel> {
        self.0.kernels()
    }

    unsafe fn run(&self, call: &Call) -> Result<()> {
        if call.scalars.float("beta") == 0.0 {
            return Ok(());
        }
        // SAFETY: the caller's promise.
        unsafe { self.0.run(call) }
    }
}
