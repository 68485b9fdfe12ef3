//! A map on the GPU: how wide its accesses are, and its launch.

use oxidnn_core::cost::{Cost, DRAM_BYTE, EARLY_LAUNCH};
use oxidnn_core::device::Address;
use oxidnn_core::gpu::{Divisor, GpuInfo, Kernel, SourceFile};
use oxidnn_core::plan::{Call, Solution, Solutions, boxed};
use oxidnn_core::tensor::{DType, MAX_RANK, VECTOR_BYTES};
use oxidnn_core::{Result, source_file};

use super::{MAX_PORTS, Map, Pointwise, Port};

pub static SOURCE: SourceFile = source_file!("map.cuh");

const THREADS: usize = 256;
/// Where a map transposes, neighbouring threads take this many rows, which fills the sectors that they load.
const RUN: usize = 16;
/// A thread takes at least this many elements.
const LEAST_IN_FLIGHT: usize = 4;

/// Mirrors `Map` in map.cuh.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Geometry {
    items: usize,
    rank: u32,
    /// The groups that follow the last whole item.
    tail: u32,
    /// The length of the second axis.
    rows: usize,
    addresses: [Address; MAX_PORTS],
    strides: [[usize; MAX_PORTS]; MAX_RANK],
    /// The first counts items, and the second runs of rows.
    lengths: [Divisor; MAX_RANK],
}

#[repr(C)]
struct Params<Values>(Geometry, Values);

/// A map, cut into items: the neighbours along its first axis that a thread takes at once.
#[derive(Clone)]
pub struct Launcher {
    map: Map,
    /// The elements in an item.
    pub lanes: usize,
    /// The items that a thread takes.
    depth: usize,
    run: usize,
    geometry: Geometry,
}

impl Port {
    /// Whether every item of `lanes` is one aligned vector.
    fn is_vector(&self, lanes: usize) -> bool {
        let aligned = [self.alignment, self.start]
            .iter()
            .all(|bytes| bytes.is_multiple_of(VECTOR_BYTES.min(lanes * self.size())));
        self.strides[0] == 1 && aligned && self.strides[1..].iter().all(|stride| stride.is_multiple_of(lanes))
    }
}

impl Launcher {
    /// For a kernel that calls `for_each_item`.
    pub fn new(map: Map) -> Self {
        let tiled = map.transposes && map.lengths[0] >= 8 && map.lengths[1] >= RUN / 2;
        let flat = map.rank == 1;
        Self::cut(map, if tiled { RUN } else { 1 }, flat)
    }

    /// For a kernel with a loop of its own: items are numbered along the axes, and there is no tail.
    pub fn plain(map: Map) -> Self {
        Self::cut(map, 1, false)
    }

    fn cut(map: Map, run: usize, may_have_tail: bool) -> Self {
        let leader = map.ports[map.inputs..].iter().find(|port| port.dtype.is_some());
        let widest = VECTOR_BYTES / leader.map_or(0, Port::size).max(2);
        let fits = |lanes: usize| {
            let divides = map.lengths[0].is_multiple_of(lanes) || (may_have_tail && map.lengths[0] > lanes);
            divides && leader.is_some_and(|port| port.is_vector(lanes))
        };
        // A block covers several short rows anyway, and narrow stores cost more to scatter than loads do.
        let run = if !fits(widest) && map.lengths[0] <= THREADS { 1 } else { run };
        // In a run, each thread stores to a sector of its own, so even a short vector saves much.
        let widths = if run > 1 { &[widest, 4, 2][..] } else { &[widest] };
        let lanes = widths.iter().copied().find(|&lanes| fits(lanes)).unwrap_or(map.group);
        let depth = LEAST_IN_FLIGHT.div_ceil(lanes);

        let mut lengths = map.lengths;
        lengths[0] /= lanes;
        lengths[1] = lengths[1].div_ceil(run);
        let mut geometry = Geometry {
            items: lengths.iter().product::<usize>() * run,
            rank: map.rank as u32,
            tail: (map.lengths[0] % lanes / map.group) as u32,
            rows: map.lengths[1],
            lengths: lengths.map(Divisor::from),
            ..Default::default()
        };
        for (axis, strides) in geometry.strides.iter_mut().enumerate() {
            strides.iter_mut().zip(&map.ports).for_each(|(stride, port)| *stride = port.strides[axis]);
        }
        Self { map, lanes, depth, run, geometry }
    }

    /// The items below, along and above the one axis on which an input moves. If it never does, all are below.
    pub fn items_around(&self, input: usize) -> [usize; 3] {
        let mut lengths = self.map.lengths;
        lengths[0] /= self.lanes;
        match self.map.ports[input].strides.iter().position(|&stride| stride > 0) {
            Some(axis) => [lengths[..axis].iter().product(), lengths[axis], lengths[axis + 1..].iter().product()],
            None => [self.geometry.items, 1, 1],
        }
    }

    /// Whether an input is the same for all the elements of an item.
    pub fn repeats(&self, input: usize) -> bool {
        self.map.ports[input].strides[0] == 0
    }

    /// Whether the position at `input` counts up by one within each item, from a multiple of its size.
    pub fn is_consecutive(&self, input: usize) -> bool {
        let strides = &self.map.ports[input].strides;
        strides[0] == 1 && strides[1..].iter().all(|stride| stride.is_multiple_of(self.lanes))
    }

    /// The kernel `entry` of `file`, whose parameters are a `Map` and then `Values`.
    pub fn kernel<Values>(&self, file: &'static SourceFile, entry: &'static str) -> Kernel {
        let ports = &self.map.ports;
        let mask_of = |test: &dyn Fn(&Port) -> bool| {
            ports.iter().rev().fold(0, |bits, port| 2 * bits + usize::from(port.dtype.is_some() && test(port)))
        };
        let wide = self.lanes > self.map.group;
        let reach = |port: &Port| {
            port.strides.iter().zip(self.map.lengths).map(|(stride, length)| stride * length.saturating_sub(1)).sum()
        };
        let largest_index = ports.iter().map(reach).fold(self.map.len().max(2 * self.geometry.items), usize::max);
        let types: Vec<_> = ports.iter().map(|port| port.dtype.map_or("Absent", DType::gpu_name)).collect();
        Kernel::new::<Params<Values>>(file, entry, THREADS)
            .text("TYPES", types.join(","))
            .number("INPUTS", self.map.inputs)
            .number("LANES", self.lanes)
            .number("GROUP", self.map.group)
            .number("DEPTH", self.depth)
            .number("RUN", self.run)
            .number("REPEATED", mask_of(&|port| wide && port.strides[0] == 0))
            .number("SCATTERED", mask_of(&|port| wide && port.strides[0] != 0 && !port.is_vector(self.lanes)))
            .number("BLENDING", mask_of(&|port| port.blends))
            .flag("WIDE", largest_index >= i32::MAX as usize)
            .starts_early()
    }

    /// Moving the tensors. Narrow accesses take half as long again.
    pub fn traffic(&self) -> Cost {
        DRAM_BYTE.times(self.map.traffic() * if self.lanes > self.map.group { 1.0 } else { 1.5 })
    }

    /// Queues a kernel that calls `for_each_item`.
    ///
    /// # Safety
    /// The call must hold the ports' operands as described, and any address in `values` must be valid for the kernel.
    pub unsafe fn launch<Values>(&self, kernel: &Kernel, call: &Call, values: Values) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.launch_on(kernel, self.geometry.items.div_ceil(THREADS * self.depth), call, values) }
    }

    /// Queues a kernel with a grid of its own.
    ///
    /// # Safety
    /// As for [`launch`](Self::launch).
    pub unsafe fn launch_on<Values>(&self, kernel: &Kernel, blocks: usize, call: &Call, values: Values) -> Result<()> {
        let mut params = Params(self.geometry, values);
        params.0.addresses.iter_mut().zip(&self.map.ports).for_each(|(address, port)| *address = port.address(call));
        // SAFETY: the caller's promise.
        unsafe { kernel.launch(call.stream, blocks, &params) }
    }
}

struct Items<P> {
    problem: P,
    stages: Vec<(Launcher, Kernel)>,
    cost: Cost,
}

pub fn solve_gpu<P: Pointwise>(problem: &P, _: &GpuInfo) -> Solutions {
    let stage = |(stage, map)| {
        let launcher = Launcher::new(map);
        let kernel = problem.kernel(stage, &launcher);
        (launcher, kernel)
    };
    let stages: Vec<_> = problem.maps().into_iter().enumerate().map(stage).collect();
    let cost = stages.iter().map(|(launcher, _)| EARLY_LAUNCH.once() + launcher.traffic()).sum();
    boxed([Items { problem: problem.clone(), stages, cost }])
}

impl<P: Pointwise> Solution for Items<P> {
    fn config(&self) -> String {
        format!("lanes{}", self.stages.first().map_or(1, |(launcher, _)| launcher.lanes))
    }

    fn cost(&self) -> Cost {
        self.cost.clone()
    }

    fn kernels(&self) -> Vec<&Kernel> {
        self.stages.iter().map(|(_, kernel)| kernel).collect()
    }

    unsafe fn run(&self, call: &Call) -> Result<()> {
        let values = self.problem.values(call)?;
        // SAFETY: the caller's promise; the values hold only addresses of the call's operands.
        self.stages.iter().try_for_each(|(launcher, kernel)| unsafe { launcher.launch(kernel, call, values) })
    }
}
