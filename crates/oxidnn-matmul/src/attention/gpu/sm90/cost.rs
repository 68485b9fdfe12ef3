//! The estimate of one kernel's time.

use oxidnn_core::cost::{Cost, DRAM_BYTE, EARLY_LAUNCH};
use oxidnn_core::gpu::GpuInfo;
use oxidnn_core::plan::Problem;
use oxidnn_core::prices;

use super::schedule::Jobs;
use super::tiling::{Layout, WARPGROUP_TOKENS};
use crate::attention::Attention;
use crate::attention::gpu::launch::Stage;
use crate::attention::gpu::scores;

prices! {
    /// A multiplication and an addition on the tensor cores of one multiprocessor.
    PRODUCT = "attention.sm90.product";
    /// The arithmetic on one score, besides the products.
    SCORE = "attention.sm90.score";
    /// What a bias, a mask of positions or dropout adds to that.
    TERM = "attention.sm90.term";
    /// A byte that TMA brings from L2.
    LOADED_BYTE = "attention.sm90.loaded_byte";
    /// The same if heads are not whole sectors.
    RAGGED_BYTE = "attention.sm90.ragged_byte";
    /// The rest of a warpgroup's step.
    STEP = "attention.sm90.step";
    /// The share of a step's products, arithmetic and loads that the longest of them fails to hide.
    STEP_EXPOSED = "attention.sm90.step_exposed";
    /// The instructions with which a warpgroup starts a job and stores its results.
    JOB = "attention.sm90.job";
    /// The time that those take if nothing else runs beside them.
    JOB_LATENCY = "attention.sm90.job_latency";
    /// Filling the pipeline, at the start of a kernel.
    START = "attention.sm90.start";
    /// The share of throughput, latency and DRAM's traffic that the longest of them fails to hide.
    EXPOSED = "attention.sm90.exposed";
}

/// The elements in 32 bytes, which are what L2 serves at a time.
const SECTOR_ELEMENTS: usize = 16;

pub fn estimate(problem: &Attention, layout: &Layout, jobs: &Jobs, gpu: &GpuInfo) -> Cost {
    let consumers = layout.tiling.consumers as f64;
    let scores = WARPGROUP_TOKENS * layout.tiling.others;
    let products = PRODUCT.times(scores * layout.depth());
    let arithmetic = STEP.once() + SCORE.times(scores) + TERM.times(if scores::is_plain(problem) { 0 } else { scores });
    let is_ragged = !problem.sizes.head_size.is_multiple_of(SECTOR_ELEMENTS);
    let loads = if is_ragged { &RAGGED_BYTE } else { &LOADED_BYTE }.times(layout.stage_bytes());

    // All the warpgroups on a multiprocessor share its units, but each does one thing after another.
    let step = Cost::overlapped([products.clone() * consumers, arithmetic.clone() * consumers, loads], &STEP_EXPOSED);
    let throughput = (step * jobs.steps + JOB.times(consumers)) * jobs.most_of_one(gpu.sms);
    let latency = ((products + arithmetic) * jobs.steps + JOB_LATENCY.once()) * jobs.most_of_one(jobs.blocks);
    // Either kernel of the backward pass moves six of its eight tensors.
    let bytes = problem.work().bytes * if layout.tiling.stage == Stage::Forward { 1.0 } else { 0.75 };
    EARLY_LAUNCH.once() + START.once() + Cost::overlapped([throughput, latency, DRAM_BYTE.times(bytes)], &EXPOSED)
}
