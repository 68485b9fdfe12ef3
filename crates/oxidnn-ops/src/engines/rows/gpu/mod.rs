//! Rows on a GPU: held in registers if they fit, else streamed twice. rows.cuh describes the kernel.

mod launch;
mod tiling;

use oxidnn_core::cost::{Cost, DRAM_BYTE, LAUNCH};
use oxidnn_core::gpu::{Feature, GpuInfo, Kernel, SourceFile};
use oxidnn_core::plan::{Call, Decline, Solution, Solutions, boxed};
use oxidnn_core::{Result, source_file};
use oxidnn_cpu::sums::LONGEST_CHAIN;

use self::launch::Launch;
use self::tiling::{Phase, Tiling, Vectors};
use super::{OUTPUT, Rows};

static TOTALS: SourceFile = source_file!("totals.cuh");
static ITEMS: SourceFile = source_file!("items.cuh", TOTALS);
static THREAD_GROUP: SourceFile = source_file!("thread_group.cuh", TOTALS);
/// What an op's file includes.
pub static SOURCE: SourceFile = source_file!("rows.cuh", ITEMS, THREAD_GROUP);

/// What it includes instead to use [`both_ways`].
pub static BOTH_WAYS: SourceFile = source_file!("both_ways.cuh", SOURCE);

/// The largest of the totals in totals.cuh.
const TOTAL_BYTES: usize = 16;
/// `Sums` among them.
const SUMS_BYTES: usize = 8;

/// An op's file, and the settings that pick its formula.
#[derive(Clone)]
pub struct Formula {
    source: &'static SourceFile,
    entry: &'static str,
    settings: Vec<(&'static str, String)>,
}

impl Formula {
    /// The struct `name` of `source`.
    pub fn new(source: &'static SourceFile, name: &str) -> Self {
        Self { source, entry: "rows", settings: Vec::new() }.with("FORMULA", name)
    }

    /// Defines one more name.
    pub fn with(mut self, name: &'static str, text: impl Into<String>) -> Self {
        self.settings.push((name, text.into()));
        self
    }
}

struct Launches {
    launches: Vec<Launch>,
    config: String,
    workspace: usize,
    cost: Cost,
}

/// The ways to run `rows` on any GPU.
pub fn portable(rows: &Rows, formula: &Formula, gpu: &GpuInfo) -> Solutions {
    let vectors = Vectors::new(rows, usize::MAX);
    let mut tilings = if rows.desc(OUTPUT).is_some() { Tiling::held(&vectors, 1) } else { Vec::new() };
    for (threads, blocks) in [(256, 0), (512, 0), (256, 4 * gpu.sms), (256, 16 * gpu.sms)] {
        let tiling = Tiling::streamed(&vectors, threads, blocks);
        tilings.extend((!tilings.contains(&tiling)).then_some(tiling));
    }
    boxed(tilings.iter().map(|tiling| Launches::new(rows, formula, &vectors, tiling, gpu)))
}

/// The ways to hold long rows in a cluster of blocks, which exchange their totals through shared memory.
pub fn clustered(rows: &Rows, formula: &Formula, gpu: &GpuInfo) -> Solutions {
    Decline::unless_features(gpu, &[Feature::Clusters])?;
    let vectors = Vectors::new(rows, usize::MAX);
    let tilings = [2, 4, 8].into_iter().flat_map(|cluster| Tiling::held(&vectors, cluster));
    let tilings: Vec<_> = tilings.filter(|tiling| tiling.items > 1).collect();
    Decline::require(
        !tilings.is_empty(),
        "rows of about the size of a cluster's registers",
        format_args!("rows of {} elements", rows.length()),
    )?;
    boxed(tilings.iter().map(|tiling| Launches::new(rows, formula, &vectors, tiling, gpu)))
}

/// The ways to map `rows` and sum `columns`, which are the same tensors along the other axes, in one pass. The first
/// formula's file must have the kernel `both_ways` when `COLUMN_SUMS` is set.
pub fn both_ways([rows, columns]: [&Rows; 2], [mapped, summed]: [&Formula; 2], gpu: &GpuInfo) -> Solutions {
    let vectors = Vectors::new(rows, usize::MAX);
    let scalars = Vectors::new(columns, 1);
    let tilings = Tiling::persistent(&vectors);
    let layout = if rows.are_contiguous() { "contiguous" } else { "interleaved" };
    Decline::require(
        !tilings.is_empty(),
        "contiguous rows that fit in a block's registers",
        format_args!("{} {layout} rows of {} elements", rows.count(), rows.length()),
    )?;
    boxed(tilings.into_iter().map(|(tiling, resident)| {
        let formula = Formula { entry: "both_ways", ..mapped.clone() };
        let formula = formula.with("COLUMN_SUMS", "1").with("BLOCKS_PER_SM", resident.to_string());
        let mut first = Launch::new(rows, &formula, &vectors, &tiling, 0);
        // One wave of blocks, or as many as leave each thread group at most a chain of rows.
        let waves = first.blocks.div_ceil(LONGEST_CHAIN).next_multiple_of(resident * gpu.sms);
        first.blocks = first.blocks.min(waves);
        let workspace = first.blocks * columns.count() * SUMS_BYTES;
        let join = Launch::new(columns, summed, &scalars, &Tiling::JOIN, first.blocks);
        let cost = tiling.cost(&vectors, gpu) + LAUNCH.once() + DRAM_BYTE.times(1.5 * workspace as f64);
        Launches {
            launches: vec![first, join],
            config: format!("held{}x{}", tiling.group_threads, tiling.items),
            workspace,
            cost,
        }
    }))
}

impl Launches {
    fn new(rows: &Rows, formula: &Formula, vectors: &Vectors, tiling: &Tiling, gpu: &GpuInfo) -> Self {
        let &Tiling { phase, threads, group_threads, items, parts, .. } = tiling;
        let mut launches = vec![Launch::new(rows, formula, vectors, tiling, 0)];
        let join = |phase| Launch::new(rows, formula, &Vectors::new(rows, 1), &Tiling { phase, ..Tiling::JOIN }, parts);
        let rest = |count| Launch::new(rows, formula, vectors, &Tiling { phase: Phase::Rest, ..*tiling }, count);
        match phase {
            Phase::Partial if rows.desc(OUTPUT).is_none() => launches.push(join(Phase::Rest)),
            Phase::Partial if parts > 8 * group_threads => launches.extend([join(Phase::Join), rest(1)]),
            Phase::Partial => launches.push(rest(parts)),
            _ => {}
        }
        let config = match phase {
            Phase::Held if parts > 1 => format!("held{parts}x{group_threads}x{items}"),
            Phase::Held => format!("held{group_threads}x{items}"),
            Phase::Stream => format!("stream{threads}"),
            _ => format!("split{parts}"),
        };
        let workspace = if phase == Phase::Partial { parts * rows.count() * TOTAL_BYTES } else { 0 };
        Self { launches, config, workspace, cost: tiling.cost(vectors, gpu) }
    }
}

impl Solution for Launches {
    fn config(&self) -> String {
        self.config.clone()
    }

    fn cost(&self) -> Cost {
        self.cost.clone()
    }

    fn workspace(&self) -> usize {
        self.workspace
    }

    fn kernels(&self) -> Vec<&Kernel> {
        self.launches.iter().map(|launch| &launch.kernel).collect()
    }

    unsafe fn run(&self, call: &Call) -> Result<()> {
        // SAFETY: the caller's promise; the workspace has room for a total of each part of each row.
        self.launches.iter().try_for_each(|launch| unsafe { launch.run(call) })
    }
}
