//! DINOv2's vision transformer, in its small, base or large size. Tokens are the rows of a matrix.

use oxidnn::{Activation, Binary, ConvOptions, Result, Tensor, View, binary, gemm};

use crate::common::Loader;

const HEAD_WIDTH: usize = 64;
const EPSILON: f64 = 1e-6;

/// The weight and the bias of a linear layer, a layer norm or a convolution.
struct Affine {
    weight: Tensor,
    bias: Tensor,
}

fn parameter(loader: &Loader, layer: &str, name: &str) -> Result<Tensor> {
    loader.tensor(layer, name)?.cast(loader.dtype)
}

impl Affine {
    fn load(loader: &Loader, layer: &str) -> Result<Self> {
        Ok(Self { weight: parameter(loader, layer, "weight")?, bias: parameter(loader, layer, "bias")? })
    }

    fn linear(&self, x: &Tensor) -> Result<Tensor> {
        binary(&gemm(x, self.weight.transpose(0, 1)?)?, &self.bias, Binary::Add)
    }

    fn norm(&self, x: View) -> Result<Tensor> {
        oxidnn::layer_norm(x, &self.weight, &self.bias, EPSILON)
    }
}

/// From `[tokens, width]` to `[1, heads, tokens, HEAD_WIDTH]`.
fn heads(x: &Tensor) -> Result<View<'_>> {
    x.reshape(&[1, x.shape()[0], x.shape()[1] / HEAD_WIDTH, HEAD_WIDTH])?.transpose(1, 2)
}

struct Block {
    /// One before the attention, and one before the MLP.
    norms: [Affine; 2],
    /// What each of those two is multiplied by before it is added to the tokens.
    scales: [Tensor; 2],
    query: Affine,
    key: Affine,
    value: Affine,
    output: Affine,
    up: Affine,
    down: Affine,
}

impl Block {
    fn load(loader: &Loader, block: &str) -> Result<Self> {
        let affine = |layer| Affine::load(loader, &format!("{block}.{layer}"));
        Ok(Self {
            norms: [affine("norm1")?, affine("norm2")?],
            scales: [
                parameter(loader, block, "layer_scale1.lambda1")?,
                parameter(loader, block, "layer_scale2.lambda1")?,
            ],
            query: affine("attention.attention.query")?,
            key: affine("attention.attention.key")?,
            value: affine("attention.attention.value")?,
            output: affine("attention.output.dense")?,
            up: affine("mlp.fc1")?,
            down: affine("mlp.fc2")?,
        })
    }

    fn attention(&self, x: &Tensor) -> Result<Tensor> {
        let [query, key, value] = [self.query.linear(x)?, self.key.linear(x)?, self.value.linear(x)?];
        let mixed = oxidnn::attention(heads(&query)?, heads(&key)?, heads(&value)?, false)?;
        // Its heads lie inside its tokens, as the query's do, so joining them moves nothing.
        self.output.linear(&mixed.into_permuted(&[0, 2, 1, 3])?.into_reshaped(x.shape())?)
    }

    fn mlp(&self, x: &Tensor) -> Result<Tensor> {
        self.down.linear(&oxidnn::activate(&self.up.linear(x)?, Activation::Gelu)?)
    }

    fn run(&self, mut x: Tensor) -> Result<Tensor> {
        for ((layer, norm), scale) in [Self::attention, Self::mlp].iter().zip(&self.norms).zip(&self.scales) {
            let update = layer(self, &norm.norm(x.as_view())?)?;
            x = binary(&x, &binary(&update, scale, Binary::Mul)?, Binary::Add)?;
        }
        Ok(x)
    }
}

pub struct Vit {
    patches: Affine,
    class_token: Tensor,
    positions: Tensor,
    blocks: Vec<Block>,
    norm: Affine,
}

impl Vit {
    pub fn load(loader: &Loader) -> Result<Self> {
        let names = (0..).map(|index| format!("encoder.layer.{index}"));
        let names = names.take_while(|name| loader.file.contains(&format!("{name}.norm1.weight")));
        Ok(Self {
            patches: Affine::load(loader, "embeddings.patch_embeddings.projection")?,
            class_token: parameter(loader, "embeddings", "cls_token")?.squeeze(0)?.contiguous()?,
            positions: parameter(loader, "embeddings", "position_embeddings")?.squeeze(0)?.contiguous()?,
            blocks: names.map(|name| Block::load(loader, &name)).collect::<Result<_>>()?,
            norm: Affine::load(loader, "layernorm")?,
        })
    }

    fn patch_side(&self) -> usize {
        self.patches.weight.shape()[2]
    }

    /// The side of the images that it has positions for.
    pub fn side(&self) -> usize {
        (self.positions.shape()[0] - 1).isqrt() * self.patch_side()
    }

    /// The class token of one image after the last block, as a row.
    pub fn embed(&self, image: &Tensor) -> Result<Tensor> {
        let grid = oxidnn::conv(image, &self.patches.weight, &ConvOptions::new().stride(self.patch_side()))?;
        let [width, side] = [grid.shape()[1], grid.shape()[2]];
        let patches = binary(grid.reshape(&[width, side * side])?.transpose(0, 1)?, &self.patches.bias, Binary::Add)?;
        let tokens = binary(&oxidnn::cat([&self.class_token, &patches], 0)?, &self.positions, Binary::Add)?;
        let tokens = self.blocks.iter().try_fold(tokens, |tokens, block| block.run(tokens))?;
        self.norm.norm(tokens.narrow(0, 0..1)?)
    }
}
