//! The roofline's roofs: the device's peak bandwidth, and its peak arithmetic rate for each type.
//!
//! No driver reports the arithmetic rates, and no system reports a CPU's bandwidth, so those are measured on problems
//! that do not depend on the workload.

use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use oxidnn_check::Trial;
use oxidnn_core::device::{Stream, Target};
use oxidnn_core::memory;
use oxidnn_core::plan::{Effort, Plan, time_us};
use oxidnn_core::tensor::DType;

use crate::driver::{Step, Switches};
use crate::{Result, bases};

/// The source and the destination of the CPU's copy are each this large, which together overflows its caches.
const COPIED_BYTES: usize = 128 << 20;
const CHUNK_BYTES: usize = 1 << 20;
const PROBE_TIME: Duration = Duration::from_millis(250);

#[derive(Default)]
pub struct Peaks {
    /// In GB/s. Like a rate, it is missing if it could not be measured.
    pub bandwidth: Option<f64>,
    /// In GFLOP/s.
    pub rates: Vec<(DType, f64)>,
}

impl Peaks {
    /// Measures a rate for each type that `steps` compute in. A probe that fails costs the plot a roof, and no more.
    pub fn measure<'a>(stream: &Stream, steps: impl Iterator<Item = &'a Step>, tf32: bool) -> Self {
        let mut dtypes = Vec::from_iter(steps.map(arithmetic_type));
        dtypes.sort_by_key(|dtype| dtype.name());
        dtypes.dedup();
        let noted = |what: &str, peak: Result<f64>| {
            peak.inspect_err(|why| tell!("note: the roofline has no roof for {what}: {}", why.message())).ok()
        };
        let rate = |dtype: DType| Some((dtype, noted(dtype.name(), arithmetic_rate(stream, dtype, tf32))?));
        Self { bandwidth: noted("memory", bandwidth(stream)), rates: dtypes.into_iter().filter_map(rate).collect() }
    }
}

/// Types that no matrix product takes have fp32's roof.
fn arithmetic_type(step: &Step) -> DType {
    match step.case.problem.operands().first().map(|operand| operand.desc.dtype()) {
        Some(dtype @ (DType::F16 | DType::BF16 | DType::I8 | DType::F8E4M3 | DType::F8E5M2)) => dtype,
        _ => DType::F32,
    }
}

/// Times a large matrix product. As a 1x1 convolution it takes every type, and packed weights.
fn arithmetic_rate(stream: &Stream, dtype: DType, tf32: bool) -> Result<f64> {
    let device = stream.device();
    // K is long, so that storing the output takes little of the time.
    let (m, n, k) = if device.is_gpu() { (8192, 4096, 4096) } else { (192 * device.pool().threads(), 256, 2048) };
    let suffix = if dtype == DType::BF16 { "bfp16" } else { dtype.name() };
    let line = format!(
        "conv{suffix} -n 1 -H 1 -W {m} -c {k} -k {n} -y 1 -x 1 -F 1 \
         --in_layout NHWC --fil_layout NHWC --out_layout NHWC"
    );
    let words = Vec::from_iter(line.split(' ').map(str::to_owned));
    let job = bases::parse(&words, Switches { prepack: true, tf32, ..Switches::default() })?;
    let case = &job.steps[0].case;
    let plan = Plan::new(&case.problem, device, &job.settings.plan)?;
    let mut trial = Trial::new(case, stream, 0)?;
    let time_us = least_time_us(|| trial.time_us(&plan, Effort::QUICK, false))?;
    Ok(case.problem.work().flops as f64 / time_us / 1e3)
}

/// A GPU's is its driver's figure. A CPU's is that of a copy on all threads, with the reads and the writes counted.
fn bandwidth(stream: &Stream) -> Result<f64> {
    let device = stream.device();
    if let Target::Gpu(gpu) = device.target() {
        return Ok(gpu.bytes_per_us / 1e3);
    }
    // Pages that were never written would all map to one page of zeros.
    let mut source = memory::zeroed::<u8>(COPIED_BYTES)?;
    source.iter_mut().step_by(4096).for_each(|byte| *byte = 1);
    let mut destination = memory::zeroed::<u8>(COPIED_BYTES)?;
    let chunks = Vec::from_iter(destination.chunks_mut(CHUNK_BYTES).map(Mutex::new));
    let mut copy = || {
        device.pool().for_each(chunks.len(), |index| {
            let mut chunk = chunks[index].lock().unwrap_or_else(PoisonError::into_inner);
            chunk.copy_from_slice(&source[index * CHUNK_BYTES..][..CHUNK_BYTES]);
        });
        Ok(())
    };
    // SAFETY: a CPU's stream captures nothing, and the copy touches only what it borrows.
    let time_us = least_time_us(|| unsafe { time_us(stream, Effort::QUICK, &mut copy) })?;
    Ok(2.0 * COPIED_BYTES as f64 / time_us / 1e3)
}

/// A peak is the best of several timings, since other work on the machine can only slow one down.
fn least_time_us(mut time_us: impl FnMut() -> oxidnn_core::Result<f64>) -> Result<f64> {
    let start = Instant::now();
    let mut least = time_us()?;
    while start.elapsed() < PROBE_TIME {
        least = least.min(time_us()?);
    }
    Ok(least)
}
