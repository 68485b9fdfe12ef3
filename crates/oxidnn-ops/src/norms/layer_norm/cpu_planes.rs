//! Group norm where each channel is a plane in memory: its weight and bias are then constants of the loops.
//!
//! A task takes whole groups, and maps each as soon as it is reduced. Going backward, two sums for each plane give both
//! dx and the parameters' gradients, which are added over the samples in order.

use std::ops::Range;

use oxidnn_core::cost::Cost;
use oxidnn_core::device::Address;
use oxidnn_core::plan::{Call, Decline, Solution, Solutions, boxed};
use oxidnn_core::tensor::TensorDesc;
use oxidnn_core::{Result, dispatch, memory};
use oxidnn_cpu::{CpuInfo, Isa, multiply_add, prefetch, with_scratch};
use pulp::Simd;

use super::statistics::{Normaliser, half_distance, needs_f64, normalised};
use super::{Kind, NormLayer, NormProblem, Pass};
use crate::engines::activation::{Function, Mode};
use crate::engines::rows::cpu::{BLOCK, Matrix, Moments, Reader, Total};

/// A task has about this many elements.
const TASK_ELEMENTS: usize = 1 << 15;
const FLOATS_PER_CACHE_LINE: usize = 16;

struct Planes {
    layer: NormLayer,
    pass: Pass,
    cpu: CpuInfo,
    /// The groups of all samples, the channels in each, and the elements in a channel's plane.
    groups: usize,
    channels: usize,
    area: usize,
    /// x, dy or x again, and y or dx, with a row for each plane.
    matrices: [Matrix; 3],
}

pub fn solve(&NormProblem { layer, pass, .. }: &NormProblem, cpu: &CpuInfo) -> Solutions {
    let (Kind::Group(groups), x) = (layer.kind, layer.x) else { return Err(Decline::Needs("a group norm")) };
    let has_planes = x.rank() > 2 && x.strides().last() == Some(&1) && !x.is_empty();
    Decline::unless(has_planes, "a last axis that is the fastest in memory, and is not the channels")?;
    Decline::unless(layer.residual.is_none(), "no residual")?;
    let tensors = match pass {
        Pass::Forward { y, .. } => [x, x, y],
        Pass::Backward { dy, dx } => {
            Decline::unless(layer.activation == Mode::Identity, "no activation going backward")?;
            [x, dy, dx]
        }
    };
    let matrices = tensors.map(|desc| Matrix::new(&desc, &[0, 1], &Vec::from_iter(2..x.rank())));
    let channels = x.shape()[1] / groups;
    let area = x.shape()[2..].iter().product();
    boxed([Planes { layer, pass, cpu: *cpu, groups: x.shape()[0] * groups, channels, area, matrices }])
}

/// Prefetches what follows a block in memory, which is likely to be the next block.
#[inline(always)]
fn prefetch_after(block: &[f32]) {
    for offset in (0..block.len()).step_by(FLOATS_PER_CACHE_LINE) {
        prefetch(block.as_ptr_range().end.wrapping_add(offset));
    }
}

/// The sums of `dy (x - mean) rstd` and of `dy`.
#[inline(always)]
fn gradient_sums<S: Simd>(simd: S, x: &[f32], dy: &[f32], mean: f32, rstd: f32) -> [f32; 2] {
    let mut sums = [simd.splat_f32s(0.0); 2];
    let (x, x_rest) = S::as_simd_f32s(x);
    let (dy, dy_rest) = S::as_simd_f32s(dy);
    for (&x, &dy) in x.iter().zip(dy) {
        sums = [multiply_add(simd, dy, normalised(simd, x, mean, rstd), sums[0]), simd.add_f32s(sums[1], dy)];
    }
    let mut sums = [simd.reduce_sum_f32s(sums[0]), simd.reduce_sum_f32s(sums[1])];
    for (&x, dy) in x_rest.iter().zip(dy_rest) {
        sums = [sums[0] + dy * normalised(pulp::Scalar, x, mean, rstd), sums[1] + dy];
    }
    sums
}

/// One thread's readers and its output buffer.
struct Worker<'a> {
    planes: &'a Planes,
    isa: Isa,
    x: Reader<'a>,
    dy: Reader<'a>,
    output: Address,
    buffer: &'a mut [f32],
}

impl Worker<'_> {
    /// Lets `formula` write each block of a plane, given those of x and, going backward, of dy.
    ///
    /// # Safety
    /// The plane must exist, and be this thread's to write.
    #[inline(always)]
    unsafe fn map(&mut self, plane: usize, formula: impl Fn(&mut [f32], &[f32], &[f32])) {
        let matrix = &self.planes.matrices[2];
        let is_backward = matches!(self.planes.pass, Pass::Backward { .. });
        for block in self.planes.blocks() {
            // SAFETY: the caller's promise.
            unsafe {
                let dy = if is_backward { self.dy.block(self.isa, plane, &block) } else { &[] };
                let in_place = matrix.in_place(self.output, plane, &block);
                let is_buffered = in_place.is_none();
                if let Some(output) = &in_place {
                    prefetch_after(output);
                }
                let to = in_place.unwrap_or(&mut self.buffer[..block.len()]);
                formula(to, self.x.block(self.isa, plane, &block), dy);
                if is_buffered {
                    matrix.write(self.isa, self.output, plane, block, to);
                }
            }
        }
    }

    /// Writes a group's y, and returns its mean and rstd.
    ///
    /// # Safety
    /// The planes must exist, and be this thread's to write.
    #[inline(always)]
    unsafe fn forward(
        &mut self,
        planes: Range<usize>,
        affine: [&[f32]; 2],
        epsilon: f32,
        activation: Function,
    ) -> (f32, f32) {
        let mut total = Moments::<true>::EMPTY;
        for plane in planes.clone() {
            for block in self.planes.blocks() {
                // SAFETY: the caller's promise.
                let x = unsafe { self.x.block(self.isa, plane, &block) };
                prefetch_after(x);
                let more = Moments::<true>::of(x, x);
                let more = if needs_f64(more, epsilon) { Moments::<true>::in_f64(x) } else { more };
                total = Moments::<true>::merge(total, more);
            }
        }
        let normaliser = Normaliser::new(total, (planes.len() * self.planes.area) as f64, epsilon);
        for ((plane, &weight), &bias) in planes.zip(affine[0]).zip(affine[1]) {
            // SAFETY: the caller's promise.
            unsafe {
                self.map(
                    plane,
                    #[inline(always)]
                    move |y, x, _| {
                        for (y, x) in y.iter_mut().zip(x) {
                            *y = normaliser.apply(*x) * weight + bias;
                        }
                        activation.apply(y);
                    },
                );
            }
        }
        normaliser.statistics()
    }

    /// Writes a group's dx, and appends each plane's part of dweight and dbias to `parts`.
    ///
    /// # Safety
    /// The planes must exist, and be this thread's to write.
    #[inline(always)]
    unsafe fn backward<S: Simd>(
        &mut self,
        simd: S,
        planes: Range<usize>,
        weights: &[f32],
        [mean, rstd]: [f32; 2],
        parts: &mut Vec<[f32; 2]>,
    ) {
        let mut slope = 0.0;
        let mut offset = 0.0;
        for (plane, &weight) in planes.clone().zip(weights) {
            let mut dweight = 0.0;
            let mut dbias = 0.0;
            for block in self.planes.blocks() {
                // SAFETY: the caller's promise.
                let (x, dy) =
                    unsafe { (self.x.block(self.isa, plane, &block), self.dy.block(self.isa, plane, &block)) };
                let sums = gradient_sums(simd, x, dy, mean, rstd);
                dweight += f64::from(sums[0]);
                dbias += f64::from(sums[1]);
            }
            slope += dweight * f64::from(weight);
            offset += dbias * f64::from(weight);
            parts.push([dweight as f32, dbias as f32]);
        }
        // The second factor of rstd comes last, since its square may leave the range of f32.
        let per_element = 1.0 / (planes.len() * self.planes.area) as f64;
        let slope = (2.0 * slope * per_element) as f32 * rstd;
        let offset = (offset * per_element) as f32;
        for (plane, &weight) in planes.zip(weights) {
            // SAFETY: the caller's promise.
            unsafe {
                self.map(
                    plane,
                    #[inline(always)]
                    move |dx, x, dy| {
                        for ((dx, x), dy) in dx.iter_mut().zip(x).zip(dy) {
                            *dx = (dy * weight - offset - half_distance(*x, mean) * slope) * rstd;
                        }
                    },
                );
            }
        }
    }
}

impl Planes {
    #[inline(always)]
    fn blocks(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        let area = self.area;
        (0..area).step_by(BLOCK).map(move |first| first..area.min(first + BLOCK))
    }

    fn groups_per_task(&self) -> usize {
        TASK_ELEMENTS.div_ceil(self.channels * self.area)
    }

    /// Returns each plane's part of dweight and dbias, if it goes backward.
    ///
    /// # Safety
    /// The call must hold the problem's tensors, and no other thread may be using these groups of the outputs.
    unsafe fn task(
        &self,
        call: &Call,
        groups: Range<usize>,
        [weights, biases]: &[Vec<f32>; 2],
    ) -> Result<Vec<[f32; 2]>> {
        let isa = self.cpu.isa;
        let [x, dy, _] = &self.matrices;
        let is_forward = matches!(self.pass, Pass::Forward { .. });
        let mut parts = memory::with_capacity(if is_forward { 0 } else { groups.len() * self.channels })?;
        let epsilon = call.scalars.float_or("eps", 0.0) as f32;
        let activation = self.layer.activation.with(call.scalars);
        let [means, rstds] = ["mean", "rstd"].map(|name| call.tensor_or_null(name).cast::<f32>());
        let output = call.tensor(if let Pass::Forward { .. } = self.pass { "y" } else { "dx" });
        // SAFETY: the caller's promise; the statistics are packed f32, one for each group.
        with_scratch([BLOCK; 3], |[x_buffer, dy_buffer, buffer]| unsafe {
            let x = Reader::new(x, call.tensor("x"), x_buffer);
            let dy = Reader::new(dy, call.tensor_or_null("dy"), dy_buffer);
            let mut worker = Worker { planes: self, isa, x, dy, output, buffer };
            dispatch!(isa, |simd| for group in groups {
                let planes = group * self.channels..(group + 1) * self.channels;
                let channel = planes.start % weights.len();
                if let Pass::Forward { saves_statistics, .. } = self.pass {
                    let statistics =
                        worker.forward(planes, [&weights[channel..], &biases[channel..]], epsilon, activation);
                    if saves_statistics {
                        (*means.add(group), *rstds.add(group)) = statistics;
                    }
                } else {
                    worker.backward(
                        simd,
                        planes,
                        &weights[channel..],
                        [*means.add(group), *rstds.add(group)],
                        &mut parts,
                    );
                }
            });
        });
        Ok(parts)
    }
}

impl Solution for Planes {
    fn config(&self) -> String {
        "planes".into()
    }

    fn cost(&self) -> Cost {
        let planes = self.groups_per_task().min(self.groups) * self.channels;
        self.cpu.parallel(self.groups.div_ceil(self.groups_per_task()), planes as f64 * (0.8 * self.area as f64 + 20.0))
    }

    unsafe fn run(&self, call: &Call) -> Result<()> {
        let NormLayer { x, weight, bias, .. } = self.layer;
        let isa = self.cpu.isa;
        let channels = x.shape()[1];
        let is_forward = matches!(self.pass, Pass::Forward { .. });
        let vector = |desc: &TensorDesc| Matrix::new(desc, &[], &[0]);
        let read = |desc: Option<TensorDesc>, name, absent: f32| -> Result<Vec<f32>> {
            let mut values = memory::filled(absent, channels)?;
            // SAFETY: the whole of an input.
            desc.inspect(|desc| unsafe { vector(desc).read(isa, call.tensor(name), 0, 0..channels, &mut values) });
            Ok(values)
        };
        let affine = [read(weight, "weight", 1.0)?, read(bias.filter(|_| is_forward), "bias", 0.0)?];
        // SAFETY: the caller's promise, and the ranges do not overlap.
        let task = |groups| unsafe { self.task(call, groups, &affine) };
        let parts = call.pool().try_map_ranges(self.groups, self.groups_per_task(), task)?;
        for (which, (desc, name)) in [(weight, "dweight"), (bias, "dbias")].into_iter().enumerate() {
            let Some(desc) = desc.filter(|_| !is_forward) else { continue };
            let mut sums = memory::zeroed::<f64>(channels)?;
            for (part, channel) in parts.iter().flatten().zip((0..channels).cycle()) {
                sums[channel] += f64::from(part[which]);
            }
            let packed = TensorDesc::new(desc.dtype(), &[channels])?;
            let sums = memory::collect(sums.iter().map(|&it| it as f32))?;
            // SAFETY: the whole of an output.
            unsafe { vector(&packed).write(isa, call.tensor(name), 0, 0..channels, &sums) };
        }
        Ok(())
    }
}
