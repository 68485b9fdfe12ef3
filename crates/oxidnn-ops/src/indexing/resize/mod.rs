//! Nearest and linear resizing of one to three spatial axes, and its gradient, by PyTorch's conventions.

use oxidnn_core::tensor::{PerAxis, TensorDesc};
use oxidnn_core::{Result, named_enum, require};

use crate::engines::resample::{AxisMap, Resample, Resampling, Rule};
use crate::registration::Direction;
use crate::{register, settings};

register!("resize", Resize, random);

/// The problem.
pub type Resize = Resample<Settings>;

/// Up to this length, f32 holds the centre of every element, and the numerator and the denominator of every weight.
const LONGEST: usize = 1 << 23;

named_enum! {
    /// How the output `o` of an axis finds its inputs. `scale` is the input's length over the output's.
    #[non_exhaustive]
    pub enum ResizeMode as "the resizing mode" {
        /// The input `floor(o scale)`. This is PyTorch's `nearest`.
        Nearest = "nearest",
        /// The input `floor((o + 0.5) scale)`. This is PyTorch's `nearest-exact`.
        NearestExact = "nearest_exact",
        /// The two inputs around `(o + 0.5) scale - 0.5`, blended. This is PyTorch's `linear`, `bilinear` or `trilinear`.
        Linear = "linear",
        /// The same with `align_corners`: the first and the last output fall on the first and the last input.
        LinearAlignCorners = "linear_align_corners",
    }
}

settings! {
    /// What selects a kernel, besides the tensors.
    pub struct Settings {
        /// What is computed.
        pub pass: Direction,
        /// How an output finds its inputs.
        pub mode: ResizeMode,
        /// The output's length: one for all spatial axes, or one for each.
        pub size: Vec<usize>,
    }
}

impl Settings {
    /// The forward pass to `size`, for an `x` of this rank.
    pub fn new(rank: usize, size: &PerAxis, mode: ResizeMode) -> Result<Self> {
        require((3..=5).contains(&rank), "the rank of x", "3, 4 or 5: a batch, channels and spatial axes", rank)?;
        let size = (0..rank - 2).map(|axis| size.on(axis, rank - 2, "the output's size")).collect::<Result<_>>()?;
        Ok(Self { pass: Direction::Forward, mode, size })
    }
}

impl Resampling for Settings {
    fn pass(&self) -> Direction {
        self.pass
    }

    fn maps(&self, x: &TensorDesc) -> Result<Vec<AxisMap>> {
        let Self { size, .. } = Self::new(x.rank(), &self.size[..].into(), self.mode)?;
        let rule = match self.mode {
            ResizeMode::Nearest => Rule::Nearest,
            ResizeMode::NearestExact => Rule::NearestExact,
            ResizeMode::Linear => Rule::Linear,
            ResizeMode::LinearAlignCorners => Rule::LinearAlignCorners,
        };
        let map = |(&input, output)| {
            for (name, length) in [("each spatial length of x", input), ("each length of the output's size", output)] {
                require((1..=LONGEST).contains(&length), name, "from 1 to 2^23", length)?;
            }
            Ok(AxisMap { rule, input, output, before: 0 })
        };
        x.shape()[2..].iter().zip(size).map(map).collect()
    }

    #[cfg(feature = "reference")]
    fn reference(&self, axis: usize, length: usize, at: usize) -> Vec<(usize, f64)> {
        let output = self.size[axis % self.size.len()];
        // PyTorch chooses the nearest input in f32.
        let nearest = |centre: f32| vec![(((centre * (length as f32 / output as f32)) as usize).min(length - 1), 1.0)];
        // Each position has one rounding, so it is a whole number wherever the exact one is.
        let position = match self.mode {
            ResizeMode::Nearest => return nearest(at as f32),
            ResizeMode::NearestExact => return nearest(at as f32 + 0.5),
            ResizeMode::Linear => ((at as f64 + 0.5) * length as f64 - 0.5 * output as f64) / output as f64,
            ResizeMode::LinearAlignCorners => (at * (length - 1)) as f64 / (output - 1).max(1) as f64,
        };
        let position = position.clamp(0.0, (length - 1) as f64);
        let taps = [(position as usize, 1.0 - position.fract()), (position as usize + 1, position.fract())];
        taps.into_iter().filter(|&(_, weight)| weight > 0.0).collect()
    }
}

#[cfg(feature = "generators")]
fn random(rng: &mut fastrand::Rng) -> Result<oxidnn_core::plan::Case> {
    use crate::random::pick;

    let axes = pick(rng, &[1, 2, 2, 2, 3]);
    let longest = [400, 26, 7][axes - 1];
    let mut shape = vec![pick(rng, &[1, 1, 2, 3]), pick(rng, &[1, 3, 8, 8, 12, 72])];
    let mut size = Vec::new();
    for _ in 0..axes {
        let [any_input, any_output] = [(); 2].map(|()| rng.usize(1..=longest));
        let input = pick(rng, &[1, 4, 8, any_input, any_input]);
        shape.push(input);
        size.push(pick(rng, &[1, 8, input, 2 * input, input.div_ceil(2), any_output, any_output]));
    }
    let settings = Settings { pass: pick(rng, Direction::ALL), mode: pick(rng, ResizeMode::ALL), size };
    crate::engines::resample::random_case(&settings, &shape, rng)
}
