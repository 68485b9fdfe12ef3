//! A thread for each short row, and a block for each long one.

use oxidnn_core::cost::{Cost, DRAM_BYTE, LAUNCH};
use oxidnn_core::device::Address;
use oxidnn_core::gpu::{GpuInfo, Kernel, SourceFile};
use oxidnn_core::plan::{Call, Solution, Solutions, boxed};
use oxidnn_core::tensor::VECTOR_BYTES;
use oxidnn_core::{Result, source_file};

use super::KthValue;
use crate::engines::joint_walk::{self, JointWalk};

static SOURCE: SourceFile = source_file!("select.cu", joint_walk::SOURCE);

/// The longest row whose elements are all compared with each other.
const SHORT: usize = 32;

#[repr(C)]
struct Params {
    x: Address,
    y: Address,
    indices: Address,
    rows: JointWalk<3>,
    stride: usize,
    length: u32,
    k: u32,
    index_bytes: u32,
    /// The distance between held vectors, in elements.
    spacing: u32,
    /// The ranks in the sample of the band's ends.
    ranks: [u32; 2],
}

/// How a block goes about its row.
#[derive(Clone, Copy)]
struct Method {
    threads: usize,
    /// The vectors that each thread keeps: the whole row, or a sample if there is a band.
    held: usize,
    band: Option<Band>,
}

/// The part of a row that is between two elements of a sample.
#[derive(Clone, Copy)]
struct Band {
    /// Their ranks in the sample, or 0 for an open end.
    ranks: [usize; 2],
    /// The room for its elements.
    capacity: usize,
}

impl Band {
    /// A band that misses the k-th, or overflows, in about one of 5,000 rows of distinct values in random order.
    fn around(k: usize, length: usize, sampled: usize) -> Self {
        // The number of sampled elements below the k-th is binomial.
        let share = k as f64 / length as f64;
        let count = sampled as f64;
        let mean = share * count;
        let margin = 3.7 * (count * share * (1.0 - share)).sqrt() + 2.0;
        let low = (mean - margin).floor().max(0.0);
        let high = (mean + margin).ceil().min(count + 1.0);
        let most = (high - low + 4.0 * (high - low).sqrt()) * length as f64 / count;
        let ranks = [low as usize, if high > count { 0 } else { high as usize }];
        Self { ranks, capacity: (most as usize).next_power_of_two().max(1024) }
    }
}

impl Method {
    /// The fewest threads whose registers hold the row.
    fn holding(vectors: usize, vector: usize) -> Option<Self> {
        let threads = vectors.div_ceil((32 / vector).min(16)).next_power_of_two().max(64);
        (threads <= 512).then(|| Self { threads, held: vectors.div_ceil(threads).next_power_of_two(), band: None })
    }

    /// The smallest sample whose band leaves a multiprocessor room for 1024 threads.
    fn sampling(k: usize, length: usize, vector: usize, threads: usize) -> Option<Self> {
        let samples = [4, 8, 16].into_iter().filter(|&each| each >= vector && 8 * each * threads <= length);
        let mut bands = samples.map(|each| (each / vector, Band::around(k, length, each * threads)));
        let (held, band) = bands.find(|(_, band)| band.capacity <= (16 * threads).min(4096))?;
        Some(Self { threads, held, band: Some(band) })
    }
}

struct Select {
    problem: KthValue,
    rows: JointWalk<3>,
    method: Method,
    spacing: usize,
    kernel: Kernel,
    cost: Cost,
}

pub fn solve(problem: &KthValue, gpu: &GpuInfo) -> Solutions {
    let x = &problem.x;
    let rows = problem.rows();
    let (length, stride) = problem.row();
    let wide = VECTOR_BYTES / x.dtype().size();
    let has_vectors = stride == 1 && length.is_multiple_of(wide) && rows.keeps_alignment(0, wide);
    let vector = if length > SHORT && has_vectors && x.alignment() == VECTOR_BYTES { wide } else { 1 };
    let solution = |method @ Method { threads, held, band }| {
        let kernel = Kernel::new::<Params>(&SOURCE, "select_kth", threads)
            .dtype("T", x.dtype())
            .number("VECTOR", vector)
            .number("HELD", held)
            .number("BAND", band.map_or(0, |band| band.capacity))
            .number("BLOCKS_PER_SM", 1024 / threads)
            .flag("SHORT", length <= SHORT)
            .starts_early();
        let spacing = vector * (length / vector / (threads * held.max(1))).max(1);
        let sweeps = match (band, held) {
            // Measured to be best at 16 vectors for each thread.
            (Some(_), _) => 1.1 + 0.1 * (length as f64 / (16 * wide * threads) as f64).log2().abs(),
            (None, 0) => 2.5,
            (None, _) => 1.5,
        };
        // Few rows leave the GPU short of threads.
        let idle = ((512 * gpu.sms) as f64 / (threads * rows.len()).max(1) as f64).max(1.0);
        let cost = LAUNCH.once() + DRAM_BYTE.times(x.bytes()) * (sweeps * idle);
        Select { problem: problem.clone(), rows, method, spacing, kernel, cost }
    };
    let sampling = [128, 256, 512].map(|threads| Method::sampling(problem.k, length, vector, threads));
    let holding = Method::holding(length / vector, vector).filter(|_| length > SHORT);
    let streaming = Method { threads: if length > 2048 { 256 } else { 64 }, held: 0, band: None };
    boxed(sampling.into_iter().chain([holding, Some(streaming)]).flatten().map(solution))
}

impl Solution for Select {
    fn config(&self) -> String {
        match self.method {
            _ if self.problem.row().0 <= SHORT => "ranks".into(),
            Method { held: 0, .. } => "radix".into(),
            Method { threads, held, band: None } => format!("held{threads}x{held}"),
            Method { threads, .. } => format!("band{threads}"),
        }
    }

    fn cost(&self) -> Cost {
        self.cost.clone()
    }

    fn kernels(&self) -> Vec<&Kernel> {
        vec![&self.kernel]
    }

    unsafe fn run(&self, call: &Call) -> Result<()> {
        let Self { problem, rows, kernel, .. } = self;
        let (length, stride) = self.problem.row();
        let [x, y, indices] = ["x", "y", "indices"].map(|name| call.tensor(name));
        let params = Params {
            x,
            y,
            indices,
            rows: *rows,
            stride,
            length: length as u32,
            k: problem.k as u32,
            index_bytes: problem.indices.dtype().size() as u32,
            spacing: self.spacing as u32,
            ranks: self.method.band.map_or([0; 2], |band| band.ranks.map(|rank| rank as u32)),
        };
        let blocks = if length <= SHORT { rows.len().div_ceil(kernel.threads()) } else { rows.len() };
        // SAFETY: the caller's promise.
        unsafe { kernel.launch(call.stream, blocks, &params) }
    }
}
