//! NaN, infinities and subnormal numbers, planted in an input.

use std::fmt;

use oxidnn_core::Result;
use oxidnn_core::device::Stream;
use oxidnn_core::plan::{Case, NanPolicy, Operand, Plan};
use oxidnn_core::tensor::{DType, HostView, Walk};

use crate::answers::{NanTolerance, STRICT};
use crate::{Answers, Reference, Trial};

/// How many elements become NaN or infinite. They are few, so that most results stay finite and show whether a NaN has spread too far.
const PLANTED: usize = 2;

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Nan,
    Infinite,
    Subnormal,
}

/// One kind of value in one input.
#[derive(Clone, Copy)]
pub struct Special {
    kind: Kind,
    input: Operand,
    seed: u64,
}

impl Special {
    /// Places each kind in an input that `seed` chooses.
    pub fn for_case(case: &Case, seed: u64) -> Vec<Self> {
        let mut inputs = case.problem.operands();
        let mut rng = fastrand::Rng::with_seed(seed);
        inputs.retain(|it| it.is_read(&case.scalars) && it.desc.dtype().is_float() && !it.desc.is_empty());
        let place = |kind| Some(Self { kind, input: *rng.choice(&inputs)?, seed: rng.u64(..) });
        [Kind::Nan, Kind::Infinite, Kind::Subnormal].into_iter().filter_map(place).collect()
    }

    /// Whether `plan` can be held to the reference here. A method that mixes neighbouring inputs, as Winograd's does, may
    /// spread a NaN or an infinity further.
    pub fn suits(&self, plan: &Plan) -> bool {
        self.kind == Kind::Subnormal || plan.candidate().solution().method_error() == 0.0
    }

    /// The right results, with the tolerance that the problem has for this input.
    pub fn answers(&self, case: &Case, stream: &Stream) -> Result<Answers> {
        let tolerates: NanTolerance = match (self.kind, case.problem.nan_policy(self.input.name)) {
            (Kind::Infinite, NanPolicy::Infinities | NanPolicy::Padding) => {
                |got, right| got.is_nan() || right.is_nan() || (got.is_infinite() && right.is_infinite())
            }
            (Kind::Nan, NanPolicy::Padding) => |got, _| got.is_nan(),
            _ => STRICT,
        };
        Ok(self.trial(case, stream)?.answers(Reference::Cpu)?.for_special_values(tolerates))
    }

    /// Fills the case's tensors and plants the values. Each keeps the sign of the value that it replaces, so that a
    /// variance stays positive.
    pub fn trial<'a>(&self, case: &'a Case, stream: &Stream) -> Result<Trial<'a>> {
        let Operand { name, desc, .. } = self.input;
        let mut trial = Trial::new(case, stream, self.seed)?;
        let before = trial.read(name)?;
        let walk = Walk::new(&desc);
        let mut rng = fastrand::Rng::with_seed(self.seed);
        let view = HostView::new(desc, &before);
        let mut bytes = before.clone();
        let dtype = desc.dtype();
        let mut plant = |index, magnitude: f64| {
            let offset = walk.offset(index);
            dtype.encode(magnitude.copysign(view.get(offset)), &mut bytes[offset * dtype.size()..][..dtype.size()]);
        };
        match self.kind {
            Kind::Nan => (0..PLANTED).for_each(|_| plant(rng.usize(..desc.len()), f64::NAN)),
            Kind::Infinite => (0..PLANTED).for_each(|_| plant(rng.usize(..desc.len()), f64::INFINITY)),
            Kind::Subnormal => (0..desc.len()).for_each(|at| plant(at, f64::from(rng.u8(1..8)) * smallest(dtype))),
        }
        trial.write(name, &bytes)?;
        Ok(trial)
    }
}

/// The least positive value of a float type.
fn smallest(dtype: DType) -> f64 {
    match dtype {
        DType::F16 => 2f64.powi(-24),
        DType::BF16 => 2f64.powi(-133),
        DType::F8E4M3 => 2f64.powi(-9),
        DType::F8E5M2 => 2f64.powi(-16),
        DType::F32 => f32::from_bits(1).into(),
        _ => f64::from_bits(1),
    }
}

impl fmt::Display for Special {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let values = match self.kind {
            Kind::Nan => "NaN",
            Kind::Infinite => "infinities",
            Kind::Subnormal => "subnormal numbers",
        };
        write!(f, "{values} in {}", self.input.name)
    }
}
