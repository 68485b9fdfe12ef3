//! A copy between any strides that rounds each value to one of MIOpen's cast types, as a step of another op.

use oxidnn_core::device::Target;
use oxidnn_core::gpu::{Kernel, SourceFile};
use oxidnn_core::plan::{Access, Call, Op, Operand, Problem, Solutions, Solver, Work};
use oxidnn_core::tensor::{DType, TensorDesc};
use oxidnn_core::{Result, dispatch, named_enum, source_file};

use super::map::{self, Launcher, Map, Pointwise, Port, Tile};

static SOURCE: SourceFile = source_file!("cast.cu", map::SOURCE);

named_enum! {
    /// A type to which values are rounded before they are multiplied, with ties to even.
    pub enum Cast as "the cast type" {
        /// This changes no value.
        F32 = "fp32",
        /// IEEE half precision.
        F16 = "fp16",
        /// bfloat16.
        BF16 = "bf16",
        /// MIOpen's `miopenFloat8`: the FNUZ kind of e4m3.
        Fp8 = "fp8",
        /// MIOpen's `miopenBFloat8`: the FNUZ kind of e5m2.
        Bf8 = "bf8",
    }
}

/// An 8-bit float without infinities. Rounding to it saturates, and makes NaN of an infinity.
#[derive(Clone, Copy)]
struct Fnuz {
    fraction_bits: i32,
    /// That of the smallest normal value.
    least_exponent: i32,
    largest: f32,
}

const FP8: Fnuz = Fnuz { fraction_bits: 3, least_exponent: -7, largest: 240.0 };
const BF8: Fnuz = Fnuz { fraction_bits: 2, least_exponent: -15, largest: 57344.0 };

impl Fnuz {
    /// Adding a power of two whose last bit is worth one step rounds to whole steps.
    #[inline(always)]
    #[expect(clippy::eq_op, reason = "the difference is NaN unless x is finite")]
    fn round(self, x: f32) -> f32 {
        let magnitude = x.abs().min(self.largest);
        let exponent = ((magnitude.to_bits() >> 23) as i32).max(127 + self.least_exponent);
        let rounder = f32::from_bits(((exponent + 23 - self.fraction_bits) as u32) << 23);
        (magnitude + rounder - rounder).copysign(x) + (x - x)
    }

    fn exact(self, x: f64) -> f64 {
        let step = (x.abs().log2().floor().max(self.least_exponent.into()) - f64::from(self.fraction_bits)).exp2();
        let largest = f64::from(self.largest);
        if x.is_finite() { ((x / step).round_ties_even() * step).clamp(-largest, largest) } else { f64::NAN }
    }
}

impl Cast {
    /// The definition.
    pub fn exact(self, x: f64) -> f64 {
        match self {
            Self::F32 => x,
            Self::F16 => DType::F16.round(x),
            Self::BF16 => DType::BF16.round(x),
            Self::Fp8 => FP8.exact(x),
            Self::Bf8 => BF8.exact(x),
        }
    }
}

/// Copies the tensor `from` to the tensor `to`, which has its shape. Their values must fit in f32.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct CastCopy {
    /// What it reads.
    pub from: TensorDesc,
    /// What it writes.
    pub to: TensorDesc,
    /// What it rounds to.
    pub cast: Cast,
}

impl CastCopy {
    /// Its solutions.
    pub fn solve(&self, target: &Target) -> Solutions {
        map::solve(self, target)
    }
}

impl Op for CastCopy {
    const SOLVERS: &'static [Solver<Self>] =
        &[Solver::gpu(1001, "map_gpu", map::solve_gpu), Solver::cpu(1002, "map_cpu", map::solve_cpu)];
}

impl Problem for CastCopy {
    fn operands(&self) -> Vec<Operand> {
        vec![Operand::new("from", &self.from, Access::Read), Operand::new("to", &self.to, Access::Write)]
    }

    fn work(&self) -> Work {
        map::work(&self.operands(), self.to.len())
    }
}

#[cfg(feature = "reference")]
impl oxidnn_core::plan::HasReference for CastCopy {
    fn reference<'a>(&'a self, inputs: &'a oxidnn_core::plan::Inputs) -> oxidnn_core::plan::Oracle<'a> {
        Box::new(|_, at| oxidnn_core::plan::Expected::exactly(self.cast.exact(inputs.tensor("from").at(at))))
    }
}

impl Pointwise for CastCopy {
    type Values = ();

    fn maps(&self) -> Vec<Map> {
        vec![Map::new(self.to.shape(), &[Port::new("from", &self.from)], &[Port::new("to", &self.to)])]
    }

    fn values(&self, _: &Call) -> Result<()> {
        Ok(())
    }

    fn kernel(&self, _: usize, launcher: &Launcher) -> Kernel {
        launcher.kernel::<()>(&SOURCE, "cast_elements").text("CAST", self.cast.name())
    }

    fn compute(&self, _: usize, (): &(), Tile { isa, values: [values, ..], .. }: &mut Tile) {
        dispatch!(*isa, |_simd| match self.cast {
            Cast::F32 => {}
            Cast::Fp8 => values.iter_mut().for_each(|value| *value = FP8.round(*value)),
            Cast::Bf8 => values.iter_mut().for_each(|value| *value = BF8.round(*value)),
            cast => values.iter_mut().for_each(|value| *value = cast.exact(f64::from(*value)) as f32),
        })
    }
}

#[test]
fn the_fnuz_types_round_to_even_and_saturate() {
    let tiny = |exponent: i32| 2f32.powi(exponent);
    let fp8 =
        [(1.0625, 1.0), (1.1875, 1.25), (-17.0, -16.0), (1e9, 240.0), (tiny(-11), 0.0), (3.0 * tiny(-11), tiny(-9))];
    let bf8 = [(1.125, 1.0), (1.375, 1.5), (-65504.0, -57344.0), (tiny(-17), tiny(-17)), (tiny(-18), 0.0), (0.0, 0.0)];
    for (format, pairs) in [(FP8, fp8), (BF8, bf8)] {
        for (x, expected) in pairs {
            assert_eq!((format.round(x), format.exact(x.into())), (expected, expected.into()), "{x}");
        }
        assert!(format.round(f32::INFINITY).is_nan() && format.exact(f64::INFINITY).is_nan());
        for x in (0..0x7f80u32).map(|bits| f32::from_bits(bits << 16)) {
            assert_eq!(f64::from(format.round(-x)), format.exact((-x).into()), "{x}");
        }
    }
}
