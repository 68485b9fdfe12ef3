//! An activation as an op of its own.

use fastrand::Rng;
use oxidnn_core::gpu::{Kernel, SourceFile};
use oxidnn_core::plan::{
    Access, Call, Case, Expected, Inputs, Leeway, Op, Operand, Oracle, Problem, Scalars, Solver, Work,
};
use oxidnn_core::tensor::{DType, Fill, TensorDesc};
use oxidnn_core::{Result, dispatch, source_file};

use super::{Function, Mode, PARAMETERS};
use crate::engines::map::random::{Habit, shape};
use crate::engines::map::{self, Launcher, Map, Pointwise, Tile, require_float, require_like};
use crate::random::{FLOATS, one_in, pick};
use crate::spelling::Line;

static SOURCE: SourceFile = source_file!("activate.cu", super::SOURCE, map::SOURCE);

/// `y = f(x)`, or `dx = dy f'(x)`. Without a result, it overwrites `x` or `dy`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Activate {
    pub(super) mode: Mode,
    pub(super) x: TensorDesc,
    pub(super) dy: Option<TensorDesc>,
    result: Option<TensorDesc>,
}

impl Activate {
    /// The gradient if there is a `dy`. All share a type and a shape.
    pub fn new(mode: Mode, x: &TensorDesc, dy: Option<&TensorDesc>, result: Option<&TensorDesc>) -> Result<Self> {
        require_float("x", x)?;
        let problem = Self { mode, x: *x, dy: dy.copied(), result: result.copied() };
        problem.operands().iter().try_for_each(|it| require_like(it.name, &it.desc, x.dtype(), x.shape()))?;
        Ok(problem)
    }
}

impl Op for Activate {
    const SOLVERS: &'static [Solver<Self>] = &[
        Solver::gpu(1001, "map_gpu", map::solve_gpu),
        Solver::cpu(1002, "map_cpu", map::solve_cpu),
        #[cfg(target_arch = "x86_64")]
        Solver::cpu(1003, "dense_avx2", super::dense::solve),
    ];
}

impl Problem for Activate {
    fn operands(&self) -> Vec<Operand> {
        let dy = self.dy.map(|dy| Operand::new("dy", &dy, Access::Read));
        let x = Operand::new("x", &self.x, Access::Read).filled(Fill::between(-4.0, 4.0));
        let mut operands: Vec<_> = dy.into_iter().chain([x]).collect();
        match &self.result {
            Some(result) => operands.push(Operand::new(if dy.is_some() { "dx" } else { "y" }, result, Access::Write)),
            None => operands[0].access = Access::Update,
        }
        operands
    }

    fn scalars(&self) -> Scalars {
        self.mode.declare(Scalars::default())
    }

    fn work(&self) -> Work {
        map::work(&self.operands(), self.x.len())
    }

    fn command(&self, scalars: &Scalars) -> String {
        let mut line = Line::new("activ", self.x.dtype());
        line.nchw(&self.x).flag("-m", self.mode as usize);
        for (flag, name) in ["-A", "-B", "-G"].into_iter().zip(PARAMETERS).take(self.mode.defaults().len()) {
            line.flag(flag, scalars.float(name));
        }
        for (tensor, desc) in ["out", "din"].into_iter().zip(self.dy.iter().chain(&self.result)) {
            line.placement(tensor, desc);
        }
        line.unless_default("--in_place", u8::from(self.result.is_none()), 0);
        line.flag("-F", 1 + u8::from(self.dy.is_some())).finish()
    }

    /// At an infinity, some slopes take their limit, where the plain formula gives NaN.
    fn leeway(&self, input: &str) -> Leeway {
        if input == "x" && self.dy.is_some() { Leeway::Infinities } else { Leeway::None }
    }

    fn reference<'a>(&'a self, inputs: &'a Inputs) -> Oracle<'a> {
        let function = self.mode.with(&inputs.scalars);
        let x = inputs.tensor("x");
        let dy = inputs.get("dy");
        Box::new(move |_, at| match (Expected::exactly(x.at(at)), dy) {
            (x, Some(dy)) => function.expect_gradient(x, Expected::exactly(dy.at(at))),
            (x, None) => function.expect(x),
        })
    }
}

impl Pointwise for Activate {
    type Values = [f32; 3];

    fn maps(&self) -> Vec<Map> {
        vec![Map::over(self.x.shape(), &self.operands())]
    }

    fn values(&self, call: &Call) -> Result<[f32; 3]> {
        Ok(self.mode.with(call.scalars).parameters)
    }

    fn kernel(&self, _: usize, launcher: &Launcher) -> Kernel {
        launcher.kernel::<Self::Values>(&SOURCE, "activate_elements").number("ACTIVATION", self.mode as usize)
    }

    fn compute(&self, _: usize, &parameters: &[f32; 3], Tile { isa, values: [first, x, ..], .. }: &mut Tile) {
        let function = Function { mode: self.mode, parameters };
        match self.dy {
            Some(_) => function.apply_gradient(x, first),
            None => dispatch!(*isa, |_simd| function.apply(first)),
        }
    }
}

/// Gives a case's activation parameters other values.
pub fn vary_parameters(rng: &mut Rng, case: &mut Case) {
    for (name, values) in PARAMETERS.into_iter().zip([[0.5, -0.25], [1.5, 0.75], [2.0, -0.5]]) {
        // The mode may not take this one.
        let _ = case.scalars.set(name, pick(rng, &values));
    }
}

/// Draws a random problem.
pub fn random(rng: &mut Rng) -> Result<Case> {
    let shape = shape(rng, 0);
    let dtype = pick(rng, &FLOATS);
    let habit = Habit::new(rng);
    let backward = rng.bool();
    let in_place = one_in(rng, 4);
    let x = habit.tensor(rng, dtype, &shape, backward || !in_place)?;
    let dy = backward.then(|| habit.tensor(rng, dtype, &shape, !in_place)).transpose()?;
    let result = (!in_place).then(|| habit.tensor(rng, dtype, &shape, false)).transpose()?;
    let mut case = Case::new(Activate::new(pick(rng, Mode::ALL), &x, dy.as_ref(), result.as_ref())?);
    vary_parameters(rng, &mut case);
    Ok(case)
}

/// Maps with 64-bit offsets.
pub fn huge_cases() -> Result<Vec<Case>> {
    let far_apart = TensorDesc::strided(DType::F16, &[2, 1000], &[(1 << 31) + 8, 1])?;
    let packed = TensorDesc::new(DType::F16, far_apart.shape())?;
    let case = |(x, y)| Activate::new(Mode::Sigmoid, x, None, Some(y)).map(Case::new);
    [(&far_apart, &packed), (&packed, &far_apart)].into_iter().map(case).collect()
}

#[test]
fn every_cpu_solution_matches_the_reference() {
    oxidnn_check::check_every_cpu_solution(random, 300);
}
