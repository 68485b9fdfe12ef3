//! MIOpen's tensor ops: `c = op(alpha1 a, alpha2 b) + beta c`, filling, scaling, and copying between layouts and types.

#[cfg(feature = "generators")]
mod random;
#[cfg(feature = "reference")]
mod reference;

use oxidnn_core::gpu::{Kernel, SourceFile};
use oxidnn_core::plan::{Access, Call, Op, Operand, Problem, Scalars, Solver, Work};
use oxidnn_core::tensor::{DType, Fill, TensorDesc};
use oxidnn_core::{Result, dispatch, named_enum, require, source_file};
use oxidnn_cpu::math::clamp;

use crate::engines::map::{self, Launcher, Map, Pointwise, Port, Tile, require_broadcast, require_float};
use crate::registration::{Registered, Tensors};
use crate::{register, settings};

static SOURCE: SourceFile = source_file!("combine.cu", map::SOURCE);

named_enum! {
    /// The first six are in the order of MIOpenDriver's `-o`.
    pub enum Kind as "the tensor op" {
        /// c = value
        Set = "set",
        /// c = value c
        Scale = "scale",
        /// The sum.
        Add = "add",
        /// The product.
        Mul = "mul",
        /// The smaller, or NaN.
        Min = "min",
        /// The larger, or NaN.
        Max = "max",
        /// y = alpha x + beta y
        Transform = "transform",
        /// The difference.
        Sub = "sub",
        /// The quotient.
        Div = "div",
    }
}

impl Kind {
    /// The names of its first input and of its output.
    pub fn names(self) -> [&'static str; 2] {
        if self == Self::Transform { ["x", "y"] } else { ["a", "c"] }
    }
}

/// The problem.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct TensorOp {
    kind: Kind,
    /// Or x.
    a: Option<TensorDesc>,
    b: Option<TensorDesc>,
    /// Or y.
    c: TensorDesc,
}

/// Requires a type that a copy can carry through f32.
pub(crate) fn require_copyable(name: &str, desc: &TensorDesc) -> Result<()> {
    let fits = desc.dtype().is_common_float() || desc.dtype().size() == 1;
    require(fits, format_args!("the type of {name}"), "fp32, fp16, bf16, e4m3, e5m2, int8 or uint8", desc.dtype())
}

/// The shape that `a` and `b` broadcast to, if they do.
pub fn broadcast_shape(a: &TensorDesc, b: &TensorDesc) -> Vec<usize> {
    let [longer, shorter] = if a.rank() < b.rank() { [b, a] } else { [a, b] };
    let mut shape = longer.shape().to_vec();
    for (length, &other) in shape.iter_mut().rev().zip(shorter.shape().iter().rev()) {
        if *length == 1 {
            *length = other;
        }
    }
    shape
}

/// The values that a byte holds, if `dtype` is one.
fn byte_range(dtype: DType) -> Option<(f32, f32)> {
    [(DType::I8, (-128.0, 127.0)), (DType::U8, (0.0, 255.0))].into_iter().find(|row| row.0 == dtype).map(|row| row.1)
}

/// A tensor with data that suits its type.
pub(crate) fn operand(name: &'static str, desc: &TensorDesc, access: Access) -> Operand {
    let bytes = byte_range(desc.dtype()).map(|(low, high)| Fill::integers(low as i32, high as i32));
    Operand::new(name, desc, access).filled(bytes.unwrap_or(Fill::UNIT))
}

impl TensorOp {
    /// `a` and `b` broadcast to `c`. An op on two tensors that has no `a` takes `c` for it.
    pub fn new(kind: Kind, a: Option<&TensorDesc>, b: Option<&TensorDesc>, c: &TensorDesc) -> Result<Self> {
        let (fits, takes) = match kind {
            Kind::Set | Kind::Scale => (a.is_none() && b.is_none(), "none"),
            Kind::Transform => (a.is_some() && b.is_none(), "one"),
            _ => (b.is_some(), "a and b, or b alone"),
        };
        require(fits, format_args!("the inputs of {kind}"), takes, a.iter().chain(&b).count())?;
        let problem = Self { kind, a: a.copied(), b: b.copied(), c: *c };
        for Operand { name, desc, .. } in problem.operands() {
            require_broadcast(name, desc.shape(), c.shape())?;
            if b.is_some() { require_float(name, &desc) } else { require_copyable(name, &desc) }?;
        }
        Ok(problem)
    }

    /// alpha1, alpha2 and beta. Of the first one's three names, a problem has one.
    fn factors(scalars: &Scalars) -> [f32; 3] {
        let first = ["alpha1", "alpha", "value"].into_iter().find_map(|name| scalars.get(name));
        [first.unwrap_or(1.0), scalars.float_or("alpha2", 0.0), scalars.float_or("beta", 0.0)]
            .map(|factor| factor as f32)
    }
}

register!("tensor_op", TensorOp, random::random);

settings! {
    /// What selects a kernel, besides the tensors.
    pub struct Settings {
        /// What is computed. A transform has the tensors `x` and `y`, and the others `a`, `b` and `c`.
        pub kind: Kind,
    }
}

impl Registered for TensorOp {
    type Settings = Settings;

    fn build(settings: &Settings, tensors: &Tensors) -> Result<Self> {
        let [a, c] = settings.kind.names();
        let [a, b] = [a, "b"].map(|name| tensors.exactly(name));
        let c = match a.zip(b) {
            Some((a, b)) => tensors.or_packed(c, &a, &broadcast_shape(&a, &b))?,
            None => tensors.required(c)?,
        };
        Self::new(settings.kind, a.as_ref(), b.as_ref(), &c)
    }

    fn settings(&self) -> Settings {
        Settings { kind: self.kind }
    }
}

impl Op for TensorOp {
    const SOLVERS: &'static [Solver<Self>] =
        &[Solver::gpu(1001, "map_gpu", map::solve_gpu), Solver::cpu(1002, "map_cpu", map::solve_cpu)];
}

impl Problem for TensorOp {
    fn operands(&self) -> Vec<Operand> {
        let [a, c] = self.kind.names();
        let access = match self.a {
            Some(_) => Access::Blend,
            None if self.kind == Kind::Set => Access::Write,
            None => Access::Update,
        };
        let inputs = [(a, self.a), ("b", self.b)].map(|(name, desc)| Some(operand(name, &desc?, Access::Read)));
        inputs.into_iter().flatten().chain([operand(c, &self.c, access)]).collect()
    }

    fn scalars(&self) -> Scalars {
        match self.kind {
            Kind::Set | Kind::Scale => Scalars::default().with("value", 1.0),
            Kind::Transform => Scalars::default().with("alpha", 1.0).with("beta", 0.0),
            _ => Scalars::default().with("alpha1", 1.0).with("alpha2", 1.0).with("beta", 0.0),
        }
    }

    fn work(&self) -> Work {
        map::work(&self.operands(), self.c.len())
    }
}

impl Pointwise for TensorOp {
    type Values = [f32; 3];

    fn maps(&self) -> Vec<Map> {
        let [a, c] = self.kind.names();
        let absent = Port::default();
        let b = Port::optional("b", self.b.as_ref());
        let c = Port::new(c, &self.c);
        let inputs = match self.kind {
            Kind::Set => [absent; 3],
            Kind::Scale => [c, absent, absent],
            _ => [self.a.map_or(c, |desc| Port::new(a, &desc)), b, c.blending()],
        };
        vec![Map::new(self.c.shape(), &inputs, &[c])]
    }

    fn values(&self, call: &Call) -> Result<[f32; 3]> {
        Ok(Self::factors(call.scalars))
    }

    fn kernel(&self, _: usize, launcher: &Launcher) -> Kernel {
        kernel(self.kind, launcher)
    }

    fn compute(
        &self,
        _: usize,
        &[alpha1, alpha2, beta]: &[f32; 3],
        Tile { isa, values: [a, b, old, ..], .. }: &mut Tile,
    ) {
        dispatch!(*isa, |_simd| {
            let pairs = a.iter_mut().zip(b.iter()).map(|(c, b)| (alpha1 * *c, alpha2 * b, c));
            match self.kind {
                Kind::Set => a.fill(alpha1),
                Kind::Add => pairs.for_each(|(a, b, c)| *c = a + b),
                Kind::Mul => pairs.for_each(|(a, b, c)| *c = a * b),
                Kind::Sub => pairs.for_each(|(a, b, c)| *c = a - b),
                Kind::Div => pairs.for_each(|(a, b, c)| *c = a / b),
                Kind::Min => pairs.for_each(|(a, b, c)| *c = if (a < b) | a.is_nan() { a } else { b }),
                Kind::Max => pairs.for_each(|(a, b, c)| *c = if (a > b) | a.is_nan() { a } else { b }),
                _ if alpha1 == 1.0 => {}
                _ => pairs.for_each(|(a, _, c)| *c = a),
            }
            if beta != 0.0 {
                a.iter_mut().zip(old.iter()).for_each(|(c, old)| *c += beta * old);
            }
            if let Some((low, high)) = byte_range(self.c.dtype()) {
                a.iter_mut().for_each(|c| *c = if c.is_nan() { 0.0 } else { clamp(*c, low, high).round_ties_even() });
            }
        })
    }
}

/// The kernel for a map from a, b and the old c to c, whose values are alpha1, alpha2 and beta.
pub(crate) fn kernel(kind: Kind, launcher: &Launcher) -> Kernel {
    launcher.kernel::<[f32; 3]>(&SOURCE, "combine_elements").number("OPERATION", kind as usize)
}
