//! A planned chain, and running it.

use std::ffi::c_void;
use std::fmt;

use oxidnn_core::plan::{Binder, Binding, Scalars, Solution};
use oxidnn_core::require;

use super::Fusion;
use super::lower::{Lowered, check_names, lower};
use crate::embed::{HostBytes, RunRaw};
use crate::{Args, Device, PlanOptions, Result, Tensor, TensorDesc, plan};

/// A [`Fusion`] that is ready to run on one device, with any arguments. Any number of threads may run it at once.
pub struct FusionPlan {
    device: Device,
    y: TensorDesc,
    chain: Lowered,
    binder: Binder,
}

impl HostBytes for FusionPlan {
    fn host_bytes(&self) -> usize {
        self.chain.stages.iter().map(|(plan, _)| plan.host_bytes()).sum()
    }
}

impl FusionPlan {
    /// Chooses a solver for each stage, and compiles its kernels unless they are in the cache.
    pub fn new(device: &Device, fusion: &Fusion, options: &PlanOptions) -> Result<Self> {
        Self::with_constants(device, fusion, Args::new(), options)
    }

    /// Likewise, and keeps a copy of the inputs in `constants`, which runs then leave out. Its scalars become defaults.
    ///
    /// If they include a convolution's filter, and its bias and all four tensors of a batch norm that follows, the filter
    /// is packed and the norm is folded here. Epsilon is then fixed too.
    pub fn with_constants(device: &Device, fusion: &Fusion, constants: Args, options: &PlanOptions) -> Result<Self> {
        let mut chain = lower(device, fusion, &constants, options)?;
        let workspace = chain.program.workspace();
        let limit = options.0.workspace_limit.unwrap_or(usize::MAX);
        let expected = format_args!("at least the {workspace} bytes of this chain");
        require(workspace <= limit, "the workspace limit", expected, limit)?;
        let binder = Binder::new(device.core(), std::mem::take(&mut chain.parameters), workspace);
        Ok(Self { device: device.clone(), y: *fusion.output_desc(), chain, binder })
    }

    /// Where it runs.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Whether the whole chain is one stage, so that its ops pass no result through the workspace.
    pub fn is_fused(&self) -> bool {
        self.chain.stages.len() == 1
    }

    /// What `y` is.
    pub fn output_desc(&self) -> &TensorDesc {
        &self.y
    }

    /// The name and the description of each tensor that a run only reads.
    pub fn inputs(&self) -> Vec<(&str, TensorDesc)> {
        self.tensors(false)
    }

    /// The name and the description of each tensor that a run writes.
    pub fn outputs(&self) -> Vec<(&str, TensorDesc)> {
        self.tensors(true)
    }

    fn tensors(&self, outputs: bool) -> Vec<(&str, TensorDesc)> {
        let wanted = self.binder.parameters().iter().filter(|parameter| parameter.is_output == outputs);
        wanted.map(|parameter| (parameter.name, parameter.desc)).collect()
    }

    /// The scratch memory that a run needs. A sequence needs some, and so does a norm that is folded on each run.
    pub fn workspace_bytes(&self) -> usize {
        self.chain.program.workspace()
    }

    /// Checks the arguments of every stage, then runs. If a check fails, nothing is written.
    pub fn run(&self, args: Args) -> Result<()> {
        let binding = args.bind(&self.device, &self.binder)?;
        // SAFETY: the binder checked every argument against the chain. Our own buffers now outlive this stream's work;
        // host slices are used before this returns; raw views are the caller's promise.
        unsafe { self.launch(binding, &args) }
    }

    /// Runs with a new tensor as `y`, and returns it.
    pub fn evaluate(&self, args: Args) -> Result<Tensor> {
        let mut y = Tensor::for_result(&self.device, &self.y)?;
        self.run(args.output("y", &mut y))?;
        Ok(y)
    }

    /// Runs with the scalars of `args`.
    ///
    /// # Safety
    /// `binding` must come from this plan's binder, and its tensors must be what they said until the work is done.
    unsafe fn launch(&self, mut binding: Binding, args: &Args) -> Result<()> {
        check_names("scalar", &args.scalars, &self.chain.scalar_names)?;
        for (name, buffer) in &self.chain.constants {
            binding.add_input(name, buffer)?;
        }
        // SAFETY: the caller's promise, and our own constants, which now outlive this stream's work.
        unsafe { self.chain.program.run_with(&binding.call(&Scalars::default()), args.scalars.iter().copied()) }
    }
}

impl RunRaw for FusionPlan {
    unsafe fn run_raw(&self, args: &Args, tensors: &[*mut c_void], workspace: *mut c_void) -> Result<()> {
        let binding = args.bind_addresses(&self.device, &self.binder, tensors, workspace)?;
        // SAFETY: the caller's promise.
        unsafe { self.launch(binding, args) }
    }
}

/// One driver line for each stage.
impl fmt::Display for FusionPlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let lines = self.chain.stages.iter().map(|(plan, scalars)| plan::driver_line(plan, scalars));
        f.write_str(&Vec::from_iter(lines).join("\n"))
    }
}

impl fmt::Debug for FusionPlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
