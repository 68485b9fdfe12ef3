//! The forward pass and the data gradient as an indirect GEMM, for any type, strides and settings.
//!
//! GEMM     M counts the pixels of a phase, N a group's output channels, and K its taps times its input channels.
//! Task     One region by some columns, whose accumulators stay in L2 while the channels go by in chunks.
//! A        It is read in place, or staged a chunk at a time, once for all taps. [Bands](bands) skip its padding.
//! B        A chunk of a panel is about as large as L1. A task's panels either stay in L2 while rows stream by, or are
//!          prefetched.
//! Groups   A task stages and stores several small groups together. Each overwrites the padding of the one before.
//! Order    The chunks do not depend on the tasks, so results repeat bit for bit at any thread count. Where K is very
//!          long, the accumulators are carried into totals now and then, so the error does not grow with K.
//! Words    bf16 and int8 stay as they are if the CPU has a dot product for them, whose words hold neighbouring channels.
//!          That for bf16 ignores subnormal inputs, so each run looks for those, and takes a slower one if it must.
//! int8     Otherwise, a chunk's sum is at most 2^24 and so exact in f32. Chunks are added as integers.

mod bands;
mod blocking;
mod corrections;
mod task;

use oxidnn_core::Result;
use oxidnn_core::cost::{CPU_CYCLE, Cost};
use oxidnn_core::device::Address;
use oxidnn_core::plan::{Call, Decline, Packing, Solution, Solutions, boxed};
use oxidnn_core::tensor::{DType, TensorDesc};
use oxidnn_cpu::CpuInfo;
use oxidnn_cpu::product::{Product, Word};

pub(super) use self::blocking::Blocking;
use self::task::Run;
use super::correlation;
use super::epilogue::Epilogue;
use super::panels::{Filter, Panels};
use super::tile_epilogue::TileEpilogue;
use super::words::SubnormalSearch;
use crate::conv::ConvProblem;
use crate::conv::correlation::{Correlation, Kind, View};

fn sums_int8_in_f32(problem: &Correlation, word: Word) -> bool {
    problem.a.dtype == DType::I8 && !word.is_integer()
}

struct Igemm {
    problem: Correlation,
    cpu: CpuInfo,
    product: Product,
    blocking: Blocking,
    elapsed_cycles: f64,
}

pub fn solve(conv: &ConvProblem, cpu: &CpuInfo) -> Solutions {
    let problem = correlation(conv);
    Decline::require(problem.kind != Kind::Weights, "a forward pass or a data gradient", problem.kind)?;
    let mut solutions = Vec::new();
    for product in Product::all(cpu.isa, problem.a.dtype) {
        for (elapsed_cycles, blocking) in Blocking::best(&problem, cpu, product.word()) {
            solutions.push(Igemm { problem: problem.clone(), cpu: *cpu, product, blocking, elapsed_cycles });
        }
    }
    boxed(solutions)
}

impl Igemm {
    fn panels(&self) -> Panels<'_> {
        Panels { problem: &self.problem, isa: self.cpu.isa, chunks: self.blocking.chunks, word: self.blocking.word }
    }

    fn search(&self, call: &Call, view: &View) -> Result<SubnormalSearch> {
        let desc = TensorDesc::strided(view.dtype, &view.shape, &view.strides)?;
        Ok(SubnormalSearch::new(self.cpu.isa, &desc, call.tensor(view.name)))
    }

    /// # Safety
    /// As for `run`, and the filter must be in bf16.
    unsafe fn filter_has_subnormals(&self, call: &Call) -> Result<bool> {
        let b = &self.problem.b;
        // SAFETY: the caller's promise, and `pack` has written the last word of packed weights.
        Ok(unsafe {
            match self.blocking.filter {
                Filter::Packed => *call.tensor(b.name).plus(self.panels().bytes()).cast::<u32>() != 0,
                _ => self.search(call, b)?.all(&self.cpu, call),
            }
        })
    }

    /// Runs all tasks. If there is a search, each then does a part of it, which is about the input that it has in cache.
    ///
    /// # Safety
    /// As for `run_task`.
    unsafe fn run_tasks(&self, run: &Run, search: Option<&SubnormalSearch>) -> Result<()> {
        let tasks = self.blocking.tasks(&self.problem);
        // SAFETY: the caller's promise.
        run.call.pool().try_for_each(tasks, |task| unsafe {
            self.run_task(run, task)?;
            if let Some(search) = search {
                search.part(task, tasks);
            }
            Ok(())
        })
    }
}

impl Solution for Igemm {
    fn config(&self) -> String {
        let Blocking { word, regions, columns, filter, resident, .. } = self.blocking;
        let words = if word == Word::F32 { String::new() } else { format!("-{word:?}") };
        let residency = if resident { "resident" } else { "streamed" };
        format!("{}x{}-{filter:?}-{residency}{words}", regions.largest(), columns.longest()).to_lowercase()
    }

    fn cost(&self) -> Cost {
        CPU_CYCLE.times(self.elapsed_cycles)
    }

    fn workspace(&self) -> usize {
        if self.blocking.filter == Filter::Workspace { self.panels().bytes() } else { 0 }
    }

    fn packing(&self) -> Option<Packing> {
        Some(self.panels().packing())
    }

    unsafe fn pack(&self, call: &Call, to: Address) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            self.panels().pack_all(call, to);
            if self.blocking.word == Word::Bf16Pair {
                let is_found = self.search(call, &self.problem.b)?.all(&self.cpu, call);
                to.plus(self.panels().bytes()).cast::<u32>().write(is_found.into());
            } else if self.blocking.word.is_raised() {
                corrections::pack(&self.panels(), self.product, call, to);
            }
        }
        Ok(())
    }

    unsafe fn run(&self, call: &Call) -> Result<()> {
        let filter = self.blocking.filter;
        let packed = if filter == Filter::Packed { call.tensor(self.problem.b.name) } else { call.workspace };
        let epilogue = Epilogue::new(&self.problem, self.cpu.isa, call);
        let tile_epilogue = TileEpilogue::new(&self.problem, self.cpu.isa, call, self.blocking.word.is_integer());
        // SAFETY: the caller's promise; the workspace has room for all panels, and is full before any task starts.
        unsafe {
            if filter == Filter::Workspace {
                self.panels().pack_all(call, packed);
            }
            let run = Run { call, epilogue, tile_epilogue, packed, product: self.product };
            let Some(careful) = self.product.for_subnormals() else { return self.run_tasks(&run, None) };
            // Subnormal inputs are rare. So a run that only overwrites its output starts at once, and is repeated if it must be.
            let can_be_repeated = run.tile_epilogue.as_ref().is_some_and(|it| !it.has_residual());
            let input = self.search(call, &self.problem.a)?;
            let needs_care = self.filter_has_subnormals(call)? || (!can_be_repeated && input.all(&self.cpu, call));
            if !needs_care {
                self.run_tasks(&run, can_be_repeated.then_some(&input))?;
            }
            if needs_care || input.is_found() {
                self.run_tasks(&Run { product: careful, ..run }, None)?;
            }
            Ok(())
        }
    }
}
