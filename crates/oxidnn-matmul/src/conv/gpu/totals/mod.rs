//! Sums, means and variances for each channel, taken by the kernel that stores the output. See `totals.cuh`.

use std::sync::Arc;

use oxidnn_core::cost::{Cost, DRAM_BYTE, EARLY_LAUNCH};
use oxidnn_core::device::Address;
use oxidnn_core::gpu::{Divisor, Kernel, SourceFile};
use oxidnn_core::plan::{Call, Decline, Solution};
use oxidnn_core::{Result, source_file};

use crate::conv::ConvProblem;
use crate::conv::correlation::{TotalsKind, View};
use crate::post_ops::PostOp;

pub static SOURCE: SourceFile = source_file!("totals.cuh");
static FINISH: SourceFile = source_file!("finish.cu", SOURCE);

/// The size of one `Totals` in `totals.cuh`.
pub const TOTALS_BYTES: usize = 16;
const THREADS: usize = 256;
const MOST_MERGERS: usize = 32;

impl TotalsKind {
    pub fn configure(self, kernel: Kernel) -> Kernel {
        kernel.number("TOTALS", self as usize)
    }

    /// What one output takes, unpacking included.
    pub fn instructions(self) -> usize {
        match self {
            Self::None => 0,
            Self::Sums => 3,
            Self::Means => 4,
            Self::Variances => 5,
        }
    }
}

/// The reductions with which a problem's post-ops end.
#[derive(Clone)]
pub struct Totals {
    out: View,
    pixel_stride: usize,
    /// The sum, the mean and the variance.
    results: [Option<View>; 3],
    /// The images that have results of their own, or 1 if the whole batch shares them.
    pub segments: usize,
}

impl Totals {
    /// `None` if the problem has no reductions. It declines those that are not for each channel of a channels-last output.
    pub fn of(conv: &ConvProblem) -> Result<Option<Self>, Decline> {
        let result = |op: PostOp| Some(View::new(op.kind(), &conv.post_ops.tensor(op.kind())?));
        let results = [PostOp::Sum, PostOp::Mean, PostOp::Variance].map(result);
        let Some(first) = results.iter().flatten().next() else { return Ok(None) };
        let (name, desc) = conv.output();
        let out = View::new(name, &desc);
        let segments = first.shape[0];
        for result in results.iter().flatten() {
            let fits = result.shape == [segments, out.shape[1], 1, 1, 1];
            Decline::require(
                fits,
                "reductions that are all for each channel, or all for each image and channel",
                result,
            )?;
        }
        match out.pixel_stride() {
            Some(pixel_stride) if out.strides[1] == 1 && !desc.is_empty() => {
                Ok(Some(Self { out, pixel_stride, results, segments }))
            }
            _ => Err(Decline::needs("a channels-last output whose pixels are evenly spaced", out)),
        }
    }

    pub fn kind(&self) -> TotalsKind {
        match self.results {
            [_, _, Some(_)] => TotalsKind::Variances,
            [_, Some(_), _] => TotalsKind::Means,
            _ => TotalsKind::Sums,
        }
    }

    fn channels(&self) -> usize {
        self.out.shape[1]
    }
}

/// A kernel that leaves the partial totals of its blocks at the end of its workspace, and the launch that merges them.
pub struct WithTotals {
    main: Box<dyn Solution>,
    totals: Arc<Totals>,
    /// The partial results of each segment.
    parts: usize,
    mergers: usize,
    finish: Kernel,
}

#[repr(C)]
struct ResultParams {
    data: Address,
    strides: [usize; 2],
}

#[repr(C)]
struct Params {
    partials: Address,
    out: Address,
    results: [ResultParams; 3],
    blocks_in_segment: Divisor,
    channels: usize,
    parts: usize,
    pixels: usize,
    pixel_stride: usize,
}

impl WithTotals {
    /// `main` must write `parts` partial results for each segment, just past the workspace that it asks for.
    pub fn new(main: Box<dyn Solution>, totals: &Arc<Totals>, parts: usize) -> Self {
        let mergers = parts.div_ceil(2).next_power_of_two().min(MOST_MERGERS);
        let [sum, mean, variance] = totals.results.map(|result| result.map(|view| view.dtype));
        let finish = Kernel::new::<Params>(&FINISH, "finish_totals", THREADS)
            .dtype("Out", totals.out.dtype)
            .dtype("Sum", sum)
            .dtype("Mean", mean)
            .dtype("Variance", variance)
            .number("MERGERS", mergers)
            .starts_early();
        Self { main, totals: totals.clone(), parts, mergers, finish: totals.kind().configure(finish) }
    }

    fn partials_bytes(&self) -> usize {
        self.totals.segments * self.parts * self.totals.channels() * TOTALS_BYTES
    }
}

impl Solution for WithTotals {
    fn config(&self) -> String {
        self.main.config()
    }

    fn cost(&self) -> Cost {
        self.main.cost() + EARLY_LAUNCH.times(2) + DRAM_BYTE.times(self.partials_bytes())
    }

    fn workspace(&self) -> usize {
        self.main.workspace() + self.partials_bytes()
    }

    fn kernels(&self) -> Vec<&Kernel> {
        self.main.kernels().into_iter().chain([&self.finish]).collect()
    }

    unsafe fn run(&self, call: &Call) -> Result<()> {
        let Totals { out, pixel_stride, results, segments } = *self.totals;
        let channels = self.totals.channels();
        let blocks_in_segment = channels.div_ceil(THREADS / self.mergers);
        let params = Params {
            partials: call.workspace.plus(self.main.workspace()),
            out: call.tensor(out.name),
            results: results.map(|result| match result {
                Some(view) => {
                    ResultParams { data: call.tensor(view.name), strides: [view.strides[0], view.strides[1]] }
                }
                None => ResultParams { data: Address::NULL, strides: [0; 2] },
            }),
            blocks_in_segment: blocks_in_segment.into(),
            channels,
            parts: self.parts,
            pixels: out.shape.iter().product::<usize>() / channels / segments,
            pixel_stride,
        };
        // SAFETY: the caller's promise; the workspace ends with the partial results, all of which the main kernel writes.
        unsafe {
            self.main.run(call)?;
            self.finish.launch(call.stream, segments * blocks_in_segment, &params)
        }
    }
}
