//! Both passes gather. The gradient first sorts the places by slot in the workspace. Without one, each slot
//! searches all places.

use oxidnn_core::cost::{Cost, DRAM_BYTE, LAUNCH};
use oxidnn_core::device::Address;
use oxidnn_core::gpu::{GpuInfo, Kernel, SourceFile};
use oxidnn_core::plan::{Call, Problem, Solution, Solutions, boxed};
use oxidnn_core::prices;
use oxidnn_core::tensor::{Filler, VECTOR_BYTES};
use oxidnn_core::{Result, source_file};

use super::{Geometry, GetItem, MOST_INDICES};
use crate::engines::joint_walk::{self, ThreadGroup};
use crate::status::Integers;

prices! {
    /// Looking at one index, in a wave of blocks that searches them all.
    SEARCH = "getitem.search";
}

static SOURCE: SourceFile = source_file!("getitem.cu", joint_walk::SOURCE);

const THREADS: usize = 256;
/// The sorted runs that one launch merges.
const WAYS: usize = 8;

/// The kernels of getitem.cu.
enum Stage {
    Gather,
    AddUp,
    Sort,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Params {
    /// x, y and the status.
    tensors: [Address; 3],
    indices: [Integers; MOST_INDICES],
    geometry: Geometry,
    keys: Address,
    merged: Address,
    starts: Address,
    /// The length of the sorted runs in `keys`, or 0 before there are any.
    run: usize,
    /// The blocks that share the columns.
    bands: usize,
    group: ThreadGroup,
}

struct Gather {
    problem: GetItem,
    geometry: Geometry,
    /// The blocks that share the columns, and those that share the places or the slots.
    grid: [usize; 2],
    group: ThreadGroup,
    loads: usize,
    gather: Kernel,
    /// For the first launch, and for the later ones.
    sort: Option<[Kernel; 2]>,
    eraser: Option<Filler>,
    cost: Cost,
}

pub fn solve(problem: &GetItem, gpu: &GpuInfo) -> Solutions {
    let geometry @ Geometry { places, slots, columns, origin, .. } = problem.geometry();
    let x = &problem.selection.x;
    let y = &problem.y;
    let wide = VECTOR_BYTES / problem.y.dtype().size();
    let aligned = x.alignment().min(y.alignment()) == VECTOR_BYTES && origin.is_multiple_of(wide);
    let has_vectors = [0, 1].iter().all(|&tensor| columns.has_vectors(tensor, wide));
    let vector = if aligned && has_vectors && slots.keeps_alignment(0, wide) && places.keeps_alignment(0, wide) {
        wide
    } else {
        1
    };

    // Neighbouring threads write neighbouring elements: those of one row, or those of neighbouring rows.
    let (rows, row_stride, column_stride) = match problem.backward {
        true => (slots.len(), slots.run().1[0], columns.run().1[0]),
        false => (places.len(), places.run().1[0], columns.run().1[1]),
    };
    let vectors = columns.len() / vector;
    let across = rows > 1 && row_stride < column_stride;
    let solution = |(sorts, threads, loads): (bool, usize, usize)| {
        let size = vectors.div_ceil(loads).next_power_of_two().min(if across { threads / gpu.warp } else { threads });
        let group = if across { ThreadGroup::interleaved(size, threads) } else { ThreadGroup::adjacent(size) };
        let grid = [vectors.div_ceil(size * loads), rows.div_ceil(threads / size)];
        let (entry, stage) = if problem.backward { ("add_up", Stage::AddUp) } else { ("gather", Stage::Gather) };
        let gather = kernel(entry, stage, threads)
            .dtype("T", x.dtype())
            .number("VECTOR", vector)
            .number("LOADS", loads)
            .starts_early();
        // Started early after a large grid, its few blocks would crowd onto the multiprocessors that are free first.
        let sort = || kernel("sort", Stage::Sort, THREADS).dtype("T", None).number("WAYS", WAYS);
        let sort = sorts.then(|| [sort(), sort().starts_early()]);
        let searches = if problem.backward && !sorts { places.len() as f64 } else { 0.0 };
        let waves = (grid[0] * grid[1]).div_ceil(4 * gpu.sms) as f64;
        let cost = LAUNCH.times(if sorts { 4.0 } else { 1.0 })
            + DRAM_BYTE.times(problem.work().bytes)
            + SEARCH.times(searches * waves);
        Gather { problem: problem.clone(), geometry, grid, group, loads, gather, sort, eraser: problem.eraser(), cost }
    };
    // Slots have unequal numbers of places, and a block keeps its registers until its busiest slot is done.
    let sorted: &[_] = match (problem.backward, across) {
        (false, _) => &[],
        (true, true) => &[(true, THREADS, 4)],
        (true, false) => &[(true, 64, 4), (true, 128, 2), (true, 64, 8)],
    };
    boxed([(false, THREADS, 4)].iter().chain(sorted).copied().map(solution))
}

fn kernel(entry: &'static str, stage: Stage, threads: usize) -> Kernel {
    Kernel::new::<Params>(&SOURCE, entry, threads).number("STAGE", stage as usize)
}

impl Solution for Gather {
    fn config(&self) -> String {
        if self.sort.is_some() { format!("sorted{}x{}", self.gather.threads(), self.loads) } else { "direct".into() }
    }

    fn cost(&self) -> Cost {
        self.cost.clone()
    }

    fn workspace(&self) -> usize {
        let Geometry { places, slots, .. } = &self.geometry;
        if self.sort.is_some() { 2 * places.len() * size_of::<u64>() + (slots.len() + 1) * size_of::<u32>() } else { 0 }
    }

    fn kernels(&self) -> Vec<&Kernel> {
        std::iter::once(&self.gather)
            .chain(self.sort.iter().flatten())
            .chain(self.eraser.iter().map(|it| &it.kernel))
            .collect()
    }

    unsafe fn run(&self, call: &Call) -> Result<()> {
        let Self { problem, geometry, grid: [bands, rows], .. } = self;
        let places = self.geometry.places.len();
        let [x, y] = problem.names();
        let part = |index: usize| call.workspace.plus(index * places * size_of::<u64>());
        let mut params = Params {
            tensors: [x, y, "status"].map(|name| call.tensor(name)),
            indices: problem.integers(call),
            geometry: *geometry,
            keys: part(0),
            merged: part(1),
            starts: if self.sort.is_some() { part(2) } else { Address::NULL },
            run: 0,
            bands: *bands,
            group: self.group,
        };
        // SAFETY: the caller's promise; the workspace holds two sets of keys and the slots' starts, and the kernels check
        // each index before they use it.
        unsafe {
            problem.erase(&self.eraser, call)?;
            if let Some([first, sort]) = self.sort.as_ref().filter(|_| *bands > 0) {
                while params.run < places {
                    let sort = if params.run == 0 { first } else { sort };
                    sort.launch(call.stream, places.div_ceil(THREADS), &params)?;
                    params = Params {
                        keys: params.merged,
                        merged: params.keys,
                        run: (WAYS * params.run).max(THREADS),
                        ..params
                    };
                }
                sort.launch(call.stream, (geometry.slots.len() + 1).div_ceil(THREADS), &params)?;
            }
            self.gather.launch(call.stream, bands * rows, &params)
        }
    }
}
