//! Cached plans and their workspaces, in one handle.

use std::fmt;
use std::sync::Arc;

use oxidnn_core::plan::{self as core, TensorRef};

use super::{Allocator, Scratch};
use crate::operation::PlanCache;
use crate::{Args, DType, Device, Operation, PlanOptions, Result, TensorDesc, plan};

/// Runs operations on one device, with a plan that is kept for each and a workspace that is kept for each stream.
///
/// Like a cuDNN handle, it serves one thread at a time. Its plans take at most 64 MiB of host memory. Dropping it waits
/// for the device, if a run has needed a workspace.
pub struct Context {
    device: Device,
    options: PlanOptions,
    plans: PlanCache,
    scratch: Scratch,
}

impl Context {
    /// Every plan is chosen by `options`.
    pub fn new(device: &Device, options: &PlanOptions) -> Self {
        let scratch = Scratch::new(device);
        Self { device: device.clone(), options: options.clone(), plans: PlanCache::default(), scratch }
    }

    /// Takes new workspaces from `allocator`.
    #[must_use]
    pub fn allocator(mut self, allocator: Arc<dyn Allocator>) -> Self {
        self.scratch.set_allocator(Some(allocator));
        self
    }

    /// Where it runs.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Checks the arguments and runs, as [`Plan::run`](crate::Plan::run) does. An operation's first run plans it.
    ///
    /// Scalars are no part of a plan: each run takes those of `operation`, and then those of `args`.
    pub fn run(&mut self, operation: &Operation, args: Args) -> Result<()> {
        let Self { device, options, plans, scratch } = self;
        let plan: Arc<core::Plan> = operation.plan_from(plans, device, &options.0)?;
        if plan.workspace() == 0 || args.workspace.is_some() {
            return plan::run(device, &plan, &operation.scalars, args);
        }
        let desc = TensorDesc::new(DType::U8, &[plan.workspace()])?;
        scratch.with(args.stream.unwrap_or(device.stream()), plan.workspace(), |memory| {
            // This stream's own block, which outlives its work.
            let workspace = TensorRef { device: device.core().name(), desc, address: memory.into(), owner: None };
            plan::run(device, &plan, &operation.scalars, Args { workspace: Some(workspace), ..args })
        })
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a context on {}", self.device.name())
    }
}
