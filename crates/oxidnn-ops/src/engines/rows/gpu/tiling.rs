//! How wide the accesses can be, how threads can share the rows, and what each choice should cost.

use oxidnn_core::cost::{Cost, DRAM_BYTE};
use oxidnn_core::gpu::GpuInfo;
use oxidnn_core::prices;
use oxidnn_core::tensor::VECTOR_BYTES;

use crate::engines::rows::{Axis, INPUTS, OUTPUT, Rows, SECOND_OUTPUT};

prices! {
    START = "rows.launch";
    /// What each block of partial totals adds to the launch that joins them.
    PARTIAL_BLOCK = "rows.partial_block";

    // What a byte costs more in each of these cases.
    /// A thread has too few loads in flight.
    SHALLOW_BYTE = "rows.shallow_byte";
    /// So few threads share a row that a warp's loads are scattered.
    SCATTERED_BYTE = "rows.scattered_byte";
    /// Weights take registers from the loads of a held row, which shows once its threads wait at barriers.
    WEIGHTED_BYTE = "rows.weighted_byte";
    /// For each of the threads that wait at a block's barrier.
    BARRIER_BYTE = "rows.barrier_byte";
    /// A cluster's blocks wait for each other.
    CLUSTER_BYTE = "rows.cluster_byte";
}

/// The most elements of one input that a thread holds.
const HELD_ELEMENTS: usize = 32;
/// The bytes that a thread should have in flight.
const IN_FLIGHT: usize = 64;

/// As in items.cuh.
#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Streamed,
    Cached,
    PerRow,
}

/// As in rows.cuh.
#[derive(Clone, Copy, PartialEq)]
pub enum Phase {
    Held,
    Stream,
    Partial,
    Join,
    Rest,
}

/// The rows counted in items: vectors of `width` elements.
pub struct Vectors {
    pub across: bool,
    pub width: usize,
    /// The kept axes and the reduced ones.
    pub sides: [Vec<Axis>; 2],
    pub rows: usize,
    pub items: usize,
    /// How many items of a row are neighbours, if other rows come between them and the rest.
    run: Option<usize>,
    /// The bytes of an item: in the first input, in all that stream from memory, and in the output.
    lead_bytes: usize,
    read_bytes: usize,
    written_bytes: usize,
}

impl Vectors {
    /// The widest that every tensor allows, up to `most`.
    pub fn new(rows: &Rows, most: usize) -> Self {
        let run = rows.run();
        let mut sides = [rows.axes(false), rows.axes(true)];
        let across = run == 1;
        let lead_size = rows.lead.dtype().size();
        let side = usize::from(!across);
        let suits = |width: usize, slot: usize| {
            let fastest = sides[side][0].strides[slot];
            let aligned = |axis: &&Axis| axis.strides[slot].is_multiple_of(width);
            let others_are_aligned = || sides.iter().flatten().filter(|axis| !aligned(axis)).count() == 1;
            rows.desc(slot).is_none_or(|desc| {
                let bytes = VECTOR_BYTES.min(width * desc.dtype().size());
                fastest == 0 || (fastest == 1 && others_are_aligned() && desc.alignment() >= bytes)
            })
        };
        let fits = |&width: &usize| {
            width <= most.min(VECTOR_BYTES / lead_size)
                && sides[side][0].length.is_multiple_of(width)
                && (0..=SECOND_OUTPUT).all(|slot| suits(width, slot))
        };
        let width = [8, 4, 2].into_iter().find(fits).unwrap_or(1);
        let fastest = &mut sides[side][0];
        *fastest = Axis { length: fastest.length / width, strides: fastest.strides.map(|stride| stride * width) };

        let [count, items] = sides.each_ref().map(|axes| axes.iter().map(|axis| axis.length).product());
        let bytes = |slot| rows.desc(slot).map_or(0, |desc| width * desc.dtype().size());
        let run = (across || run < rows.length()).then(|| run.div_ceil(width).max(1));
        let lead_bytes = width * lead_size;
        let written_bytes = bytes(OUTPUT) + bytes(SECOND_OUTPUT);
        let vectors = Self { across, width, sides, rows: count, items, run, lead_bytes, read_bytes: 0, written_bytes };
        let read_bytes: usize = (0..INPUTS).filter(|&slot| vectors.role(slot) == Role::Streamed).map(bytes).sum();
        Self { read_bytes: read_bytes.max(lead_bytes), ..vectors }
    }

    pub fn role(&self, slot: usize) -> Role {
        if self.sides[1].iter().all(|axis| axis.strides[slot] == 0) {
            Role::PerRow
        } else if self.sides.iter().flatten().any(|axis| axis.strides[slot] == 0 && axis.length > 1) {
            Role::Cached
        } else {
            Role::Streamed
        }
    }

    /// Whether an input has one value for a whole item.
    pub fn repeats(&self, slot: usize) -> bool {
        self.width == 1 || self.sides[usize::from(!self.across)][0].strides[slot] == 0
    }

    /// The threads of a group that sit side by side, and the groups that must then join them to cover `bytes`.
    fn side_by_side(&self, bytes: usize) -> (usize, usize) {
        let Some(run) = self.run else { return (usize::MAX, 1) };
        let adjacent_threads = 1 << run.ilog2();
        (
            adjacent_threads,
            (bytes / (adjacent_threads * self.lead_bytes)).clamp(1, self.rows.next_power_of_two().min(32)),
        )
    }
}

#[derive(Clone, Copy, PartialEq)]
pub struct Tiling {
    pub phase: Phase,
    pub threads: usize,
    /// The threads of a block that share a row.
    pub group_threads: usize,
    /// How many of those have consecutive numbers.
    pub adjacent_threads: usize,
    /// The items that a thread loads at a time.
    pub items: usize,
    /// The blocks that share a row: a cluster if it is held.
    pub parts: usize,
}

impl Tiling {
    /// Every way to hold a row in the registers of `cluster` blocks.
    pub fn held(vectors: &Vectors, cluster: usize) -> Vec<Self> {
        let (adjacent_threads, groups) = vectors.side_by_side(128);
        let mut tilings: Vec<Self> = Vec::new();
        for items in [1, 2, 3, 4, 6, 8].into_iter().filter(|items| items * vectors.width <= HELD_ELEMENTS) {
            let group_threads = vectors.items.div_ceil(items * cluster).next_power_of_two();
            let threads = (group_threads * groups).max(128);
            let fits = if cluster == 1 { threads <= 1024 } else { (256..=512).contains(&(group_threads * groups)) };
            if fits && vectors.items > 0 && tilings.iter().all(|known| known.group_threads != group_threads) {
                tilings.push(Self {
                    phase: Phase::Held,
                    threads,
                    group_threads,
                    adjacent_threads: adjacent_threads.min(group_threads),
                    items,
                    parts: cluster,
                });
            }
        }
        tilings
    }

    /// The ways to hold a row beside the next one and the sums of its columns, each with the blocks that an SM has
    /// registers for.
    pub fn persistent(vectors: &Vectors) -> Vec<(Self, usize)> {
        let with_residents = |tiling: Self| {
            let threads_per_sm = match tiling.items * vectors.width {
                0..=8 => 768,
                9..=16 => 512,
                17..=24 => 384,
                _ => 256,
            };
            Some((tiling, threads_per_sm / tiling.threads))
                .filter(|&(_, resident)| resident > 0 && tiling.threads <= 512)
        };
        let are_contiguous = vectors.run.is_none() && vectors.rows > 0;
        Self::held(vectors, 1).into_iter().filter(|_| are_contiguous).filter_map(with_residents).collect()
    }

    /// Streams rows through blocks of `threads`, cut into as many parts as make about `blocks`.
    pub fn streamed(vectors: &Vectors, threads: usize, blocks: usize) -> Self {
        let (adjacent_threads, groups) = vectors.side_by_side(512);
        let items = (IN_FLIGHT / vectors.lead_bytes).min(8);
        let group_threads = (threads / groups).min(vectors.items.div_ceil(items).next_power_of_two());
        let whole = Self {
            phase: Phase::Stream,
            threads,
            group_threads,
            adjacent_threads: adjacent_threads.min(group_threads),
            items,
            parts: 1,
        };
        match (blocks / whole.blocks(vectors).max(1)).min(vectors.items / (group_threads * items)) {
            0 | 1 => whole,
            parts => Self { phase: Phase::Partial, parts, ..whole },
        }
    }

    /// Adds up the partial totals of scalar rows, with nothing to map.
    pub const JOIN: Self =
        Self { phase: Phase::Rest, threads: 256, group_threads: 32, adjacent_threads: 1, items: 1, parts: 1 };

    pub fn blocks(&self, vectors: &Vectors) -> usize {
        vectors.rows.div_ceil(self.threads / self.group_threads) * self.parts
    }

    pub fn cost(&self, vectors: &Vectors, gpu: &GpuInfo) -> Cost {
        let held = self.phase == Phase::Held;
        let blocks = self.blocks(vectors);
        let row_bytes = vectors.items * vectors.read_bytes;
        // The second reading comes from L2 for as long as the rows in flight fit in about half of it.
        let resident = if self.parts > 1 { blocks } else { blocks.min(gpu.sms * 1536 / self.threads) };
        let footprint = (resident * (self.threads / self.group_threads) / self.parts) as f64 * row_bytes as f64;
        let misses = (footprint / gpu.l2_bytes as f64 - 0.3).clamp(0.1, 1.0);
        let reads = if held || vectors.written_bytes == 0 { 1.0 } else { 1.0 + misses };
        let bytes = vectors.rows as f64 * (reads * row_bytes as f64 + (vectors.items * vectors.written_bytes) as f64);
        // The memory is busy only with enough loads in flight, and with a second block to issue them during a barrier.
        let loaded = vectors.items.div_ceil(self.group_threads * self.parts).clamp(1, self.items) * vectors.read_bytes;
        let in_flight = (blocks * self.threads).min(1024 * gpu.sms) * loaded.min(IN_FLIGHT);
        let starved = ((512 * gpu.sms * IN_FLIGHT) as f64 / in_flight.max(1) as f64).max(1.0);
        let shallow = (IN_FLIGHT as f64 / loaded as f64 - 1.0).max(0.0);
        let scattered =
            if self.group_threads < 4 && vectors.run.is_none() { 1.0 / self.group_threads as f64 } else { 0.0 };
        let has_weights = (0..INPUTS).any(|slot| vectors.role(slot) == Role::Cached);
        let byte = DRAM_BYTE.once()
            + SHALLOW_BYTE.times(shallow)
            + SCATTERED_BYTE.times(scattered)
            + WEIGHTED_BYTE.times(held && has_weights && self.group_threads > gpu.warp)
            + BARRIER_BYTE.times(self.threads)
            + CLUSTER_BYTE.times(held && self.parts > 1);
        let joining = (START.once() + PARTIAL_BLOCK.times(blocks)) * (self.phase == Phase::Partial);
        START.once() + byte * (bytes * starved) + joining
    }
}
