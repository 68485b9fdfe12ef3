//! Softmax of f32 down columns, as over the channels of planes. A task sweeps a tile of neighbouring columns up to three
//! times, with a lane of totals for each.

use std::ops::Range;
use std::slice;

use oxidnn_core::cost::Cost;
use oxidnn_core::plan::{Call, Decline, Solution, Solutions};
use oxidnn_core::tensor::{DType, TensorDesc, Walk};
use oxidnn_core::{Result, dispatch};
use oxidnn_cpu::math::exp_of_vector;
use oxidnn_cpu::sums::{self, LONGEST_CHAIN};
use oxidnn_cpu::{CpuInfo, for_each_vector, items_per_task, prefetch_bytes, with_scratch};
use pulp::Simd;

use super::{log_gradient, rest_and_leaders, unless_blended};
use crate::engines::rows::cpu::Exponentials;
use crate::norms::softmax::SoftmaxProblem;

/// A tile has about this many elements, and between these many columns.
const TILE_ELEMENTS: usize = 1 << 15;
const TILE_COLUMNS: [usize; 2] = [64, 1024];
/// How far ahead a sweep prefetches, in elements.
const PREFETCH_DISTANCE: usize = 512;
/// The count of a column's largest elements is one chain.
const LONGEST_COLUMN: usize = 1 << 16;

#[derive(Clone)]
struct Columns {
    problem: SoftmaxProblem,
    cpu: CpuInfo,
    /// The tensors are this many matrices of so many rows and neighbouring columns.
    shape: [usize; 3],
    /// For x or dy, for y or that again, and for the output: where each matrix starts, and the stride of its rows.
    places: [(Walk, usize); 3],
    tile: usize,
}

pub fn solve(problem: &SoftmaxProblem, cpu: &CpuInfo) -> Solutions {
    let SoftmaxProblem { input, y, output, axes, .. } = problem;
    Decline::unless(!input.is_empty(), "an x that has elements")?;
    let order =
        Vec::from_iter(input.memory_order().into_iter().take(input.rank()).filter(|&axis| input.shape()[axis] > 1));
    let reduced = Vec::from_iter(order.iter().copied().filter(|axis| axes.contains(axis)));
    let inner = order.iter().rev().take_while(|axis| !axes.contains(axis)).count();
    let (others, inner) = order.split_at(order.len() - inner);
    let outer = Vec::from_iter(others.iter().copied().filter(|axis| !axes.contains(axis)));
    let shape @ [_, rows, columns] =
        [&outer[..], &reduced, inner].map(|axes| axes.iter().map(|&it| input.shape()[it]).product());
    Decline::unless(columns >= cpu.isa.lanes(), "a vector of neighbours that are in different sums")?;
    Decline::unless_at_most("a sum's length", rows, LONGEST_COLUMN)?;
    let place = |desc: &TensorDesc| {
        let [down, across] = [&reduced[..], inner].map(|axes| Walk::in_order(desc, axes));
        let is_even = down.runs(0..rows).nth(1).is_none() && across.runs(0..columns).nth(1).is_none();
        Decline::unless(
            desc.dtype() == DType::F32 && is_even && across.run_stride() == 1,
            "fp32 matrices without gaps",
        )?;
        Ok::<_, Decline>((Walk::in_order(desc, &outer), down.run_stride()))
    };
    let places = [place(input)?, place(y.as_ref().unwrap_or(input))?, place(output)?];
    let widest = (TILE_ELEMENTS / rows).clamp(TILE_COLUMNS[0], TILE_COLUMNS[1]);
    let tile = columns.div_ceil(columns.div_ceil(widest)).next_multiple_of(16);
    unless_blended(Columns { problem: problem.clone(), cpu: *cpu, shape, places, tile }, problem, cpu)
}

/// The same elements of the three tensors, which are valid and this thread's while it lives.
#[derive(Clone, Copy)]
struct Tile {
    firsts: [*mut f32; 3],
    strides: [usize; 3],
    rows: usize,
    columns: usize,
}

impl Tile {
    /// A row of x or dy, of y, and of the output. Only one row may be in use at a time.
    #[inline(always)]
    fn row<'a>(self, row: usize) -> (&'a [f32], &'a [f32], &'a mut [f32]) {
        let first = |tensor: usize| self.firsts[tensor].wrapping_add(row * self.strides[tensor]);
        // SAFETY: a row of a valid tile, whose output lies apart from its inputs.
        unsafe {
            let output = slice::from_raw_parts_mut(first(2), self.columns);
            (slice::from_raw_parts(first(0), self.columns), slice::from_raw_parts(first(1), self.columns), output)
        }
    }

    /// Asks for a later row of one of the three tensors. A tile's rows are too short for the hardware to prefetch.
    #[inline(always)]
    fn prefetch(self, tensor: usize, row: usize) {
        let later = row + PREFETCH_DISTANCE / self.columns + 1;
        if later < self.rows {
            let first = self.firsts[tensor].wrapping_add(later * self.strides[tensor]);
            prefetch_bytes(first, self.columns * size_of::<f32>());
        }
    }

    #[inline(always)]
    fn forward<S: Simd>(self, simd: S, log: bool, [largest, sums, totals, leaders]: [&mut [f32]; 4]) {
        largest.fill(f32::MIN);
        for row in 0..self.rows {
            let (x, ..) = self.row(row);
            self.prefetch(0, row);
            for_each_vector!(simd, self.columns, |at| {
                let old = at.load(largest);
                at.store(largest, old.if_less(at.load(x), at.load(x), old))
            });
        }
        for row in 0..self.rows {
            let (x, _, y) = self.row(row);
            self.prefetch(2, row);
            if log {
                for_each_vector!(simd, self.columns, |at| {
                    let terms = rest_and_leaders(at.load(x) - at.load(largest));
                    at.add_to(sums, terms[0]);
                    at.add_to(leaders, terms[1]);
                });
            } else {
                for_each_vector!(simd, self.columns, |at| {
                    let exponential = exp_of_vector(at.load(x) - at.load(largest));
                    at.store(y, exponential);
                    at.add_to(sums, exponential);
                });
            }
            self.after_row(row, totals, sums);
        }
        if log {
            for ((sum, &largest), leaders) in sums.iter_mut().zip(&*largest).zip(&*leaders) {
                *sum = Exponentials::logarithm([largest.into(), (*sum + (leaders - 1.0)).into(), 0.0, 0.0]);
            }
        } else {
            sums.iter_mut().for_each(|sum| *sum = 1.0 / *sum);
        }
        for row in 0..self.rows {
            let (x, _, y) = self.row(row);
            for_each_vector!(simd, self.columns, |at| {
                let result =
                    if log { at.load(x) - at.load(largest) - at.load(sums) } else { at.load(y) * at.load(sums) };
                at.store(y, result)
            });
        }
    }

    #[inline(always)]
    fn backward<S: Simd>(self, simd: S, log: bool, [_, sums, totals, _]: [&mut [f32]; 4]) {
        for row in 0..self.rows {
            let (dy, y, _) = self.row(row);
            self.prefetch(0, row);
            self.prefetch(1, row);
            for_each_vector!(simd, self.columns, |at| at
                .add_to(sums, if log { at.load(dy) } else { at.load(dy) * at.load(y) }));
            self.after_row(row, totals, sums);
        }
        for row in 0..self.rows {
            let (dy, y, dx) = self.row(row);
            self.prefetch(2, row);
            for_each_vector!(simd, self.columns, |at| {
                let (y, dy, sum) = (at.load(y), at.load(dy), at.load(sums));
                at.store(dx, if log { log_gradient(simd, y, dy, sum) } else { y * (dy - sum) })
            });
        }
    }

    /// Keeps the chains of `sums` short, and leaves the whole sums there after the last row.
    #[inline(always)]
    fn after_row(self, row: usize, totals: &mut [f32], sums: &mut [f32]) {
        if row + 1 == self.rows {
            sums::add(sums, totals);
        } else if (row + 1).is_multiple_of(LONGEST_CHAIN) {
            sums::carry(totals, sums);
        }
    }
}

impl Columns {
    /// # Safety
    /// The call must hold the problem's tensors, and no other thread may be using these tiles of the output.
    unsafe fn task(&self, call: &Call, tiles: Range<usize>) {
        let &Self { ref problem, shape: [_, rows, columns], places, tile, .. } = self;
        let [input, output] = problem.names();
        let data =
            [input, if problem.y.is_some() { "y" } else { input }, output].map(|name| call.tensor(name).cast::<f32>());
        let across = columns.div_ceil(tile);
        with_scratch([tile; 4], |mut lanes| {
            for index in tiles {
                let column = index % across * tile;
                let firsts = [0, 1, 2].map(|it| data[it].wrapping_add(places[it].0.offset(index / across) + column));
                let tile =
                    Tile { firsts, strides: places.map(|place| place.1), rows, columns: tile.min(columns - column) };
                lanes.iter_mut().for_each(|lanes| lanes.fill(0.0));
                let lanes = lanes.each_mut().map(|lanes| &mut **lanes);
                match problem.y {
                    None => dispatch!(self.cpu.isa, |simd| tile.forward(simd, problem.log, lanes)),
                    Some(_) => dispatch!(self.cpu.isa, |simd| tile.backward(simd, problem.log, lanes)),
                }
            }
        });
    }
}

impl Solution for Columns {
    fn config(&self) -> String {
        "columns".into()
    }

    fn cost(&self) -> Cost {
        self.problem.rows().cost_in_one_pass(&self.cpu)
    }

    unsafe fn run(&self, call: &Call) -> Result<()> {
        let [matrices, rows, columns] = self.shape;
        let tiles = matrices * columns.div_ceil(self.tile);
        let per_task = items_per_task(&self.cpu, tiles, rows * self.tile);
        // SAFETY: the caller's promise, and the ranges do not overlap.
        call.pool().for_each_range(tiles, per_task, |tiles| unsafe { self.task(call, tiles) });
        Ok(())
    }
}
