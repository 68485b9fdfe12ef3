//! Batch norm on a CPU, as two or three sweeps over each tile of features.
//!
//! A tile has as many neighbouring features as make long runs in memory. With one task for each tile, later sweeps find
//! it in that core's cache. Otherwise its parts are tasks, and each sweep goes back the way the last one came.

mod chunks;
mod coefficients;
pub mod inference;
mod statistics;

use std::ops::Range;

use oxidnn_core::Result;
use oxidnn_core::cost::Cost;
use oxidnn_core::plan::{Call, Solution, Solutions, boxed};
use oxidnn_core::tensor::{TensorDesc, Walk};
use oxidnn_cpu::{CpuInfo, Floats, items_per_task, with_scratch};

use self::chunks::{CHUNK, Part, Sweep, Tile};
use self::coefficients::{Feature, LONG_RUN};
use self::statistics::{Moments, unit_for};
use super::BatchNorm;
use crate::engines::activation::Function;

/// The fewest elements that are worth a task.
const FEWEST_TASK_ELEMENTS: usize = 1 << 14;

struct TiledSolution {
    problem: BatchNorm,
    cpu: CpuInfo,
    /// The features in a tile.
    width: usize,
    /// The neighbouring values of one feature.
    span: usize,
    /// The tasks that share a tile.
    parts: usize,
    /// For each tensor: where its features start, and the elements of a full tile and of the last.
    walks: [Option<[Walk; 3]>; 5],
}

pub fn solve(problem: &BatchNorm, cpu: &CpuInfo) -> Solutions {
    let x = &problem.layer.x;
    let features = problem.features();
    let tensors = problem.tensors();
    let stride = |desc: &TensorDesc| problem.walks(desc)[0].run_stride();
    let is_even = |(_, desc): &(_, TensorDesc)| problem.walks(desc)[0].runs(0..features).nth(1).is_none();
    let slower = problem.value_axes.iter().take_while(|&&axis| x.strides()[axis] >= stride(x)).count();
    let span = problem.value_axes[slower..].iter().map(|&axis| x.shape()[axis]).product::<usize>().max(1);
    let lanes = if span >= LONG_RUN { CHUNK } else { CHUNK / 2 };
    let width = if tensors.iter().flatten().all(is_even) { (lanes / span).min(features).max(1) } else { 1 };

    let tile = |desc: &TensorDesc, width| {
        let mut axes: Vec<_> =
            problem.value_axes.iter().map(|&axis| (desc.shape()[axis], desc.strides()[axis])).collect();
        axes.insert(slower, (width, stride(desc)));
        let (shape, strides): (Vec<_>, Vec<_>) = axes.into_iter().unzip();
        let order: Vec<_> = (0..shape.len()).collect();
        TensorDesc::strided(desc.dtype(), &shape, &strides).ok().map(|tile| Walk::in_order(&tile, &order))
    };
    let walks = tensors.map(|tensor| {
        let (_, desc) = tensor?;
        Some([problem.walks(&desc)[0], tile(&desc, width)?, tile(&desc, (features % width).max(1))?])
    });
    let tiles = features.div_ceil(width).max(1);
    let wanted = if tiles >= 4 * cpu.threads || tiles.is_multiple_of(cpu.threads) { 1 } else { cpu.threads };
    let parts = wanted.min(width * problem.values() / FEWEST_TASK_ELEMENTS).max(1);
    boxed([TiledSolution { problem: problem.clone(), cpu: *cpu, width, span, parts, walks }])
}

/// A run whose operands are valid, which is what makes its methods safe.
struct Run<'a> {
    solution: &'a TiledSolution,
    call: &'a Call<'a>,
    tensors: [Option<Floats>; 5],
    activation: Function,
    /// The scale, the bias, and their gradients.
    parameters: [Option<Floats>; 4],
    /// As [`BatchNorm::statistics_pairs`] lists them.
    statistics: [[Option<Floats>; 2]; 4],
    epsilon: f64,
    momentum: f64,
}

impl Run<'_> {
    fn tiles(&self, features: &Range<usize>) -> [Option<Tile<'_>>; 5] {
        std::array::from_fn(|index| {
            let [starts, full, last] = self.solution.walks[index].as_ref()?;
            let walk = if features.len() == self.solution.width { full } else { last };
            Some(Tile { floats: self.tensors[index]?, start: starts.offset(features.start), walk })
        })
    }

    /// Runs all parts of a sweep, and adds up their sums in order.
    fn sweep_tile(&self, sweep: Sweep, range: &Range<usize>, features: &[Feature]) -> Vec<f64> {
        let TiledSolution { problem, cpu, parts, .. } = self.solution;
        let activation = self.activation;
        let tiles = self.tiles(range);
        // All values of a lone feature can be taken as one run.
        let span = if features.len() == 1 && self.solution.span < CHUNK / 2 {
            problem.values().max(1)
        } else {
            self.solution.span
        };
        let part = |part| {
            let part = Part { problem, activation, sweep, tiles, features, span, part, parts: *parts };
            // SAFETY: this run's operands are valid, and each part of each tile runs once.
            unsafe { part.run(cpu.isa) }
        };
        if self.solution.parts == 1 {
            return part(0);
        }
        let parts = self.call.pool().map(self.solution.parts, part);
        (0..2 * features.len()).map(|index| parts.iter().map(|sums| sums[index]).sum()).collect()
    }

    /// Picks a value near each feature's mean, which keeps the sum of squares from cancelling. It is the median of three
    /// values, from places that are unlikely to be an image's corners.
    fn choose_centres(&self, first: usize, features: &mut [Feature]) {
        let problem = &self.solution.problem;
        let [starts, values] = problem.walks(&problem.layer.x);
        let count = problem.values();
        let Some(x) = self.tensors[0].filter(|_| count > 0) else { return };
        with_scratch([features.len(); 3], |mut samples| {
            for (samples, share) in samples.iter_mut().zip([23, 59, 107]) {
                // SAFETY: an element of each feature of a tile, and those are evenly spaced.
                unsafe {
                    x.read(starts.offset(first) + values.offset(count * share / 128), starts.run_stride(), samples)
                };
            }
            for (index, feature) in features.iter_mut().enumerate() {
                let [a, b, c] = samples.each_ref().map(|samples| samples[index]);
                let median = a.min(b).max(a.max(b).min(c));
                feature.centre = if median.is_finite() { median } else { 0.0 };
            }
        });
    }

    /// Computes the batch's statistics in f32, and again in f64 if those prove unreliable.
    fn measure(&self, range: &Range<usize>, features: &[Feature], epsilon: f64) -> Vec<Moments> {
        let per_value = 1.0 / self.solution.problem.values().max(1) as f64;
        let sweep = |sweep| {
            let sums = self.sweep_tile(sweep, range, features);
            let (distances, squares) = sums.split_at(features.len());
            let moments = Vec::from_iter(distances.iter().zip(squares).map(|(&a, &b)| Moments::new([a, b], per_value)));
            let needs_f64 = moments.iter().zip(squares).any(|(moments, &squares)| moments.needs_f64(squares, epsilon));
            (moments, needs_f64)
        };
        match sweep(Sweep::Measure) {
            (moments, false) => moments,
            (_, true) => sweep(Sweep::MeasureInF64).0,
        }
    }

    /// Runs the whole pass for one tile's features.
    fn normalise(&self, range: Range<usize>) {
        let problem = &self.solution.problem;
        let width = range.len();
        let count = problem.values() as f64;
        let &Self { parameters: [scale, bias, dscale, dbias], epsilon, momentum, .. } = self;
        let [read @ [mean, given_variance], [saved_mean, saved_inv_std], [next_mean, next_variance], of_batch] =
            self.statistics;
        // Unless they are measured, these are the statistics that normalise.
        let [used_mean, used_variance] = if of_batch[0].is_some() { of_batch } else { read };
        let get = |parameter: Option<Floats>, index| {
            let mut value = [0.0];
            // SAFETY: a parameter has a value for each feature.
            parameter.inspect(|it| unsafe { it.read(range.start + index, 1, &mut value) });
            f64::from(value[0])
        };
        let set = |parameter: Option<Floats>, index, value: f64| {
            // SAFETY: a parameter has a value for each feature, and these features are this task's own.
            parameter.inspect(|it| unsafe { it.write(range.start + index, 1, &[value as f32]) });
        };
        let (momentum, per_value) = if count == 0.0 { (0.0, 0.0) } else { (momentum, 1.0 / count) };

        let mut features = vec![Feature { unit: 1.0, ..Feature::default() }; width];
        if problem.measures() {
            self.choose_centres(range.start, &mut features);
        } else {
            for (index, feature) in features.iter_mut().enumerate() {
                feature.centre = get(used_mean, index) as f32;
            }
        }
        let moments = problem.measures().then(|| self.measure(&range, &features, epsilon));
        for (index, feature) in features.iter_mut().enumerate() {
            let old_mean = get(mean, index);
            // It is the inverse of the deviation if the statistics are in that form.
            let old_variance = get(given_variance, index);
            let Moments { mean_offset, variance } = moments
                .as_ref()
                .map_or(Moments { mean_offset: 0.0, variance: get(used_variance, index) }, |moments| moments[index]);
            let inv_std =
                if problem.statistics().is_inverse() { old_variance } else { 1.0 / (variance + epsilon).sqrt() };
            let mean = f64::from(feature.centre) + mean_offset;
            // From here on the centre is the mean, as nearly as f32 holds it.
            let centre = mean as f32;
            let unit = unit_for(inv_std as f32, centre);
            *feature = Feature { unit, centre: centre * unit, inv_std: inv_std / f64::from(unit), ..*feature };
            let gain = get(scale, index) * feature.inv_std;
            feature.gain = gain as f32;
            feature.shift = get(bias, index) as f32;
            if problem.measures() {
                feature.mean_offset = (mean - f64::from(centre)) * f64::from(unit);
                feature.shift = (get(bias, index) - feature.mean_offset * gain) as f32;
            }
            set(saved_mean, index, mean);
            set(saved_inv_std, index, inv_std);
            set(next_mean, index, (1.0 - momentum) * old_mean + momentum * mean);
            let update = momentum * variance * count / (count - 1.0).max(1.0);
            set(next_variance, index, (1.0 - momentum) * old_variance + update);
        }

        if problem.is_backward() {
            let sums = self.sweep_tile(Sweep::SumGradients, &range, &features);
            for (index, Feature { gain, slope, intercept, mean_offset, inv_std, .. }) in features.iter_mut().enumerate()
            {
                let gradient_sum = sums[index];
                let weighted = *inv_std * (sums[width + index] - *mean_offset * sums[index]);
                let factor = -f64::from(*gain) * per_value;
                *slope = (factor * *inv_std * weighted) as f32;
                *intercept = (factor * (gradient_sum - *mean_offset * *inv_std * weighted)) as f32;
                set(dbias, index, gradient_sum);
                set(dscale, index, if count == 0.0 { 0.0 } else { weighted });
            }
        }
        self.sweep_tile(Sweep::Write, &range, &features);
    }
}

impl Solution for TiledSolution {
    fn config(&self) -> String {
        format!("{}x{}_parts{}", self.width, self.span, self.parts)
    }

    fn cost(&self) -> Cost {
        let cycles = ((1 + self.problem.reductions()) * self.width * self.problem.values() / self.parts) as f64 / 3.0;
        self.cpu.parallel(self.problem.features().div_ceil(self.width) * self.parts, cycles)
    }

    unsafe fn run(&self, call: &Call) -> Result<()> {
        let problem = &self.problem;
        let features = self.problem.features();
        let tensors =
            problem.tensors().map(|it| it.map(|(name, desc)| Floats { data: call.tensor(name), dtype: desc.dtype() }));
        let parameter =
            |name, dtype| Some(Floats { data: call.tensor_or_null(name), dtype }).filter(|it| it.data.0 != 0);
        let pair = |pair: Option<([_; 2], &TensorDesc)>| {
            pair.map_or([None; 2], |(names, desc)| names.map(|name| parameter(name, desc.dtype())))
        };
        let scalar = |name| f64::from(call.scalars.float_or(name, 0.0) as f32);
        let run = Run {
            solution: self,
            call,
            tensors,
            activation: problem.layer.activation.with(call.scalars),
            parameters: ["scale", "bias", "dscale", "dbias"].map(|name| parameter(name, problem.layer.scale_type)),
            statistics: problem.statistics_pairs().map(pair),
            epsilon: scalar("epsilon"),
            momentum: scalar("momentum"),
        };
        let tiles = |range: Range<usize>| {
            range.step_by(self.width).for_each(|first| run.normalise(first..features.min(first + self.width)));
        };
        if self.parts == 1 {
            let tiles_per_task =
                items_per_task(&self.cpu, features.div_ceil(self.width), self.width * problem.values());
            call.pool().for_each_range(features, tiles_per_task * self.width, tiles);
        } else {
            tiles(0..features);
        }
        Ok(())
    }
}
