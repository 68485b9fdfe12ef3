//! A product on tensor cores, with one on the FMA units behind it for inputs that the first cannot take accurately.
//!
//! The host never learns which inputs it has, since a run must not wait for the GPU. So both products are launched, and
//! a flag at the start of the workspace makes one of them return at once.

use std::sync::Arc;

use oxidnn_core::Result;
use oxidnn_core::cost::Cost;
use oxidnn_core::device::Address;
use oxidnn_core::gpu::Kernel;
use oxidnn_core::plan::{Call, Solution};
use oxidnn_core::prices;

use super::igemm::{FallbackFlag, Predicate};
use super::igemm_gather::Gathering;

prices! {
    /// Clearing the flag, and the launches that return at once.
    IDLE_LAUNCHES = "igemm.fallback";
}

/// A product whose launches can depend on a flag in device memory.
pub trait Predicated: Solution {
    /// # Safety
    /// As for `run`, and the flag must be valid.
    unsafe fn run_with(&self, call: &Call, flag: FallbackFlag) -> Result<()>;
}

/// A kernel that reads the inputs, and sets the flag if the fast product cannot take them.
pub trait Scan: Send + Sync {
    fn kernel(&self) -> &Kernel;

    /// What it reads, if that is more than a sample.
    fn cost(&self) -> Cost {
        Cost::ZERO
    }

    /// # Safety
    /// The call must hold both inputs, and `flag` must be a writable int32.
    unsafe fn launch(&self, call: &Call, flag: Address) -> Result<()>;
}

pub struct WithFallback {
    /// Sets the flag, unless the fast product does that itself while it repacks its inputs.
    pub scan: Option<Arc<dyn Scan>>,
    pub fast: Box<dyn Predicated>,
    pub fallback: Arc<Gathering>,
}

impl Solution for WithFallback {
    fn config(&self) -> String {
        self.fast.config()
    }

    fn cost(&self) -> Cost {
        self.fast.cost() + IDLE_LAUNCHES.once() + self.scan.iter().map(|scan| scan.cost()).sum()
    }

    fn workspace(&self) -> usize {
        FallbackFlag::BYTES + self.fast.workspace().max(self.fallback.workspace())
    }

    fn kernels(&self) -> Vec<&Kernel> {
        let scan = Vec::from_iter(self.scan.iter().map(|scan| scan.kernel()));
        [scan, self.fast.kernels(), self.fallback.kernels()].concat()
    }

    unsafe fn run(&self, call: &Call) -> Result<()> {
        let flag = call.workspace;
        let inner = Call { workspace: flag.plus(FallbackFlag::BYTES), ..*call };
        // SAFETY: the caller's promise; the workspace holds the flag, and then what either product needs.
        unsafe {
            call.stream.set(flag, 0, size_of::<i32>())?;
            if let Some(scan) = &self.scan {
                scan.launch(call, flag)?;
            }
            self.fast.run_with(&inner, FallbackFlag(flag, Predicate::RunUnlessSet))?;
            self.fallback.run_with(&inner, FallbackFlag(flag, Predicate::RunIfSet))
        }
    }
}
