//! An activation as an op of its own.

#[cfg(target_arch = "x86_64")]
mod dense;

use oxidnn_core::plan::Solver;

use crate::engines::formula::prelude::*;

register!("activation", Elementwise<Activate>, random);

settings! {
    /// `y = f(x)`, or `dx = dy f'(x)`.
    pub struct Activate {
        /// What is computed.
        pub pass: Direction,
        /// The function.
        pub mode: Mode,
        /// Whether the result overwrites `x`, or going backward `dy`.
        #[serde(default)]
        pub in_place: bool,
    }
}

impl Formula for Activate {
    const KERNEL: (&SourceFile, &str) =
        (&source_file!("activate.cu", activation::SOURCE, map::SOURCE), "activate_elements");

    const SOLVERS: &[Solver<Elementwise<Self>>] = &[
        Solver::gpu(1001, "map_gpu", map::solve_gpu),
        Solver::cpu(1002, "map_cpu", map::solve_cpu),
        #[cfg(target_arch = "x86_64")]
        Solver::cpu(1003, "dense_avx2", dense::solve),
    ];

    fn signature(&self, tensors: &Tensors) -> Result<Signature> {
        let x = Slice::required(tensors, "x")?;
        let (inputs, result) = match self.pass {
            Direction::Forward => (vec![x], "y"),
            Direction::Backward => (vec![x.alike(tensors, "dy")?, x], "dx"),
        };
        let result = if self.in_place { inputs[0] } else { x.alike(tensors, result)? };
        Ok(Signature::new(self.mode, &inputs, &[result]))
    }

    fn compute(&self, function: Function, Tile { isa, values: [first, x, ..], .. }: &mut Tile) {
        match self.pass {
            Direction::Forward => dispatch!(*isa, |_simd| function.apply(first)),
            Direction::Backward => function.apply_gradient(x, first),
        }
    }

    #[cfg(feature = "reference")]
    fn reference(&self, function: Function, inputs: &[f64], _: usize) -> Expected {
        let input = |index: usize| Expected::exactly(inputs[index]);
        match self.pass {
            Direction::Forward => function.expect(input(0)),
            Direction::Backward => function.expect_gradient(input(1), input(0)),
        }
    }
}

#[cfg(feature = "generators")]
fn random(rng: &mut Rng) -> Result<Case> {
    let in_place = crate::random::one_in(rng, 4);
    let settings = Activate { pass: pick(rng, Direction::ALL), mode: pick(rng, Mode::ALL), in_place };
    random_case(&settings, &map::random::shape(rng, 0), rng)
}

/// Maps with 64-bit offsets.
#[cfg(feature = "generators")]
pub fn huge_cases() -> Result<Vec<Case>> {
    use oxidnn_core::tensor::{DType, TensorDesc};

    use crate::registration::Registered;

    let far_apart = TensorDesc::strided(DType::F16, &[2, 1000], &[(1 << 31) + 8, 1])?;
    let packed = TensorDesc::new(DType::F16, far_apart.shape())?;
    let settings = Activate { pass: Direction::Forward, mode: Mode::Sigmoid, in_place: false };
    let case = |(x, y)| Elementwise::build(&settings, &Tensors::from_iter([("x", x), ("y", y)])).map(Case::new);
    [(far_apart, packed), (packed, far_apart)].into_iter().map(case).collect()
}
