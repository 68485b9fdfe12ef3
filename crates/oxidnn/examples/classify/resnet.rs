//! A ResNet of any depth, with one fused plan for each convolution and all that follows it.

use oxidnn::{Activation, Args, ConvOptions, Fusion, FusionPlan, Layout, PlanOptions, Result};
use oxidnn::{Pool, PoolMode, PoolOptions, Tensor, TensorDesc};

/// Turns the weights in a file into plans.
pub struct Planner<'a> {
    pub loader: crate::common::Loader<'a>,
    pub options: PlanOptions,
}

impl Planner<'_> {
    fn has(&self, layer: &str) -> bool {
        self.loader.file.contains(&format!("{layer}.weight"))
    }

    /// A convolution, its batch norm, and whatever `tail` appends. The plan packs the filter and folds the norm.
    fn conv_norm(
        &self,
        [conv, norm]: [&str; 2],
        x: &TensorDesc,
        stride: usize,
        tail: impl FnOnce(Fusion) -> Result<Fusion>,
    ) -> Result<FusionPlan> {
        let w = self.loader.tensor(conv, "weight")?.convert(x.dtype(), Layout::ChannelsLast)?;
        let options = ConvOptions::new().stride(stride).padding(w.shape()[2] / 2);
        let chain = tail(Fusion::new(x).conv(w.desc(), &options)?.batch_norm_inference(|norm| norm.epsilon(1e-5))?)?;

        let vector = |name| self.loader.tensor(norm, name);
        let scale = vector("weight")?;
        let bias = vector("bias")?;
        let mean = vector("running_mean")?;
        let variance = vector("running_var")?;
        let constants = Args::new()
            .input("w", &w)
            .input("norm_scale", &scale)
            .input("norm_bias", &bias)
            .input("running_mean", &mean)
            .input("running_variance", &variance);
        FusionPlan::with_constants(&self.loader.device, &chain, constants, &self.options)
    }

    /// A linear layer is a convolution of one pixel.
    fn linear(&self, layer: &str, x: &TensorDesc) -> Result<FusionPlan> {
        let w = self.loader.tensor(layer, "weight")?.unsqueeze(2)?.unsqueeze(3)?.cast(x.dtype())?;
        let bias = self.loader.tensor(layer, "bias")?;
        let chain = Fusion::new(x).conv(w.desc(), &ConvOptions::new())?.bias(bias.desc())?;
        let constants = Args::new().input("w", &w).input("bias", &bias);
        FusionPlan::with_constants(&self.loader.device, &chain, constants, &self.options)
    }
}

fn relu(chain: Fusion) -> Result<Fusion> {
    chain.activation(Activation::Relu)
}

fn apply(plan: &FusionPlan, x: &Tensor) -> Result<Tensor> {
    plan.evaluate(Args::new().input("x", x))
}

/// A basic block, or with `middle` a bottleneck.
struct Block {
    first: FusionPlan,
    middle: Option<FusionPlan>,
    /// Adds the shortcut before its ReLU.
    last: FusionPlan,
    shortcut: Option<FusionPlan>,
}

impl Block {
    fn plan(planner: &Planner, name: &str, x: &TensorDesc, stride: usize) -> Result<Self> {
        let layer = |number, x: &_, stride, tail: &dyn Fn(Fusion) -> _| {
            planner.conv_norm([&format!("{name}.conv{number}"), &format!("{name}.bn{number}")], x, stride, tail)
        };
        let [conv, norm] = [0, 1].map(|index| format!("{name}.downsample.{index}"));
        let shortcut = planner.has(&conv).then(|| planner.conv_norm([&conv, &norm], x, stride, Ok)).transpose()?;
        let residual = shortcut.as_ref().map_or(x, FusionPlan::output_desc);

        // The stride belongs to the block's first 3 x 3 filter.
        let is_bottleneck = planner.has(&format!("{name}.conv3"));
        let first = layer(1, x, if is_bottleneck { 1 } else { stride }, &relu)?;
        let middle = is_bottleneck.then(|| layer(2, first.output_desc(), stride, &relu)).transpose()?;
        let inner = middle.as_ref().unwrap_or(&first).output_desc();
        let last = layer(if is_bottleneck { 3 } else { 2 }, inner, 1, &|chain| relu(chain.residual(residual)?))?;
        Ok(Self { first, middle, last, shortcut })
    }

    fn run(&self, x: &Tensor) -> Result<Tensor> {
        let mut inner = apply(&self.first, x)?;
        if let Some(middle) = &self.middle {
            inner = apply(middle, &inner)?;
        }
        let shortcut = self.shortcut.as_ref().map(|plan| apply(plan, x)).transpose()?;
        self.last.evaluate(Args::new().input("x", &inner).input("residual", shortcut.as_ref().unwrap_or(x)))
    }
}

pub struct ResNet {
    stem: FusionPlan,
    /// After the stem, and after the blocks.
    pools: [PoolOptions; 2],
    blocks: Vec<Block>,
    head: FusionPlan,
}

impl ResNet {
    /// Plans the network for images like `x`.
    pub fn plan(planner: &Planner, x: &TensorDesc) -> Result<Self> {
        let stem = planner.conv_norm(["conv1", "bn1"], x, 2, relu)?;
        let pools = [PoolOptions::new(PoolMode::Max, 3).stride(2).padding(1), PoolOptions::global(PoolMode::Average)];
        let mut x = *Pool::new(stem.output_desc(), &pools[0])?.output_desc();
        let mut blocks = Vec::new();
        for stage in 1..=4 {
            let names = (0..).map(|index| format!("layer{stage}.{index}"));
            for (index, name) in names.take_while(|name| planner.has(&format!("{name}.conv1"))).enumerate() {
                let block = Block::plan(planner, &name, &x, if stage > 1 && index == 0 { 2 } else { 1 })?;
                x = *block.last.output_desc();
                blocks.push(block);
            }
        }
        let head = planner.linear("fc", Pool::new(&x, &pools[1])?.output_desc())?;
        Ok(Self { stem, pools, blocks, head })
    }

    /// The logits.
    pub fn run(&self, x: &Tensor) -> Result<Tensor> {
        let x = oxidnn::pool(&apply(&self.stem, x)?, &self.pools[0])?;
        let x = self.blocks.iter().try_fold(x, |x, block| block.run(&x))?;
        apply(&self.head, &oxidnn::pool(&x, &self.pools[1])?)
    }
}
