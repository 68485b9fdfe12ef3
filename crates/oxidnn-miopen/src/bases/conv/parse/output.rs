//! What MIOpenDriver prints for a convolution. The columns are in its order, but the counts are the true ones.

use oxidnn_check::{Reference, Verdict};
use oxidnn_core::plan::{Candidate, Problem};
use oxidnn_core::tensor::{DType, Dims};
use oxidnn_matmul::conv::{ConvProblem, Layer, Pass};

use crate::driver::general;
use crate::driver::{Flags, Lines, Timing};

/// MIOpen's number for the implicit GEMM algorithm.
const IMPLICIT_GEMM: u32 = 5;

pub struct ConvLines {
    problem: ConvProblem,
    pass: Pass,
    has_bias: bool,
    /// MIOpen's bound on its RMS figure.
    tolerance: f64,
}

impl ConvLines {
    pub fn new(problem: &ConvProblem, pass: Pass, flags: &Flags) -> Self {
        let base = match flags.dtype {
            DType::F16 => 8.2e-3,
            DType::BF16 => 6.56e-2,
            _ => 1.5e-6,
        };
        let tolerance = if pass == Pass::BackwardWeights { 2.0 * base } else { base };
        Self { problem: problem.clone(), pass, has_bias: pass == Pass::Forward && flags.is_on("bias"), tolerance }
    }

    fn direction(&self) -> &'static str {
        ["Forward", "Backward Data", "Backward Weights"][self.pass as usize]
    }

    fn stats(&self, ms: f64) -> [String; 2] {
        let layer = self.problem.layer();
        let work = self.problem.work();
        // One spatial axis is printed as two.
        let spatial = |shape: &[usize]| [&[1][..usize::from(shape.len() == 3)], &shape[2..]].concat();
        let filter = spatial(layer.w().shape());
        let out = spatial(layer.y().shape());
        let outer = &layer.x().shape()[..2];
        let k = &layer.y().shape()[1..2];
        let columns =
            if self.pass == Pass::BackwardData { [outer, &filter, k, &out] } else { [outer, &out, &filter, k] };
        let columns: Vec<_> = columns.concat().iter().map(usize::to_string).collect();
        let header = match (filter.len(), self.pass) {
            (3, Pass::Forward) => "name  , n, c, do, ho, wo, z, y, x, k",
            (3, _) => "name, n, c, do, ho, wo, z, x, y, k",
            _ => "name, n, c, ho, wo, x, y, k",
        };
        let name =
            format!("{}-conv{}u{}", ["fwd", "bwdd", "bwdw"][self.pass as usize], Dims(&filter), layer.axes()[0].stride);
        let bytes = [layer.x(), layer.w(), layer.y()].map(|desc| desc.bytes());
        let written = bytes[self.pass.written()];
        let all = bytes.iter().sum::<usize>();
        let rate = |amount: f64| amount / ms.max(1e-9) / 1e6;
        [
            format!("stats: {header}, flopCnt, bytesRead, bytesWritten, GFLOPs, GB/s, timeMs"),
            format!(
                "stats: {name}, {},  {}, {}, {written}, {:.0}, {:.0}, {ms:.6}",
                columns.join(", "),
                work.flops,
                all - written,
                rate(work.flops),
                rate(all as f64)
            ),
        ]
    }
}

fn failure(what: &str, verdict: &Verdict) -> Option<String> {
    verdict
        .fault
        .as_ref()
        .map(|_| format!("{what} FAILED: {} > {}", general(verdict.worst.0), general(verdict.worst.1)))
}

fn reference(verdict: &Verdict) -> &'static str {
    if verdict.reference == Reference::Gpu { "GPU" } else { "CPU" }
}

impl Lines for ConvLines {
    fn timing(&self, Timing { candidate, time_us, wall_us }: &Timing) -> Vec<String> {
        let direction = self.direction();
        let ms = time_us / 1e3;
        let wall = wall_us.map(|(wall, planning)| {
            format!(
                "Wall-clock Time {direction} Conv. Elapsed: {} ms, Auxiliary API calls: {} ms (GWSS: 0)",
                general(wall / 1e3),
                general(planning / 1e3)
            )
        });
        let mut lines = Vec::from_iter(wall);
        lines.push(format!(
            "MIOpen {direction} Conv. Algorithm: {IMPLICIT_GEMM}, Solution: {}/{}",
            candidate.id, candidate.solver
        ));
        lines.push(format!("GPU Kernel Time {direction} Conv. Elapsed: {ms:.6} ms (average)"));
        lines.extend(self.stats(ms));
        // The convolution's own kernel adds the bias, so its time is in the line above.
        lines.extend(self.has_bias.then(|| "GPU Kernel Time Forward Conv. Bias Elapsed: 0.000000 ms".into()));
        lines
    }

    fn verdict(&self, verdict: &Verdict) -> String {
        let what =
            ["Forward Convolution", "Backward Convolution Data", "Backward Convolution Weights"][self.pass as usize];
        // Each element's own bound decides, so a pass may have an RMS figure above MIOpen's limit.
        let limit = if verdict.rms < self.tolerance { self.tolerance } else { verdict.rms_bound };
        failure(what, verdict).unwrap_or_else(|| {
            format!(
                "{what} Verifies OK on {} reference ({} < {})",
                reference(verdict),
                general(verdict.rms),
                general(limit)
            )
        })
    }

    fn solutions(&self, solutions: &[Candidate]) -> Vec<String> {
        let line = |candidate @ Candidate { solver, id, estimate_us, .. }: &Candidate| {
            let solution = candidate.solution();
            format!(
                "- id: {id} algo: {IMPLICIT_GEMM}, time: {} ms, ws: {}, name: {solver}",
                general(estimate_us / 1e3),
                solution.workspace()
            )
        };
        std::iter::once(format!("{} Conv solutions available: {}", self.direction(), solutions.len()))
            .chain(solutions.iter().map(line))
            .collect()
    }
}

pub struct BiasLines;

impl Lines for BiasLines {
    fn timing(&self, timing: &Timing) -> Vec<String> {
        vec![format!("GPU Kernel Time Backward Bias Conv. Elapsed: {:.6} ms", timing.time_us / 1e3)]
    }

    fn verdict(&self, verdict: &Verdict) -> String {
        const WHAT: &str = "Backward Convolution Bias";
        failure(WHAT, verdict).unwrap_or_else(|| {
            format!("{WHAT} Verifies OK on {} reference ({})", reference(verdict), general(verdict.rms))
        })
    }
}

/// A few words for tables.
pub fn label(layer: &Layer, flags: &Flags) -> String {
    let mut label = format!(
        "{} {} {} k{} f{}",
        flags.text("mode"),
        flags.dtype,
        Dims(layer.x().shape()),
        layer.y().shape()[1],
        Dims(&layer.w().shape()[2..])
    );
    let (strides, dilations): (Vec<_>, Vec<_>) = layer.axes().iter().map(|axis| (axis.stride, axis.dilation)).unzip();
    for (letter, mut values) in
        [('s', strides), ('d', dilations), ('g', vec![flags.integer("group_count").max(1) as usize])]
    {
        if values.iter().all(|&value| value == values[0]) {
            values.truncate(1);
        }
        if values != [1] {
            label += &format!(" {letter}{}", Dims(&values));
        }
    }
    let layout = match flags.text("in_layout") {
        "" => format!("NC{}", &"DHW"[3 - layer.axes().len()..]),
        given => given.to_uppercase(),
    };
    format!("{label} {layout}")
}
