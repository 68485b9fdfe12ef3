//! What a time means.

use std::time::Instant;

use crate::Result;
use crate::device::Stream;

/// How much to spend on one measurement. Slow calls get fewer repetitions, down to one.
#[derive(Clone, Copy, Debug)]
pub struct Effort {
    /// Back-to-back calls in one GPU graph.
    pub calls: usize,
    /// The timings of which the median is taken.
    pub rounds: usize,
    /// On a CPU, rounds are added until they fill this time.
    pub least_us: f64,
    /// Repetitions are dropped to stay near this time.
    pub most_us: f64,
    /// Times each call on the host until it is done, rather than on the device.
    pub wall: bool,
}

impl Effort {
    /// The method behind every published figure.
    pub const STANDARD: Self = Self { calls: 10, rounds: 5, least_us: 5e4, most_us: 1e6, wall: false };
    /// Enough to sort the good from the bad.
    pub const QUICK: Self = Self { calls: 4, rounds: 3, least_us: 5e3, most_us: 2e4, wall: false };
}

/// The microseconds of one call. GPU: the median over replays of a graph of calls. CPU: the median wall time.
///
/// # Safety
/// `call` must be fit to [capture](Stream::capture), and what it addresses must stay valid until this returns.
pub unsafe fn time_us(stream: &Stream, effort: Effort, call: &mut dyn FnMut() -> Result<()>) -> Result<f64> {
    let cold = stream.time_each(1, call)?[0];
    let warm = if cold > effort.most_us { cold } else { stream.time_each(1, call)?[0] };
    let affordable = (effort.most_us / warm) as usize;
    if affordable == 0 {
        return Ok(warm);
    }
    if effort.wall || !stream.device().is_gpu() {
        const MOST_ROUNDS: usize = 10_000;
        let rounds = ((effort.least_us / warm) as usize).min(MOST_ROUNDS).max(effort.rounds).min(affordable);
        let time = |_| {
            let start = Instant::now();
            call().and_then(|()| stream.synchronize()).map(|()| start.elapsed().as_secs_f64() * 1e6)
        };
        return (0..rounds).map(time).collect::<Result<_>>().map(median);
    }
    let calls = (affordable / effort.rounds).clamp(1, effort.calls);
    // SAFETY: the caller's promise.
    let graph = unsafe { stream.capture(&mut || (0..calls).try_for_each(|_| call()))? };
    // SAFETY: `call` could run now, so what it addresses is valid, and timing waits for the last launch.
    let mut replay = || unsafe { graph.launch(stream) };
    // Not waited for, so that the first timed replay is queued behind it with no gap.
    replay()?;
    Ok(median(stream.time_each((affordable / calls).min(effort.rounds), &mut replay)?) / calls as f64)
}

fn median(mut times: Vec<f64>) -> f64 {
    times.sort_by(f64::total_cmp);
    times[times.len() / 2]
}
