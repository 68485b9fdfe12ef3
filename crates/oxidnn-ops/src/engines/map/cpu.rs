//! A map on the CPU: tile by tile through f32 buffers that stay in the L1 cache.

use std::mem::MaybeUninit;
use std::ops::Range;
use std::slice;

use oxidnn_core::cost::Cost;
use oxidnn_core::device::Address;
use oxidnn_core::plan::{Call, Solution, Solutions, boxed};
use oxidnn_core::tensor::{DType, MAX_RANK};
use oxidnn_core::{Result, dispatch};
use oxidnn_cpu::{CpuInfo, Floats, Isa, prefetch_bytes, transpose, with_scratch};

use super::{MAX_INPUTS, MAX_PORTS, Map, Pointwise};

/// The most elements in a tile.
const TILE: usize = 1024;
/// The tiles that make a task worth handing to another thread.
const TILES_PER_TASK: usize = 16;

/// Some rows along the map's second axis, each a run along its first.
pub struct Tile<'a> {
    /// For `dispatch!`.
    pub isa: Isa,
    /// Row by row. Those of inputs that touch no memory hold anything, and are the formula's to use.
    pub values: [&'a mut [f32]; MAX_INPUTS],
    /// The length of a row.
    pub columns: usize,
    map: &'a Map,
    offsets: &'a [usize; MAX_PORTS],
}

impl Tile<'_> {
    /// An input's offset at the tile's first element, and its strides between columns and between rows.
    pub fn position(&self, input: usize) -> [usize; 3] {
        let strides = &self.map.ports[input].strides;
        [self.offsets[input], strides[0], strides[1]]
    }
}

impl Map {
    /// A whole tile's columns and rows.
    fn tile_shape(&self) -> [usize; 2] {
        // A square tile gives the longest runs to both sides of a transposition.
        let most_columns = if self.transposes { (TILE / self.lengths[1].clamp(1, TILE.isqrt())) & !7 } else { TILE };
        let columns = self.lengths[0].clamp(1, most_columns);
        [columns, (TILE / columns).min(self.lengths[1]).max(1)]
    }

    /// The number of tiles.
    pub fn tiles(&self) -> usize {
        let [columns, rows] = self.tile_shape();
        self.lengths[0].div_ceil(columns) * self.lengths[1].div_ceil(rows) * self.lengths[2..].iter().product::<usize>()
    }

    /// Runs `formula` on every tile, on the device's threads.
    ///
    /// # Safety
    /// The call must hold the ports' operands, as they were described to them.
    pub unsafe fn run_on_cpu(&self, isa: Isa, call: &Call, formula: &(dyn Fn(&mut Tile) + Sync)) {
        let chunk = (self.tiles() / (8 * call.pool().threads())).max(TILES_PER_TASK);
        // SAFETY: the caller's promise, and each task has tiles of its own.
        call.pool().for_each_range(self.tiles(), chunk, |tiles| unsafe {
            self.visit(isa, call, tiles, &mut |tile| formula(tile))
        });
    }

    /// Loads each of `tiles`, runs `formula` on it, and stores it.
    ///
    /// # Safety
    /// As for [`run_on_cpu`](Self::run_on_cpu), and no other thread may be visiting these tiles.
    pub unsafe fn visit(&self, isa: Isa, call: &Call, tiles: Range<usize>, formula: &mut dyn FnMut(&mut Tile)) {
        let mut steps = [1; MAX_RANK];
        steps[..2].copy_from_slice(&self.tile_shape());
        let mut at = [0; MAX_RANK];
        let mut rest = tiles.start;
        for axis in 0..self.rank {
            let count = self.lengths[axis].div_ceil(steps[axis]).max(1);
            at[axis] = rest % count * steps[axis];
            rest /= count;
        }
        let mut memory = [None; MAX_PORTS];
        for (memory, port) in memory.iter_mut().zip(&self.ports) {
            let data = port.address(call);
            *memory = port.dtype.filter(|_| data != Address::NULL).map(|dtype| Floats { data, dtype });
        }

        with_scratch([TILE; MAX_INPUTS + 1], |[spare, mut buffers @ ..]| {
            for _ in tiles {
                let [columns, rows] = [0, 1].map(|axis| steps[axis].min(self.lengths[axis] - at[axis]));
                let mut offsets = [0; MAX_PORTS];
                for (offset, port) in offsets.iter_mut().zip(&self.ports) {
                    *offset = at[..self.rank].iter().zip(port.strides).map(|(at, stride)| at * stride).sum();
                }
                let position = |port: usize| [offsets[port], self.ports[port].strides[0], self.ports[port].strides[1]];
                // Gives the address of a port's tile, if it has the layout and the type that it would have in a buffer.
                let as_buffer = |port: usize| {
                    let floats = memory.get(port).copied()??;
                    let [first, column_stride, row_stride] = position(port);
                    let is_contiguous_f32 =
                        floats.dtype == DType::F32 && column_stride == 1 && (rows == 1 || row_stride == columns);
                    is_contiguous_f32.then(|| floats.data.cast::<f32>().wrapping_add(first))
                };

                if self.transposes {
                    for (input, floats) in memory[..self.inputs].iter().enumerate() {
                        if let Some(floats) = floats {
                            prefetch_next_tile(*floats, position(input), rows, columns);
                        }
                    }
                }

                // A value is worked on in its output's memory if it can be, which saves the store. The inputs load last
                // to first, since a later one may read that memory.
                let mut values: [&mut [f32]; MAX_INPUTS] = Default::default();
                for (input, (values, buffer)) in values.iter_mut().zip(&mut buffers).enumerate().rev() {
                    let in_place = as_buffer(self.inputs + input);
                    *values = match in_place {
                        // SAFETY: this thread's own tile of an output, which no port that is still to load overlaps,
                        // except `input` itself where the map works in place. That load is skipped.
                        Some(in_place) => unsafe { slice::from_raw_parts_mut(in_place, rows * columns) },
                        None => &mut buffer[..rows * columns],
                    };
                    match memory[input] {
                        _ if input >= self.inputs || (in_place.is_some() && as_buffer(input) == in_place) => {}
                        // SAFETY: the tile's elements of an operand, for which the caller vouches.
                        Some(from) => unsafe { load(isa, from, position(input), columns, values, spare) },
                        None if self.ports[input].blends => values.fill(0.0),
                        None => {}
                    }
                }
                let mut tile = Tile { isa, values, columns, map: self, offsets: &offsets };
                formula(&mut tile);
                for (port, values) in (self.inputs..self.ports.len()).zip(&tile.values) {
                    if let Some(to) = memory[port].filter(|_| as_buffer(port).is_none()) {
                        // SAFETY: the caller vouches for the operand, and no other thread has this tile.
                        unsafe { store(isa, to, position(port), columns, values, spare) }
                    }
                }
                for axis in 0..self.rank {
                    at[axis] += steps[axis];
                    if at[axis] < self.lengths[axis] {
                        break;
                    }
                    at[axis] = 0;
                }
            }
        });
    }
}

/// The longest runs in which a port can move a tile.
enum Runs {
    Whole,
    Rows,
    /// Through a transposed copy.
    Columns,
}

impl Runs {
    fn of([_, column_stride, row_stride]: [usize; 3], rows: usize, columns: usize) -> Self {
        match rows == 1 || row_stride == column_stride * columns {
            true => Self::Whole,
            false if (column_stride > row_stride && row_stride > 0) || columns < rows.min(8) => Self::Columns,
            false => Self::Rows,
        }
    }
}

/// Asks for the next tile along a row, if its memory is in runs. A transposing map has more than the hardware can follow.
fn prefetch_next_tile(floats: Floats, position: [usize; 3], rows: usize, columns: usize) {
    let [first, column_stride, row_stride] = position;
    let (runs, run_stride, length) = match (column_stride, row_stride) {
        (1, 1..) => (rows, row_stride, columns),
        (1.., 1) => (columns, column_stride, rows),
        _ => return,
    };
    let size = floats.dtype.size();
    let next = first + columns * column_stride;
    for run in 0..runs {
        prefetch_bytes(floats.data.cast::<u8>().wrapping_add((next + run * run_stride) * size), length * size);
    }
}

/// # Safety
/// The tile's elements must be readable.
unsafe fn load(isa: Isa, from: Floats, position: [usize; 3], columns: usize, to: &mut [f32], spare: &mut [f32]) {
    let [first, column_stride, row_stride] = position;
    let rows = to.len() / columns;
    let length = to.len();
    let runs = Runs::of(position, rows, columns);
    let (buffer, run, element_stride, run_stride) = match runs {
        Runs::Whole => (&mut *to, length, column_stride, 0),
        Runs::Rows => (&mut *to, columns, column_stride, row_stride),
        Runs::Columns => (&mut spare[..length], rows, row_stride, column_stride),
    };
    // SAFETY: the runs are the caller's elements, and both buffers hold a tile.
    unsafe {
        dispatch!(isa, |_simd| for (i, run) in buffer.chunks_mut(run).enumerate() {
            read(from, first + i * run_stride, element_stride, run);
        });
        if let Runs::Columns = runs {
            dispatch!(isa, |_simd| transpose(isa, (spare.as_ptr(), rows), (to.as_mut_ptr(), columns), columns, rows));
        }
    }
}

/// # Safety
/// The tile's elements must be writable, and no other thread may be using them.
unsafe fn store(isa: Isa, to: Floats, position: [usize; 3], columns: usize, from: &[f32], spare: &mut [f32]) {
    let [first, column_stride, row_stride] = position;
    let rows = from.len() / columns;
    // SAFETY: the runs are the caller's elements, and both buffers hold a tile.
    unsafe {
        let (buffer, run, element_stride, run_stride) = match Runs::of(position, rows, columns) {
            Runs::Whole => (from, from.len(), column_stride, 0),
            Runs::Rows => (from, columns, column_stride, row_stride),
            Runs::Columns => {
                dispatch!(isa, |_simd| transpose(
                    isa,
                    (from.as_ptr(), columns),
                    (spare.as_mut_ptr(), rows),
                    rows,
                    columns
                ));
                (&spare[..from.len()], rows, row_stride, column_stride)
            }
        };
        dispatch!(isa, |_simd| for (i, run) in buffer.chunks(run).enumerate() {
            write(to, first + i * run_stride, element_stride, run);
        });
    }
}

/// [`Floats::read`], for uint8 and int32 too.
#[inline(always)]
unsafe fn read(from: Floats, offset: usize, stride: usize, to: &mut [f32]) {
    let count = if stride == 0 { 1 } else { to.len() };
    let bytes = from.data.cast::<u8>().wrapping_add(offset);
    let words = from.data.cast::<i32>().wrapping_add(offset);
    // SAFETY: the caller vouches for these elements; each arm reads the type that `dtype` names.
    unsafe {
        match from.dtype {
            DType::U8 if stride == 1 => {
                to.iter_mut().zip(slice::from_raw_parts(bytes, count)).for_each(|(value, &byte)| *value = byte.into())
            }
            DType::U8 => (0..count).for_each(|i| to[i] = f32::from(*bytes.add(i * stride))),
            DType::I32 => (0..count).for_each(|i| to[i] = *words.add(i * stride) as f32),
            _ => from.read(offset, stride, &mut to[..count]),
        }
    }
    if stride == 0 {
        to.fill(to[0]);
    }
}

/// [`Floats::write`], for integers too. Their values must be whole and in range.
#[inline(always)]
unsafe fn write(to: Floats, offset: usize, stride: usize, from: &[f32]) {
    // Adding this leaves a small integer in the low bits.
    let low_byte = |value: f32| (value + 12_582_912.0).to_bits() as u8;
    let bytes = to.data.cast::<u8>().wrapping_add(offset);
    let words = to.data.cast::<i32>().wrapping_add(offset);
    let values = from.iter().copied().enumerate();
    // SAFETY: the caller vouches for these elements; each arm writes the size that `dtype` names.
    unsafe {
        match to.dtype {
            DType::U8 | DType::I8 if stride == 1 => {
                let to = slice::from_raw_parts_mut(bytes.cast::<MaybeUninit<u8>>(), from.len());
                to.iter_mut().zip(from).for_each(|(byte, &value)| *byte = MaybeUninit::new(low_byte(value)));
            }
            DType::U8 | DType::I8 => values.for_each(|(i, value)| *bytes.add(i * stride) = low_byte(value)),
            DType::I32 => values.for_each(|(i, value)| *words.add(i * stride) = value as i32),
            _ => to.write(offset, stride, from),
        }
    }
}

struct Tiles<P> {
    problem: P,
    maps: Vec<Map>,
    cpu: CpuInfo,
}

pub fn solve_cpu<P: Pointwise>(problem: &P, cpu: &CpuInfo) -> Solutions {
    boxed([Tiles { problem: problem.clone(), maps: problem.maps(), cpu: *cpu }])
}

impl<P: Pointwise> Solution for Tiles<P> {
    fn config(&self) -> String {
        "tiles".into()
    }

    fn cost(&self) -> Cost {
        let time = |map: &Map| self.cpu.parallel(map.tiles(), map.traffic() / map.tiles().max(1) as f64 / 8.0);
        self.maps.iter().map(time).sum()
    }

    unsafe fn run(&self, call: &Call) -> Result<()> {
        let values = self.problem.values(call)?;
        for (stage, map) in self.maps.iter().enumerate() {
            // SAFETY: the caller's promise.
            unsafe { map.run_on_cpu(self.cpu.isa, call, &|tile| self.problem.compute(stage, &values, tile)) };
        }
        Ok(())
    }
}
