//! Gated linear units: `y = a gate(b)`, where a and b are the first and the second half of x along one axis.

use fastrand::Rng;
use oxidnn_core::gpu::{Kernel, SourceFile};
use oxidnn_core::plan::{
    Access, Call, Case, Expected, Inputs, Leeway, Op, Operand, Oracle, Problem, Scalars, Solver, Work,
};
use oxidnn_core::tensor::{Dims, Fill, MAX_RANK, TensorDesc};
use oxidnn_core::{Result, dispatch, require, source_file};

use crate::engines::map::random::{Habit, shape};
use crate::engines::map::{self, Launcher, Map, Pointwise, Port, Tile, require_float, require_like};
use crate::pointwise::activation::{self, Function, Mode};
use crate::random::{FLOATS, pick};
use crate::spelling::Line;

static SOURCE: SourceFile = source_file!("gate.cu", activation::SOURCE, map::SOURCE);

/// The problem.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Glu {
    gate: Mode,
    axis: usize,
    x: TensorDesc,
    /// Or dy.
    y: TensorDesc,
    dx: Option<TensorDesc>,
}

impl Glu {
    /// The shape of y.
    pub fn output_shape(x: &TensorDesc, axis: usize) -> Result<Vec<usize>> {
        require(axis < x.rank(), "the axis to split", format_args!("below the rank, {}", x.rank()), axis)?;
        let mut shape = x.shape().to_vec();
        require(shape[axis].is_multiple_of(2), format_args!("the length of axis {axis}"), "even", shape[axis])?;
        shape[axis] /= 2;
        Ok(shape)
    }

    /// The gradient if there is a `dx`, and then `y` is dy.
    pub fn new(gate: Mode, axis: usize, x: &TensorDesc, y: &TensorDesc, dx: Option<&TensorDesc>) -> Result<Self> {
        require_float("x", x)?;
        require_like(if dx.is_some() { "dy" } else { "y" }, y, x.dtype(), &Self::output_shape(x, axis)?)?;
        dx.iter().try_for_each(|dx| require_like("dx", dx, x.dtype(), x.shape()))?;
        Ok(Self { gate, axis, x: *x, y: *y, dx: dx.copied() })
    }
}

impl Op for Glu {
    const SOLVERS: &'static [Solver<Self>] =
        &[Solver::gpu(1001, "map_gpu", map::solve_gpu), Solver::cpu(1002, "map_cpu", map::solve_cpu)];
}

impl Problem for Glu {
    fn operands(&self) -> Vec<Operand> {
        let x = Operand::new("x", &self.x, Access::Read).filled(Fill::between(-4.0, 4.0));
        match &self.dx {
            Some(dx) => vec![x, Operand::new("dy", &self.y, Access::Read), Operand::new("dx", dx, Access::Write)],
            None => vec![x, Operand::new("y", &self.y, Access::Write)],
        }
    }

    fn scalars(&self) -> Scalars {
        self.gate.declare(Scalars::default())
    }

    fn work(&self) -> Work {
        map::work(&self.operands(), self.x.len())
    }

    fn command(&self, scalars: &Scalars) -> String {
        let mut line = Line::new("glu", self.x.dtype());
        line.flag("-D", Dims(self.x.shape())).flag("-R", self.axis).unless_default("--gate", self.gate, Mode::Sigmoid);
        line.scalars(scalars, &self.scalars()).placement("in", &self.x).placement("out", &self.y);
        if let Some(dx) = &self.dx {
            line.placement("din", dx);
        }
        line.flag("-F", 1 + u8::from(self.dx.is_some())).finish()
    }

    /// As for the gate's own gradient.
    fn leeway(&self, input: &str) -> Leeway {
        if input == "x" && self.dx.is_some() { Leeway::Infinities } else { Leeway::None }
    }

    fn reference<'a>(&'a self, inputs: &'a Inputs) -> Oracle<'a> {
        let gate = self.gate.with(&inputs.scalars);
        let x = inputs.tensor("x");
        let dy = inputs.get("dy");
        let half = self.y.shape()[self.axis];
        let times = |factor: f64, Expected { value, slack }| Expected {
            value: factor * value,
            slack: factor.abs() * (slack + Expected::ROUNDOFF * value.abs()),
        };
        Box::new(move |_, given| {
            let mut at = [0; MAX_RANK];
            at[..given.len()].copy_from_slice(given);
            at[self.axis] %= half;
            let first = self.x.offset(&at);
            let a = x.get(first);
            let b = Expected::exactly(x.get(first + half * self.x.strides()[self.axis]));
            match dy.map(|dy| dy.at(&at)) {
                None => times(a, gate.expect(b)),
                Some(dy) if given[self.axis] < half => times(dy, gate.expect(b)),
                Some(dy) => gate.expect_gradient(b, times(a, Expected::exactly(dy))),
            }
        })
    }
}

impl Pointwise for Glu {
    type Values = [f32; 3];

    fn maps(&self) -> Vec<Map> {
        let halves = |name, desc: &TensorDesc| {
            let first = Port::new(name, desc);
            [first, first.skip(self.y.shape()[self.axis] * desc.strides()[self.axis])]
        };
        let [a, b] = halves("x", &self.x);
        vec![match &self.dx {
            Some(dx) => Map::new(self.y.shape(), &[a, b, Port::new("dy", &self.y)], &halves("dx", dx)),
            None => Map::new(self.y.shape(), &[a, b], &[Port::new("y", &self.y)]),
        }]
    }

    fn values(&self, call: &Call) -> Result<[f32; 3]> {
        Ok(self.gate.with(call.scalars).parameters)
    }

    fn kernel(&self, _: usize, launcher: &Launcher) -> Kernel {
        launcher.kernel::<Self::Values>(&SOURCE, "gate_elements").number("ACTIVATION", self.gate as usize)
    }

    fn compute(&self, _: usize, &parameters: &[f32; 3], Tile { isa, values: [a, b, dy, spare, ..], .. }: &mut Tile) {
        let gate = Function { mode: self.gate, parameters };
        dispatch!(*isa, |_simd| {
            if self.dx.is_some() {
                // The forward formula then gives da, once dy has taken the place of a.
                for ((a, db), &dy) in a.iter_mut().zip(spare.iter_mut()).zip(dy.iter()) {
                    (*a, *db) = (dy, dy * *a);
                }
                gate.apply_gradient(b, spare);
            }
            gate.apply(b);
            a.iter_mut().zip(b.iter()).for_each(|(a, b)| *a *= b);
        });
        if self.dx.is_some() {
            b.copy_from_slice(spare);
        }
    }
}

/// Draws a random problem.
pub fn random(rng: &mut Rng) -> Result<Case> {
    let half = shape(rng, 1);
    let dtype = pick(rng, &FLOATS);
    let habit = Habit::new(rng);
    let backward = rng.bool();
    let axis = rng.usize(..half.len());
    let mut whole = half.clone();
    whole[axis] *= 2;
    let x = habit.tensor(rng, dtype, &whole, true)?;
    let y = habit.tensor(rng, dtype, &half, backward)?;
    let dx = backward.then(|| habit.tensor(rng, dtype, &whole, false)).transpose()?;
    let gate = pick(rng, &[Mode::Sigmoid, Mode::Sigmoid, Mode::Silu, Mode::Gelu, Mode::LeakyRelu]);
    let mut case = Case::new(Glu::new(gate, axis, &x, &y, dx.as_ref())?);
    activation::vary_parameters(rng, &mut case);
    Ok(case)
}

#[test]
fn every_cpu_solution_matches_the_reference() {
    oxidnn_check::check_every_cpu_solution(random, 150);
}
