//! The host side of what every implicit GEMM shares: tiling, the schedule, the parameters and the combining launch.
//! The `#[repr(C)]` structs mirror `igemm.cuh`.

use std::array;

use oxidnn_core::cost::{Cost, DRAM_BYTE};
use oxidnn_core::device::Address;
use oxidnn_core::gpu::{Divisor, GpuInfo, Kernel, SourceFile};
use oxidnn_core::plan::Call;
use oxidnn_core::prices;
use oxidnn_core::tensor::VECTOR_BYTES;
use oxidnn_core::{Result, source_file};

use super::epilogue::{self, Epilogue};
use crate::conv::correlation::{Correlation, Kind};

pub static SOURCE: SourceFile = source_file!("igemm.cuh", epilogue::SOURCE);
pub static FRAGMENTS: SourceFile = source_file!("fragments.cuh", SOURCE);
static COMBINE: SourceFile = source_file!("combine.cu", SOURCE);

prices! {
    /// One launch of a main kernel, until its pipeline is full.
    LAUNCH = "igemm.launch";
    /// The SMs' work and the memory's never overlap perfectly, which also breaks ties between memory-bound tilings.
    EXPOSED = "igemm.exposed";
    /// A byte of a problem that stays in L2.
    CACHED_BYTE = "igemm.cached_byte";
    /// A byte that stream-K loads. Blocks that start anywhere in a tile read the same data at different times, and so
    /// often miss L2. That is more likely in a weight gradient.
    STAGGERED_BYTE = "igemm.staggered_byte";
    STAGGERED_GRADIENT_BYTE = "igemm.staggered_gradient_byte";
    /// The kernel that adds split-K's partial sums, and each byte of those.
    COMBINE_LAUNCH = "igemm.combine.launch";
    COMBINE_BYTE = "igemm.combine.byte";
}

/// A problem with more phases takes several launches.
const PHASES_IN_LAUNCH: usize = 8;
/// Hopper's tensor cores truncate as they accumulate, so a sum of terms of one sign falls short by up to a quarter of a
/// roundoff for each term. Longer sums than this, which stays within 5e-4, are split.
pub const LONGEST_TENSOR_CORE_SUM: usize = 1 << 15;

#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Phase {
    window: [Divisor; 3],
    taps: [i32; 3],
    first_tap: [i32; 3],
    first_source: [i32; 3],
    origin: [i32; 4],
    steps: i32,
}

/// What a launch has of the workspace.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Scratch {
    pub partials: Address,
    pub alarm: Alarm,
}

impl Scratch {
    /// With no alarm.
    pub fn at(partials: Address) -> Self {
        Self { partials, alarm: Alarm::NONE }
    }
}

/// A word in device memory through which a fast method hands inputs that it cannot take to an exact one.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Alarm(pub Address, pub Duty);

impl Alarm {
    pub const NONE: Self = Self(Address::NULL, Duty::Ignore);
    /// Its room at the start of a workspace, which keeps what follows aligned.
    pub const BYTES: usize = 128;
}

/// What a launch does about an alarm.
#[derive(Clone, Copy)]
#[repr(u64)]
pub enum Duty {
    Ignore,
    RaiseOnNan,
    RunIfRaised,
    RunUnlessRaised,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Product {
    phase: [Phase; PHASES_IN_LAUNCH],
    pixels: [Divisor; 3],
    out_rows: [Divisor; 3],
    phases: Divisor,
    column_tiles: Divisor,
    row_tiles: Divisor,
    span: Divisor,
    share: Divisor,
    abreast: Divisor,
    tiles: usize,
    rows: usize,
    scratch: Scratch,
    source_length: [i32; 3],
    stride: [i32; 3],
    source_step: [i32; 3],
    tap_step: [i32; 3],
    out_step: [i32; 4],
    batch: i32,
    channels: i32,
    columns: i32,
}

/// The parameters that every main kernel starts with, and all that `combine` takes.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Shared {
    product: Product,
    epilogue: Epilogue,
}

/// The outputs of one job, and the depth of one of its steps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tile {
    pub rows: usize,
    pub columns: usize,
    pub step: usize,
}

/// How the rows of the product map to the output: place values, and the output's axis for each of the four digits.
#[derive(Clone, Copy)]
pub struct RowDigits {
    pub places: [usize; 3],
    pub axes: [usize; 4],
}

/// Blocks that each take `share` steps from a line on which tiles start every `span` steps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Split {
    pub span: usize,
    pub share: usize,
}

/// A correlation cut into tiles.
#[derive(Clone)]
pub struct Tiling {
    pub of: Correlation,
    pub tile: Tile,
    /// From one tap to the next in the window. What lies past the channels is zero.
    pub channel_pitch: usize,
    pub row_digits: RowDigits,
    /// The tiles that the GPU can work on at once.
    pub resident: usize,
    l2_bytes: usize,
    /// A block may take the same steps of several tiles together.
    pub tiles_in_block: usize,
    pub split: Option<Split>,
}

fn places([_, b, c, d]: [usize; 4]) -> [usize; 3] {
    [b * c * d, c * d, d]
}

impl Tiling {
    pub fn new(of: &Correlation, tile: Tile, channel_pitch: usize, resident: usize, gpu: &GpuInfo) -> Self {
        let [d, h, w] = of.axes;
        let row_digits = match of.kind {
            Kind::Weights => RowDigits { places: places([d.taps, h.taps, w.taps, channel_pitch]), axes: [2, 3, 4, 1] },
            _ => RowDigits { places: places([0, d.grid(), h.grid(), w.grid()]), axes: [0, 2, 3, 4] },
        };
        Self {
            of: of.clone(),
            tile,
            channel_pitch,
            row_digits,
            resident,
            l2_bytes: gpu.l2_bytes,
            tiles_in_block: 1,
            split: None,
        }
    }

    /// This tiling with whole tiles, and with the splits that could fill the GPU better. No block sums more than
    /// `longest_sum` terms of an output.
    pub fn schedules(self, longest_sum: usize) -> Vec<Self> {
        let tiles = self.tiles();
        let steps = self.steps();
        let longest = longest_sum / self.tile.step;
        let mut splits = Vec::new();
        if self.longest_phase_steps() <= longest {
            splits.push(None);
        }
        let filled = tiles as f64 / tiles.next_multiple_of(self.resident).max(1) as f64;
        if !self.of.is_phased() && tiles > 0 && steps >= 4 && (filled < 0.8 || steps > longest) {
            // Equal parts of each tile: blocks that read the same data do so at the same time.
            let parts =
                (self.resident / tiles).clamp(1, steps / 2) * steps.div_ceil(longest * (self.resident / tiles).max(1));
            for parts in [parts, parts / 2].into_iter().filter(|&parts| parts > 1) {
                let share = steps.div_ceil(parts);
                splits.push(Some(Split { span: steps.next_multiple_of(share), share }));
            }
            // Equal parts of the whole, where the tiles do not divide the GPU.
            let share = (tiles * steps).div_ceil(self.resident).max(2);
            if splits.iter().flatten().all(|split| split.share * 10 > share * 11) {
                splits.push(Some(Split { span: steps, share }));
            }
        }
        splits.dedup();
        splits.retain(|split| split.is_none_or(|split| split.share <= longest));
        splits.into_iter().map(|split| Self { split, ..self.clone() }).collect()
    }

    fn window(&self) -> usize {
        self.of.taps() * self.channel_pitch
    }

    pub fn rows(&self) -> usize {
        if self.of.kind == Kind::Weights { self.window() } else { self.of.pixels() }
    }

    /// The tiles of one phase.
    fn tiles_in_phase(&self) -> usize {
        self.of.groups * self.rows().div_ceil(self.tile.rows) * self.of.columns.div_ceil(self.tile.columns)
    }

    pub fn tiles(&self) -> usize {
        self.tiles_in_phase() * self.of.phase_count()
    }

    /// The steps of one tile, added up over the phases.
    pub fn steps(&self) -> usize {
        (if self.of.kind == Kind::Weights { self.of.pixels() } else { self.window() }).div_ceil(self.tile.step)
    }

    /// The steps of one tile in the phase that has the most taps.
    fn longest_phase_steps(&self) -> usize {
        if !self.of.is_phased() {
            return self.steps();
        }
        let taps: usize = self.of.axes.iter().map(|axis| axis.taps.div_ceil(axis.tap_step)).product();
        (taps * self.channel_pitch).div_ceil(self.tile.step)
    }

    fn blocks(&self, phases: usize) -> usize {
        match self.split {
            Some(Split { span, share }) => (self.tiles() * span).div_ceil(share),
            None => (self.tiles_in_phase() * phases).min((self.resident / phases).max(1) * phases),
        }
    }

    pub fn workspace(&self) -> usize {
        self.split
            .map_or(0, |_| (self.blocks(1) + self.tiles()) * self.tile.rows * self.tile.columns * size_of::<f32>())
    }

    /// `ROWSxCOLUMNS`, then how the depth is split.
    pub fn label(&self) -> String {
        let split = match self.split {
            Some(Split { span, share }) if span.is_multiple_of(share) => format!("-split{}", span / share),
            Some(_) => "-stream".into(),
            None => String::new(),
        };
        format!("{}x{}{split}", self.tile.rows, self.tile.columns)
    }

    /// The traffic to and from device memory.
    fn traffic(&self) -> Cost {
        let bytes = self.of.bytes();
        let Tile { rows, columns, step } = self.tile;
        if bytes < self.l2_bytes as f64 / 2.0 {
            return CACHED_BYTE.times(bytes);
        }
        if self.split.is_none_or(|Split { span, share }| span.is_multiple_of(share)) {
            return DRAM_BYTE.times(bytes);
        }
        let loaded_by_tile = self.steps() * (rows + columns) * step * self.of.source.dtype.size();
        let price = if self.of.kind == Kind::Weights { &STAGGERED_GRADIENT_BYTE } else { &STAGGERED_BYTE };
        Cost::longest([DRAM_BYTE.times(bytes), price.times(self.tiles() as f64 * loaded_by_tile as f64)])
    }

    /// The whole product, given what one of the resident blocks spends on a job of a number of steps.
    pub fn cost(&self, job: impl FnOnce(f64) -> Cost) -> Cost {
        let phases = self.of.phase_count();
        let busy = match self.split {
            Some(Split { span, share }) => {
                let jobs_in_block = if span.is_multiple_of(share) { 1 } else { 1 + share.div_ceil(span) };
                let waves = self.blocks(1).div_ceil(self.resident);
                job(share as f64 / jobs_in_block as f64) * (waves * jobs_in_block)
            }
            None => job(self.steps() as f64 / phases as f64) * self.tiles().div_ceil(self.resident),
        };
        LAUNCH.times(phases.div_ceil(PHASES_IN_LAUNCH))
            + Cost::overlapped([busy, self.traffic()], &EXPOSED)
            + COMBINE_LAUNCH.times(self.split.is_some())
            + COMBINE_BYTE.times(self.workspace())
    }

    /// Whether the output's rows lie closer together than its columns.
    pub fn out_along_rows(&self) -> bool {
        !self.of.out.is_fastest(epilogue::column_axis(&self.of))
    }

    /// Adds the settings of `igemm.cuh`. A kernel that only leaves partial sums gets no epilogue.
    fn configure(&self, kernel: Kernel, finishes: bool) -> Kernel {
        let of = &self.of;
        let largest = of.pixels().max(self.window()).max(self.tiles() * self.split.map_or(1, |split| split.span));
        let vector = VECTOR_BYTES / of.out.dtype.size();
        let vectors = finishes && !self.out_along_rows() && epilogue::takes_vectors(of, of.columns, vector);
        epilogue::configure(kernel, of, largest, finishes)
            .flag("PHASED", of.is_phased())
            .flag("SPLIT", self.split.is_some())
            .number("TILE_ROWS", self.tile.rows)
            .number("TILE_COLUMNS", self.tile.columns)
            .number("STEP", self.tile.step)
            .flag("OUT_ALONG_ROWS", finishes && self.out_along_rows())
            .number("OUT_VECTOR", if vectors { vector } else { 1 })
    }

    fn phase(&self, index: usize) -> Phase {
        let phase = self.of.phase(index);
        let [d, h, w] = phase.map(|axis| axis.taps);
        let depth = if self.of.kind == Kind::Weights { self.of.pixels() } else { d * h * w * self.channel_pitch };
        let origin = match self.of.phases_apart {
            true => [0, index * self.of.axes[0].grid(), 0, 0],
            false => [0, phase[0].origin, phase[1].origin, phase[2].origin],
        };
        Phase {
            window: places([d, h, w, self.channel_pitch]).map(Divisor::from),
            taps: phase.map(|axis| axis.taps as i32),
            first_tap: phase.map(|axis| axis.first_tap as i32),
            first_source: phase.map(|axis| axis.first_source as i32),
            origin: origin.map(|digit| digit as i32),
            steps: depth.div_ceil(self.tile.step) as i32,
        }
    }

    /// The product for `count` phases from `first` on.
    fn product(&self, first: usize, count: usize, scratch: Scratch) -> Product {
        let of = &self.of;
        let split = self.split.unwrap_or(Split { span: 1, share: 1 });
        let [d, h, w] = of.axes;
        Product {
            phase: array::from_fn(|i| if i < count { self.phase(first + i) } else { Phase::default() }),
            pixels: places([0, d.grid(), h.grid(), w.grid()]).map(Divisor::from),
            out_rows: self.row_digits.places.map(Divisor::from),
            phases: count.into(),
            column_tiles: of.columns.div_ceil(self.tile.columns).into(),
            row_tiles: self.rows().div_ceil(self.tile.rows).into(),
            span: split.span.into(),
            share: split.share.into(),
            abreast: if split.span.is_multiple_of(split.share) { self.tiles() } else { 1 }.into(),
            tiles: self.tiles_in_phase() * count,
            rows: self.rows(),
            scratch,
            source_length: of.axes.map(|axis| axis.source as i32),
            stride: of.axes.map(|axis| axis.stride as i32),
            source_step: of.axes.map(|axis| axis.source_step as i32),
            tap_step: of.axes.map(|axis| axis.tap_step as i32),
            out_step: [1, d.phases, h.phases, w.phases].map(|step| if of.phases_apart { 1 } else { step as i32 }),
            batch: of.batch() as i32,
            channels: of.channels as i32,
            columns: of.columns as i32,
        }
    }
}

/// A tiling and the kernels that run it.
pub struct Igemm {
    pub tiling: Tiling,
    main: Kernel,
    /// With its number of blocks.
    combine: Option<(Kernel, usize)>,
}

impl Igemm {
    /// `main` has its own settings, and gets the shared ones here.
    pub fn new(tiling: Tiling, main: Kernel) -> Self {
        let combine = tiling.split.map(|Split { span, share }| {
            const TEAMS: usize = 8;
            let ways = if span / share >= 2 * TEAMS { TEAMS } else { 1 };
            let fragments = tiling.tiles() * tiling.tile.rows / 16 * tiling.tile.columns / 8;
            let kernel = Kernel::new::<Shared>(&COMBINE, "combine", 32 * TEAMS).number("WAYS", ways);
            (tiling.configure(kernel, true), fragments * ways / TEAMS)
        });
        Self { main: tiling.configure(main, combine.is_none()), combine, tiling }
    }

    pub fn kernels(&self) -> Vec<&Kernel> {
        std::iter::once(&self.main).chain(self.combine.iter().map(|(kernel, _)| kernel)).collect()
    }

    /// Queues the product. `params` completes the main kernel's parameters.
    ///
    /// # Safety
    /// As for `Solution::run`, with `Tiling::workspace` bytes for the partial sums, and valid addresses from `params`.
    pub unsafe fn launch<Params>(
        &self,
        call: &Call,
        scratch: Scratch,
        params: impl Fn(Shared) -> Params,
    ) -> Result<()> {
        let tiling = &self.tiling;
        let phases = self.tiling.of.phase_count();
        let epilogue = Epilogue::new(&tiling.of, call, tiling.row_digits.axes);
        for first in (0..phases).step_by(PHASES_IN_LAUNCH) {
            let count = PHASES_IN_LAUNCH.min(phases - first);
            let shared = Shared { product: tiling.product(first, count, scratch), epilogue };
            // SAFETY: the caller's promise.
            unsafe {
                self.main.launch(call.stream, tiling.blocks(count) / tiling.tiles_in_block, &params(shared))?;
                self.combine.iter().try_for_each(|(kernel, blocks)| kernel.launch(call.stream, *blocks, &shared))?;
            }
        }
        Ok(())
    }
}
