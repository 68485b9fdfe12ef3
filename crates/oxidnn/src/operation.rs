//! Validated problems, and the plans that the one-call functions keep for them.

use std::any::Any;
use std::collections::HashMap;
use std::fmt;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash, Hasher};
use std::sync::{Arc, Mutex, PoisonError};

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
    equal: fn(&dyn Any, &dyn Any) -> bool,
}

impl PartialEq for Key {
    fn eq(&self, other: &Self) -> bool {
        (self.equal)(&*self.problem, &*other.problem)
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
        let hash = BuildHasherDefault::<DefaultHasher>::default().hash_one(&problem);
        let scalars = problem.scalars();
        let equal = |ours: &dyn Any, theirs: &dyn Any| ours.downcast_ref::<P>() == theirs.downcast_ref::<P>();
        Self { key: Key { problem: Arc::new(problem), hash, equal }, scalars }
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

    /// Runs it with the device's cached plan, into a new tensor for each of the outputs `names`.
    pub(crate) fn evaluate<const N: usize>(
        &self,
        device: &Device,
        args: Args,
        names: [&'static str; N],
    ) -> Result<[Tensor; N]> {
        let plan = device.plans().get(device, &self.key)?;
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

/// Recent plans and older ones. When the recent fill their half of the bytes they become the older, so memory stays
/// bounded and a plan in use is never lost.
#[derive(Default)]
pub(crate) struct PlanCache(Mutex<[Generation; 2]>);

#[derive(Default)]
struct Generation {
    plans: HashMap<Key, Arc<core::Plan>>,
    /// Of all plans that were put in.
    bytes: usize,
}

impl PlanCache {
    const GENERATION_BYTES: usize = core::PLAN_CACHE_BYTES / 2;

    fn get(&self, device: &Device, key: &Key) -> Result<Arc<core::Plan>> {
        let lock = || self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(plan) = lock()[0].plans.get(key) {
            return Ok(plan.clone());
        }
        let older = lock()[1].plans.remove(key);
        // Planned without the lock, since it may compile.
        let plan = older
            .map_or_else(|| core::Plan::new(&key.problem, device.core(), &Default::default()).map(Arc::new), Ok)?;
        let bytes = plan.host_bytes();
        if bytes <= Self::GENERATION_BYTES {
            let [recent, older] = &mut *lock();
            if recent.bytes + bytes > Self::GENERATION_BYTES {
                *older = std::mem::take(recent);
            }
            recent.bytes += bytes;
            recent.plans.insert(key.clone(), plan.clone());
        }
        Ok(plan)
    }
}

#[test]
fn the_cache_is_bounded_in_bytes_and_keeps_what_is_in_use() -> Result<()> {
    use crate::{DType, Pool, PoolMode, PoolOptions};

    let device = Device::open("cpu", &Default::default())?;
    let cache = PlanCache::default();
    let get = |length| {
        let x = TensorDesc::new(DType::F32, &[1, 1, length])?;
        cache.get(&device, &Pool::new(&x, &PoolOptions::new(PoolMode::Max, 3))?.forward()?.key)
    };
    let in_use = get(3)?;
    for length in 4..core::PLAN_CACHE_BYTES / in_use.host_bytes() + 100 {
        get(length)?;
        assert!(Arc::ptr_eq(&get(3)?, &in_use));
    }
    let generations = cache.0.lock().unwrap();
    let held: usize = generations.iter().flat_map(|it| it.plans.values()).map(|plan| plan.host_bytes()).sum();
    assert!((PlanCache::GENERATION_BYTES / 2..=core::PLAN_CACHE_BYTES).contains(&held), "{held}");
    Ok(())
}
