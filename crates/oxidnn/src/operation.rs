//! Validated problems, and the plans that the one-call functions keep for them.

use std::fmt;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use oxidnn_core::plan::{self as core, Op, Operand, Problem, Scalars};

use crate::{Args, Device, Result, Tensor, TensorDesc, ViewMut, plan};

/// Something to compute, with checked shapes and types. It belongs to no device; a [`Plan`](crate::Plan) runs it.
///
/// It prints as the driver line that runs it.
#[derive(Clone)]
pub struct Operation {
    pub(crate) key: Key,
    /// The defaults for runs.
    pub(crate) scalars: Scalars,
}

/// A problem of any op, as a key.
#[derive(Clone)]
pub(crate) struct Key {
    pub problem: Arc<dyn Problem>,
    hash: u64,
}

impl PartialEq for Key {
    fn eq(&self, other: &Self) -> bool {
        *self.problem == *other.problem
    }
}

impl Eq for Key {}

impl Hash for Key {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u64(self.hash);
    }
}

impl Operation {
    pub(crate) fn new<P: Op>(problem: P) -> Self {
        Self::from_case(core::Case::new(problem))
    }

    /// The case's scalars are the defaults for runs.
    pub(crate) fn from_case(core::Case { problem, scalars, .. }: core::Case) -> Self {
        let hash = BuildHasherDefault::<DefaultHasher>::default().hash_one(&*problem);
        Self { key: Key { problem, hash }, scalars }
    }

    /// The name and the description of each tensor that a run only reads.
    pub fn inputs(&self) -> Vec<(&'static str, TensorDesc)> {
        described(&self.key.problem.operands(), false)
    }

    /// The name and the description of each tensor that a run writes.
    pub fn outputs(&self) -> Vec<(&'static str, TensorDesc)> {
        described(&self.key.problem.operands(), true)
    }

    /// The names of the solvers that can run it on `device`, best estimate first. Nothing is compiled or run.
    pub fn solvers(&self, device: &Device) -> Vec<&'static str> {
        core::Candidates::of(&*self.key.problem, device.core().target())
            .best_of_each()
            .iter()
            .map(|it| it.solver)
            .collect()
    }

    /// Its plan in the device's cache, which is made if it is not there.
    fn cached_plan(&self, device: &Device) -> Result<Arc<core::Plan>> {
        self.plan_from(device.plans(), device, &Default::default())
    }

    /// The same for any cache that is only ever used with this device and these options.
    pub(crate) fn plan_from(
        &self,
        plans: &PlanCache,
        device: &Device,
        options: &core::PlanOptions,
    ) -> Result<Arc<core::Plan>> {
        if let Some(plan) = plans.get(&self.key) {
            return Ok(plan);
        }
        let plan = Arc::new(core::Plan::new(&self.key.problem, device.core(), options)?);
        plans.insert(self.key.clone(), plan.clone(), plan.host_bytes());
        Ok(plan)
    }

    /// Runs it with the device's cached plan, into a new tensor for each of the outputs `names`.
    pub(crate) fn evaluate<const N: usize>(
        &self,
        device: &Device,
        args: Args,
        names: [&'static str; N],
    ) -> Result<[Tensor; N]> {
        let plan = self.cached_plan(device)?;
        let mut results = Vec::with_capacity(N);
        for name in names {
            let operands = plan.operands().iter().filter(|operand| operand.name == name);
            results
                .extend(operands.map(|operand| Tensor::for_result(device, &operand.desc)).collect::<Result<Vec<_>>>()?);
        }
        let args = names
            .into_iter()
            .zip(&mut results)
            .fold(args, |args, (name, result)| args.output(name, ViewMut::from(result)));
        plan::run(device, &plan, &self.scalars, args)?;
        results
            .try_into()
            .map_err(|_| oxidnn_core::invalid("the results", "outputs of the operation", names.join(", ")))
    }
}

/// The inputs or the outputs among `operands`.
pub(crate) fn described(operands: &[Operand], outputs: bool) -> Vec<(&'static str, TensorDesc)> {
    operands.iter().filter(|it| it.is_output() == outputs).map(|it| (it.name, it.desc)).collect()
}

impl fmt::Display for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&oxidnn_miopen::command(&*self.key.problem, &self.scalars))
    }
}

impl fmt::Debug for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// The plans of a device's one-call functions, or of a context.
pub(crate) type PlanCache = core::PlanCache<Key, Arc<core::Plan>>;

#[test]
fn one_call_functions_plan_once() -> Result<()> {
    let device = Device::open("cpu", &Default::default())?;
    let plan = |length| {
        let x = TensorDesc::new(crate::DType::F32, &[length])?;
        crate::Activation::Relu.forward(&x, &x)?.cached_plan(&device)
    };
    let first = plan(3)?;
    assert!(!Arc::ptr_eq(&plan(4)?, &first));
    assert!(Arc::ptr_eq(&plan(3)?, &first));
    assert!(device.plans().bytes() >= 2 * first.host_bytes());
    Ok(())
}
