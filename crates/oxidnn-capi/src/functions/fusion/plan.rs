//! Fusion plans.

use std::sync::Arc;

use super::arguments::OperatorArgs;
use super::{Chain, Kind, Op};
use crate::functions::conv::ConvolutionDescriptor;
use crate::functions::prelude::*;
use crate::run::Prepared;

/// What C holds of an op. Its plan owns it.
pub struct OpDescriptor {
    pub position: usize,
    pub kind: Kind,
}

struct PlanDescriptor {
    chain: Chain,
    ops: Vec<Owned<OpDescriptor>>,
    /// The GPU that it was compiled for, if any, and its plan there.
    compiled: Option<(Option<usize>, Arc<Prepared>)>,
}

objects! { OpDescriptor: "miopenFusionOpDescriptor", PlanDescriptor: "miopenFusionPlanDescriptor" }

type NewOp = Out<Ptr<OpDescriptor>>;

impl PlanDescriptor {
    fn append(&mut self, out: NewOp, op: Op) -> Result {
        let descriptor = Owned::new(OpDescriptor { position: self.ops.len(), kind: op.kind });
        out.set(descriptor.lend())?;
        self.ops.push(descriptor);
        self.chain.ops.push(op);
        self.compiled = None;
        Ok(())
    }

    fn require_conv(&self) -> Result {
        let has_one = self.chain.ops.iter().any(|op| op.kind == Kind::Conv);
        require(has_one, "the plan", "one with a convolution", "one without")
    }

    fn on<'a>(&self, handle: &'a Handle) -> Result<Ready<'a>> {
        match &self.compiled {
            Some((gpu, plan)) if *gpu == handle.gpu() => Ok(handle.call().planned(plan.clone())),
            _ => self.chain.plan(handle),
        }
    }

    fn bind<'a>(
        &self,
        handle: &'a Handle,
        x: (TensorDesc, Data),
        y: (TensorDesc, DataMut),
        args: &OperatorArgs,
    ) -> Result<Ready<'a>> {
        require(self.compiled.is_some(), "the plan", "compiled", "one that is not")?;
        self.chain.bind(self.on(handle)?, x, (Some(y.0), y.1), &args.0)
    }
}

exported! {
    /// Makes an empty chain of ops for an input like x.
    fn miopenCreateFusionPlan(plan: Out<Ptr<PlanDescriptor>>, direction: FusionDirection, x_desc: AnyTensor) {
        if direction != FusionDirection::VerticalFusion {
            return Err(not_implemented("horizontal fusion"));
        }
        let chain = Chain { x: x_desc.plain("x")?, ops: Vec::new() };
        plan.create(PlanDescriptor { chain, ops: Vec::new(), compiled: None })
    }

    /// Frees it and its ops.
    fn miopenDestroyFusionPlan(plan: Option<Owned<PlanDescriptor>>) {
        Ok(())
    }

    /// Appends a convolution.
    fn miopenCreateOpConvForward(
        plan: &mut PlanDescriptor, op: NewOp, conv: &ConvolutionDescriptor, w_desc: AnyTensor,
    ) {
        plan.append(op, Op { conv: Some(*conv), ..Op::new(Kind::Conv, w_desc.plain("w")?) })
    }

    /// Appends a bias.
    fn miopenCreateOpBiasForward(plan: &mut PlanDescriptor, op: NewOp, bias_desc: Tensor) {
        plan.append(op, Op::new(Kind::Bias, bias_desc))
    }

    /// Appends an activation.
    fn miopenCreateOpActivationForward(plan: &mut PlanDescriptor, op: NewOp, mode: ActivationMode) {
        plan.append(op, Op::new(Kind::Activation(mode), None))
    }

    /// Appends a batch norm in inference.
    fn miopenCreateOpBatchNormInference(
        plan: &mut PlanDescriptor, op: NewOp, mode: BatchNormMode, parameter_desc: Tensor,
    ) {
        plan.append(op, Op::new(Kind::NormInference(mode), parameter_desc))
    }

    /// Appends a batch norm in training, which may keep running statistics.
    fn miopenCreateOpBatchNormForward(plan: &mut PlanDescriptor, op: NewOp, mode: BatchNormMode, running: bool) {
        plan.append(op, Op::new(Kind::NormTraining { mode, running }, None))
    }

    /// Starts a plan for a batch norm's gradient. Its input is dy.
    fn miopenCreateOpBatchNormBackward(plan: &mut PlanDescriptor, op: NewOp, mode: BatchNormMode) {
        plan.append(op, Op::new(Kind::NormBackward(mode), None))
    }

    /// Follows that op, if the layer ended with an activation.
    fn miopenCreateOpActivationBackward(plan: &mut PlanDescriptor, op: NewOp, mode: ActivationMode) {
        plan.append(op, Op::new(Kind::ActivationBackward(mode), None))
    }

    /// The op at a position.
    fn miopenFusionPlanGetOp(plan: &PlanDescriptor, position: Count, op: NewOp) {
        let beyond = || bad("position", format_args!("below {}", plan.ops.len()), position);
        op.set(plan.ops.get(position).ok_or_else(beyond)?.lend())
    }

    /// Checks the chain and compiles its kernels. One that cannot run gives miopenStatusUnsupportedOp.
    fn miopenCompileFusionPlan(handle: &Handle, plan: &mut PlanDescriptor) {
        plan.compiled = Some((handle.gpu(), plan.chain.plan(handle)?.prepared().clone()));
        Ok(())
    }

    /// The workspace size for miopenExecuteFusionPlan_v2.
    fn miopenFusionPlanGetWorkSpaceSize(
        handle: &Handle, plan: &PlanDescriptor, bytes: Out<usize>, algorithm: ConvFwdAlgorithm,
    ) {
        bytes.set(plan.on(handle)?.workspace_bytes())
    }

    /// Lists one algorithm, which stands for the library's choice.
    fn miopenFusionPlanConvolutionGetAlgo(
        plan: &PlanDescriptor, most: Count, count: Out<i32>, algorithms: Out<ConvFwdAlgorithm>,
    ) {
        plan.require_conv()?;
        count.set(int(most.min(1))?)?;
        algorithms.set_all((most > 0).then_some(ConvFwdAlgorithm::ImplicitGEMM))
    }

    /// Has no effect: the library chooses.
    fn miopenFusionPlanConvolutionSetAlgo(plan: &PlanDescriptor, algorithm: ConvFwdAlgorithm) {
        plan.require_conv()
    }

    /// Runs a compiled plan, with the handle's scratch as its workspace.
    fn miopenExecuteFusionPlan(
        handle: &Handle, plan: &PlanDescriptor, x_desc: Tensor, x: Data, y_desc: Tensor, y: DataMut,
        args: &OperatorArgs,
    ) {
        plan.bind(handle, (x_desc, x), (y_desc, y), args)?.launch()
    }

    /// Likewise in the caller's workspace.
    fn miopenExecuteFusionPlan_v2(
        handle: &Handle, plan: &PlanDescriptor, x_desc: Tensor, x: Data, y_desc: Tensor, y: DataMut,
        args: &OperatorArgs, workspace: DataMut, workspace_bytes: usize,
    ) {
        plan.bind(handle, (x_desc, x), (y_desc, y), args)?.launch_in(workspace, workspace_bytes)
    }
}
