//! The inner loops, which bring each lane of a chunk together with its feature's coefficients and sums.
//!
//! A feature has `span` neighbouring lanes. Long runs take their feature's coefficients as scalars, and keep their sums
//! in registers. Short ones would not fill vectors, so there every lane has coefficients and sums of its own.

/// From this span on, a feature's lanes are taken as a run.
pub const LONG_RUN: usize = 32;
/// The partial sums of one run.
const ACCUMULATORS: usize = 16;

/// With t = x unit - centre, the activation takes gain t + shift, and dx = unit (gain gradient + slope t + intercept).
#[derive(Clone, Copy, Default)]
pub struct Feature {
    /// A power of two that keeps the others within the range of f32: 1 for all but extreme deviations. The loops over
    /// the lanes leave it out, and [`Coefficients::rescale`] applies it.
    pub unit: f32,
    pub centre: f32,
    pub gain: f32,
    pub shift: f32,
    pub slope: f32,
    pub intercept: f32,
    /// The mean less the centre.
    pub mean_offset: f64,
    pub inv_std: f64,
}

/// Some features, and scratch memory for what their lanes need.
pub struct Coefficients<'a> {
    features: &'a [Feature],
    span: usize,
    centre: &'a [f32],
    gain: &'a [f32],
    shift: &'a [f32],
    /// The two sums, or the slope and the intercept.
    first: &'a mut [f32],
    second: &'a mut [f32],
}

/// Gives each lane its feature's value. The pattern repeats.
#[inline(always)]
fn broadcast(lanes: &mut [f32], span: usize, features: &[Feature], value: impl Fn(&Feature) -> f32) {
    for period in lanes.chunks_mut(span * features.len()) {
        match span {
            1 => period.iter_mut().zip(features).for_each(|(lane, feature)| *lane = value(feature)),
            _ => period.chunks_mut(span).zip(features).for_each(|(lanes, feature)| lanes.fill(value(feature))),
        }
    }
}

/// Adds each lane to its feature's total, and clears it.
#[inline(always)]
fn collect(lanes: &mut [f32], span: usize, totals: &mut [f64]) {
    for period in lanes.chunks(span * totals.len()) {
        match span {
            1 => period.iter().zip(&mut *totals).for_each(|(&lane, total)| *total += f64::from(lane)),
            _ => period.chunks(span).zip(&mut *totals).for_each(|(lanes, total)| {
                *total += f64::from(lanes.iter().sum::<f32>());
            }),
        }
    }
    lanes.fill(0.0);
}

/// Adds a weight, which is t unless the sums are `WEIGHTED`, and its product with t.
#[inline(always)]
fn add<const WEIGHTED: bool>(first: &mut f32, second: &mut f32, t: f32, weight: f32) {
    let weight = if WEIGHTED { weight } else { t };
    *first += weight;
    *second += weight * t;
}

impl<'a> Coefficients<'a> {
    /// Each of `scratch` is as long as a chunk. If `sums`, they start at zero.
    #[inline(always)]
    pub fn new(features: &'a [Feature], span: usize, sums: bool, scratch: [&'a mut [f32]; 5]) -> Self {
        let [centre, gain, shift, mut first, mut second] = scratch;
        if span >= LONG_RUN {
            first = &mut first[..ACCUMULATORS * features.len()];
            second = &mut second[..ACCUMULATORS * features.len()];
        } else {
            broadcast(centre, span, features, |it| it.centre);
            broadcast(gain, span, features, |it| it.gain);
            broadcast(shift, span, features, |it| it.shift);
        }
        if sums {
            first.fill(0.0);
            second.fill(0.0);
        } else if span < LONG_RUN {
            broadcast(first, span, features, |it| it.slope);
            broadcast(second, span, features, |it| it.intercept);
        }
        Self { features, span, centre, gain, shift, first, second }
    }

    /// The terms that one chunk adds to a sum.
    pub fn chain(&self) -> usize {
        if self.span >= LONG_RUN { self.span.div_ceil(ACCUMULATORS) } else { 1 }
    }

    /// Adds to the sums; see [`add`].
    #[inline(always)]
    pub fn accumulate<const WEIGHTED: bool>(&mut self, x: &[f32], weights: &[f32]) {
        if self.span < LONG_RUN {
            let sums = self.first.iter_mut().zip(&mut *self.second);
            for ((first, second), ((x, centre), &weight)) in sums.zip(x.iter().zip(self.centre).zip(weights)) {
                add::<WEIGHTED>(first, second, x - centre, weight);
            }
            return;
        }
        let kept =
            self.first.as_chunks_mut::<ACCUMULATORS>().0.iter_mut().zip(self.second.as_chunks_mut::<ACCUMULATORS>().0);
        let runs = x.chunks(self.span).zip(weights.chunks(self.span));
        for ((kept, (x, weights)), &Feature { centre, .. }) in kept.zip(runs).zip(self.features) {
            let mut first = *kept.0;
            let mut second = *kept.1;
            let (x, last_x) = x.as_chunks::<ACCUMULATORS>();
            let (weights, last_weights) = weights.as_chunks::<ACCUMULATORS>();
            for (x, weights) in x.iter().zip(weights) {
                for lane in 0..ACCUMULATORS {
                    add::<WEIGHTED>(&mut first[lane], &mut second[lane], x[lane] - centre, weights[lane]);
                }
            }
            *kept.0 = first;
            *kept.1 = second;
            for ((first, second), (x, &weight)) in kept.0.iter_mut().zip(kept.1).zip(last_x.iter().zip(last_weights)) {
                add::<WEIGHTED>(first, second, x - centre, weight);
            }
        }
    }

    /// Moves the sums into `totals`: each feature's first, then each one's second.
    #[inline(always)]
    pub fn collect(&mut self, totals: &mut [f64]) {
        let (first, second) = totals.split_at_mut(self.features.len());
        let span = if self.span >= LONG_RUN { ACCUMULATORS } else { self.span };
        collect(self.first, span, first);
        collect(self.second, span, second);
    }

    /// Adds to `totals`, which are as in [`collect`](Self::collect), the sums of t and of its square, in f64 throughout.
    #[cold]
    pub fn measure_in_f64(&self, x: &[f32], totals: &mut [f64]) {
        let count = self.features.len();
        for (run, index) in x.chunks(self.span).zip((0..count).cycle()) {
            for &x in run {
                let t = f64::from(x) - f64::from(self.features[index].centre);
                totals[index] += t;
                totals[count + index] += t * t;
            }
        }
    }

    /// Multiplies each lane by its feature's unit.
    #[cold]
    pub fn rescale(&self, lanes: &mut [f32]) {
        for (run, feature) in lanes.chunks_mut(self.span).zip(self.features.iter().cycle()) {
            run.iter_mut().for_each(|lane| *lane *= feature.unit);
        }
    }

    /// Computes the activation's argument: the normalised x, scaled and shifted.
    #[inline(always)]
    pub fn normalise(&self, to: &mut [f32], x: &[f32]) {
        if self.span < LONG_RUN {
            let lanes = self.centre.iter().zip(self.gain).zip(self.shift);
            for ((to, x), ((centre, gain), shift)) in to.iter_mut().zip(x).zip(lanes) {
                *to = gain * (x - centre) + shift;
            }
            return;
        }
        let runs = to.chunks_mut(self.span).zip(x.chunks(self.span));
        for ((to, x), &Feature { centre, gain, shift, .. }) in runs.zip(self.features) {
            to.iter_mut().zip(x).for_each(|(to, x)| *to = gain * (x - centre) + shift);
        }
    }

    /// Computes dx. With `FROZEN` statistics it does not depend on x.
    #[inline(always)]
    pub fn differentiate<const FROZEN: bool>(&self, to: &mut [f32], x: &[f32], gradient: &[f32]) {
        let dx = |gradient: f32, t: f32, [gain, slope, intercept]: [f32; 3]| match FROZEN {
            true => gain * gradient,
            false => gain * gradient + (slope * t + intercept),
        };
        if self.span < LONG_RUN {
            let lanes = self.centre.iter().zip(self.gain).zip(self.first.iter().zip(&*self.second));
            for (((to, x), &gradient), ((centre, &gain), (&slope, &intercept))) in
                to.iter_mut().zip(x).zip(gradient).zip(lanes)
            {
                *to = dx(gradient, x - centre, [gain, slope, intercept]);
            }
            return;
        }
        let runs = to.chunks_mut(self.span).zip(x.chunks(self.span)).zip(gradient.chunks(self.span));
        for (((to, x), gradient), &Feature { centre, gain, slope, intercept, .. }) in runs.zip(self.features) {
            for ((to, x), &gradient) in to.iter_mut().zip(x).zip(gradient) {
                *to = dx(gradient, x - centre, [gain, slope, intercept]);
            }
        }
    }
}
