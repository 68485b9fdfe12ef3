//! One direction of a layer.

use std::hash::{Hash, Hasher};

use oxidnn_core::plan::{Access, NanPolicy, Op, Operand, Problem, Scalars, Solver, Work};
use oxidnn_core::tensor::{Fill, TensorDesc};
use oxidnn_core::{Result, require};

use super::{NormLayer, cpu, cpu_groups, cpu_rows, gpu, slot};
use crate::engines::activation::Mode;
use crate::engines::rows::{OUTPUT, Rows, SECOND_OUTPUT, SUMMARIES};
use crate::post_ops::{PostOp, PostOps};

/// A direction, and the tensors that only it has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(clippy::large_enum_variant, reason = "both hold descriptions, and problems are shared")]
pub enum Pass {
    /// Writes y.
    Forward {
        /// The result.
        y: TensorDesc,
        /// Whether it also writes `mean` and `rstd`.
        saves_statistics: bool,
    },
    /// Reads `mean` and `rstd`. Writes dx, and a packed `dweight` and `dbias` if the layer has a weight and a bias.
    Backward {
        /// The result's gradient.
        dy: TensorDesc,
        /// The gradient of x, and of the residual.
        dx: TensorDesc,
    },
}

/// The problem.
#[derive(Clone, Debug)]
pub struct NormProblem {
    pub(super) layer: NormLayer,
    pub(super) pass: Pass,
    /// The post-ops as the caller described them.
    given: PostOps,
    /// The layer's activation and then those, with tensors of the rank of x.
    pub(super) epilogue: PostOps,
    operands: Vec<Operand>,
    /// The elements that share statistics, which give y or dx.
    pub(super) rows: Rows,
    /// Those that share a weight, which give its gradient and the bias's.
    pub(super) parameter_rows: Option<Rows>,
}

impl NormProblem {
    /// Checks every shape and type.
    pub fn new(layer: NormLayer, pass: Pass) -> Result<Self> {
        NormLayer::new(layer.kind, &layer.x)?;
        let mut operands = Vec::new();
        // Each lists an operand, and gives its view.
        let mut add = |name, desc: Option<TensorDesc>, is_parameter, access| {
            let Some(desc) = desc else { return Ok(None) };
            layer.check(name, &desc, if is_parameter { layer.parameter_shape() } else { layer.x.shape() })?;
            operands.push(Operand::new(name, &desc, access));
            if is_parameter { layer.view_parameter(&desc) } else { layer.view(&desc) }.map(Some)
        };
        add("x", Some(layer.x), false, Access::Read)?;
        let is_forward = matches!(pass, Pass::Forward { .. });
        // The gradients need the bias only to find the activation's slope.
        let bias = layer.bias.filter(|_| is_forward || layer.activation != Mode::Identity);
        let mut rows = Rows::new("x", &layer.view(&layer.x)?, |axis| !layer.has_statistics(axis))
            .with(slot::RESIDUAL, "residual", add("residual", layer.residual, false, Access::Read)?)
            .with(slot::WEIGHT, "weight", add("weight", layer.weight, true, Access::Read)?)
            .with(slot::BIAS, "bias", add("bias", bias, true, Access::Read)?);

        let rstd = Some(layer.view_statistics()?);
        let mut parameter_rows = None;
        let mean = rstd.filter(|_| layer.is_centred());
        let statistics = match pass {
            Pass::Forward { y, saves_statistics } => {
                rows = rows.with(OUTPUT, "y", add("y", Some(y), false, Access::Write)?);
                if saves_statistics {
                    rows = rows.with(SUMMARIES[0], "mean", mean).with(SUMMARIES[1], "rstd", rstd);
                }
                saves_statistics.then_some(Access::Write)
            }
            Pass::Backward { dy, dx } => {
                let dy = add("dy", Some(dy), false, Access::Read)?;
                rows = rows.with(slot::DY, "dy", dy).with(slot::MEAN, "mean", mean).with(slot::RSTD, "rstd", rstd);
                let dx = add("dx", Some(dx), false, Access::Write)?;
                let packed =
                    |desc: Option<TensorDesc>| desc.map(|it| TensorDesc::new(it.dtype(), it.shape())).transpose();
                let dweight = add("dweight", packed(layer.weight)?, true, Access::Write)?;
                let dbias = add("dbias", packed(layer.bias)?, true, Access::Write)?;
                parameter_rows = dweight.or(dbias).map(|_| {
                    let rows = rows.clone().along(|axis| !layer.has_parameters(axis));
                    let rows =
                        if layer.activation == Mode::Identity { rows.with(slot::WEIGHT, "", None) } else { rows };
                    rows.with(SUMMARIES[0], "dweight", dweight).with(SUMMARIES[1], "dbias", dbias)
                });
                rows = rows.with(OUTPUT, "dx", dx);
                Some(Access::Read)
            }
        };
        if let Some(access) = statistics {
            let operand = |name, fill| layer.statistics().map(|desc| Operand::new(name, &desc, access).filled(fill));
            operands.extend(mean.map(|_| operand("mean", Fill::between(-0.25, 0.25))).transpose()?);
            operands.push(operand("rstd", Fill::between(1.0, 2.0))?);
        }
        let epilogue = PostOps::AFTER_NORM.then(PostOp::Activation(layer.activation), None)?;
        Ok(Self { layer, pass, given: PostOps::AFTER_NORM, epilogue, operands, rows, parameter_rows })
    }

    /// Likewise with post-ops after the layer's activation. Their list must have started as [`PostOps::AFTER_NORM`].
    pub fn with_post_ops(layer: NormLayer, pass: Pass, given: PostOps) -> Result<Self> {
        let Self { mut epilogue, mut operands, mut rows, parameter_rows, .. } = Self::new(layer, pass)?;
        let is_forward = matches!(pass, Pass::Forward { .. });
        require(is_forward || given.is_empty(), "the pass of a norm with post-ops", "a forward one", "backward")?;
        for &(op, tensor) in given.entries() {
            epilogue = epilogue.then(op, tensor.map(|(_, desc)| desc))?;
        }
        let epilogue = epilogue.broadcast_to(layer.x.shape(), layer.channel_axis())?;
        for (slot, (_, tensor)) in slots(&epilogue).zip(epilogue.entries()) {
            if let Some((name, desc)) = tensor {
                let desc = desc.expanded(&layer.x);
                layer.check(name, &desc, layer.x.shape())?;
                rows = rows.with(slot, name, layer.view(&desc)?);
            }
        }
        operands.extend(given.operands());
        Ok(Self { layer, pass, given, epilogue, operands, rows, parameter_rows })
    }

    /// The post-ops, with their tensors as they were given.
    pub fn post_ops(&self) -> &PostOps {
        &self.given
    }

    /// Each step of the epilogue, and the slot of its tensor if it has one.
    pub(super) fn steps(&self) -> Vec<(PostOp, usize)> {
        self.epilogue.ops().zip(slots(&self.epilogue)).collect()
    }

    /// The layer.
    pub fn layer(&self) -> &NormLayer {
        &self.layer
    }
}

fn slots(epilogue: &PostOps) -> impl Iterator<Item = usize> {
    epilogue.ops().scan(slot::FIRST_POST_OP, |next, op| {
        let slot = if op == PostOp::Save { SECOND_OUTPUT } else { *next };
        *next += usize::from(op.is_affine());
        Some(slot)
    })
}

impl PartialEq for NormProblem {
    fn eq(&self, other: &Self) -> bool {
        (self.layer, self.pass, &self.given) == (other.layer, other.pass, &other.given)
    }
}

impl Eq for NormProblem {}

impl Hash for NormProblem {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.layer, self.pass, &self.given).hash(state);
    }
}

impl Op for NormProblem {
    const SOLVERS: &'static [Solver<Self>] = &[
        Solver::gpu(1001, "lines_gpu", gpu::portable),
        Solver::gpu(1002, "lines_sm90", gpu::clustered),
        Solver::gpu(1004, "one_pass_gpu", gpu::one_pass),
        Solver::cpu(1003, "lines_cpu", cpu::solve),
        Solver::cpu(1005, "one_pass_cpu", cpu_rows::solve),
        Solver::cpu(1006, "planes_cpu", cpu_groups::planes::solve),
        Solver::cpu(1007, "pixels_cpu", cpu_groups::pixels::solve),
    ];
}

impl Problem for NormProblem {
    fn operands(&self) -> Vec<Operand> {
        self.operands.clone()
    }

    fn scalars(&self) -> Scalars {
        let own = if let Pass::Forward { .. } = self.pass {
            Scalars::default().with("eps", 1e-5)
        } else {
            Scalars::default()
        };
        self.epilogue.declare(own)
    }

    fn work(&self) -> Work {
        let bytes = self.operands.iter().map(|operand| operand.desc.bytes() as f64).sum();
        Work { flops: 8.0 * self.layer.x.len() as f64, bytes }
    }

    /// Taking the mean off subtracts an infinity from itself, sooner or later.
    fn nan_policy(&self, _: &str) -> NanPolicy {
        if self.layer.is_centred() { NanPolicy::Infinities } else { NanPolicy::None }
    }

    /// Going backward the same holds, but only with statistics that belong to x, which random ones do not.
    fn takes_any_magnitude(&self, input: &str) -> bool {
        input == "x" && matches!(self.pass, Pass::Forward { .. })
    }
}
