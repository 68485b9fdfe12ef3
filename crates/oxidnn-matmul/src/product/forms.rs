//! A product as the engine takes it: as the implicit GEMM of a pointwise layer, whose loader then gathers nothing.
//!
//! | Kind | Pixels | Channels of x | Channels of y | x, w, y |
//! | --- | --- | --- | --- | --- |
//! | Forward | M | K | N | A, B with K fastest, C |
//! | Data | M | K | N | A, B with N fastest, C |
//! | Weights | K | N | M | B, C, A |
//!
//! Each can also take the transposed product. Kernels are fastest where channels are contiguous, which picks one of the six.

use std::sync::Arc;

use oxidnn_core::Result;
use oxidnn_core::plan::{Place, Program, Solution, Step};
use oxidnn_core::tensor::TensorDesc;

use super::contraction::{A, B, C, Contraction, Index, merged};
use crate::conv::{ConvOptions, ConvProblem, Layer, Pass};

/// A layer has room for this many outer indices: its batch, its depth and its height.
const OUTER_AXES: usize = 3;

/// What becomes of the outer indices. The host loops over those that find no room.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Batching {
    /// Those that leave w where it is count pixels.
    Images,
    /// The only one counts groups.
    Groups,
    /// One counts pixels, and two more choose a w. Only GPUs do this.
    Batched,
    Loop,
}

/// A product, which may be the transposed one, and the pass that computes it.
pub struct Form<'a> {
    pub product: &'a Contraction,
    pub pass: Pass,
}

/// The outer indices by what they become.
#[derive(Default)]
pub struct Placement {
    /// The layer's batch, depth and height, or fewer of them, and then its width.
    pixels: Vec<Index>,
    groups: usize,
    pub looped: Vec<Index>,
}

impl Form<'_> {
    /// Which tensors are the layer's x, w and y.
    fn roles(&self) -> [usize; 3] {
        if self.pass == Pass::BackwardWeights { [B, C, A] } else { [A, B, C] }
    }

    /// For each of x, w and y, the index of its rows and that of its columns.
    fn matrices(&self) -> [[&Index; 2]; 3] {
        let Contraction { m, n, k, .. } = self.product;
        match self.pass {
            Pass::Forward => [[m, k], [n, k], [m, n]],
            Pass::BackwardData => [[m, k], [k, n], [m, n]],
            Pass::BackwardWeights => [[k, n], [m, n], [k, m]],
        }
    }

    /// The elements that are not stored as the kernels would like. One that is written counts twice.
    pub fn misfit(&self) -> usize {
        let count = |(tensor, [rows, columns]): (usize, [&Index; 2])| {
            let moving = self.product.outer.iter().filter(|index| index.strides[tensor] != 0);
            let elements = moving.fold(rows.length * columns.length, |count, index| count * index.length);
            let is_contiguous = columns.strides[tensor] == 1 || columns.length == 1;
            usize::from(!is_contiguous) * elements * (1 + usize::from(tensor == C))
        };
        self.roles().into_iter().zip(self.matrices()).map(count).sum()
    }

    /// Returns `None` if this form cannot take the product in this way.
    pub fn place(&self, batching: Batching) -> Option<Placement> {
        let product = self.product;
        let roles @ [_, w, _] = self.roles();
        let [[width, x_channels], [filters, _], [_, y_channels]] = self.matrices();
        let is_weights = self.pass == Pass::BackwardWeights;
        let is_plain = product.post_ops.is_empty() && product.origins[A].dtype.is_common_float();
        if if is_weights { !is_plain } else { product.k.length == 0 } {
            return None;
        }

        let (shared, own): (Vec<_>, Vec<_>) = product.outer.iter().partition(|index| index.strides[w] == 0);
        let mut placement = Placement { pixels: vec![width.clone()], groups: 1, looped: Vec::new() };
        let mut looped = own;
        match (batching, &product.outer[..]) {
            (Batching::Images, _) if !shared.is_empty() => {
                placement.pixels = merged(shared.into_iter().chain([width]));
                let excess = placement.pixels.len().saturating_sub(OUTER_AXES + 1);
                placement.looped.extend(placement.pixels.drain(..excess));
            }
            (Batching::Groups, [batch]) if product.post_ops.is_empty() && batch.strides[C] != 0 => {
                let mut grouped = roles.into_iter().zip([x_channels, filters, y_channels]);
                grouped.all(|(tensor, inner)| batch.continues(inner, tensor)).then_some(())?;
                placement.groups = batch.length;
                looped.clear();
            }
            (Batching::Batched, _) if !is_weights && !looped.is_empty() => {
                let mut shared = shared;
                let take = |from: &mut Vec<&Index>| from.pop().cloned().unwrap_or(Index { length: 1, ..width.clone() });
                let [height, depth] = [take(&mut looped), take(&mut looped)];
                placement.pixels = vec![take(&mut shared), depth, height, width.clone()];
                looped.extend(shared);
            }
            (Batching::Loop, _) => looped.extend(shared),
            _ => return None,
        }
        placement.looped.extend(looped.into_iter().cloned());

        // Only a weight gradient's pixels are summed over.
        let unsummed = placement.looped.iter().chain(if is_weights { &[][..] } else { &placement.pixels });
        unsummed.into_iter().all(|index| index.length == 1 || index.strides[C] != 0).then_some(placement)
    }

    /// A tensor with these lengths and strides, wherever the host's loops may start it.
    fn view(&self, placement: &Placement, tensor: usize, axes: &[(usize, usize)]) -> Result<TensorDesc> {
        let origin = self.product.origins[tensor];
        let steps = placement.looped.iter().map(|index| index.strides[tensor] * origin.dtype.size());
        let (shape, strides): (Vec<_>, Vec<_>) = axes.iter().copied().unzip();
        Ok(TensorDesc::strided(origin.dtype, &shape, &strides)?.aligned_to(steps.fold(origin.alignment, |a, b| a | b)))
    }

    /// The axes of an image with these channels. An empty sum has an empty batch.
    fn image_axes(placement: &Placement, tensor: usize, channels: &Index) -> Vec<(usize, usize)> {
        let mut axes =
            Vec::from_iter(placement.pixels.iter().map(|index| (index.length.max(1), index.strides[tensor])));
        if let [(length, stride)] = axes[..] {
            axes.insert(0, (1, length * stride));
        }
        if placement.pixels.iter().any(|index| index.length == 0) {
            axes[0].0 = 0;
        }
        axes.insert(1, (placement.groups * channels.length, channels.strides[tensor]));
        axes
    }

    pub fn problem(&self, placement: &Placement) -> Result<ConvProblem> {
        let [x, w, y] = self.roles();
        let [[_, x_channels], [rows, columns], [_, y_channels]] = self.matrices();
        let image = self.view(placement, x, &Self::image_axes(placement, x, x_channels))?;
        let features = self.view(placement, y, &Self::image_axes(placement, y, y_channels))?;
        let mut filter = vec![(placement.groups * rows.length, rows.strides[w]), (columns.length, columns.strides[w])];
        filter.resize(image.rank(), (1, rows.strides[w]));

        let mut tensors = C + 1..;
        let post_ops = self.product.post_ops.map_tensors(|_, _, _| {
            let tensor = tensors.next().unwrap_or_default();
            let broadcast = |(length, stride)| (if stride == 0 { 1 } else { length }, stride);
            let axes = Vec::from_iter(Self::image_axes(placement, tensor, y_channels).into_iter().map(broadcast));
            self.view(placement, tensor, &axes)
        })?;

        // A data gradient takes no int8, but the forward pass of a transposed layer is the same GEMM.
        let options = ConvOptions::new().groups(placement.groups).transposed(self.pass == Pass::BackwardData);
        let options = options.allow_tf32(self.product.allow_tf32);
        let layer = Layer::new(&image, &self.view(placement, w, &filter)?, &options)?.with_output(&features)?;
        ConvProblem::new(layer, self.layer_pass(), post_ops, self.packs_w(placement))
    }

    fn layer_pass(&self) -> Pass {
        if self.pass == Pass::BackwardWeights { self.pass } else { Pass::Forward }
    }

    fn packs_w(&self, placement: &Placement) -> bool {
        self.product.packs_b && self.pass != Pass::BackwardWeights && placement.looped.is_empty()
    }

    /// The strides of w along the depth and the height of a batched placement.
    pub fn batch_strides(placement: &Placement) -> [usize; 2] {
        [1, 2].map(|axis| &placement.pixels[axis]).map(|index| if index.length > 1 { index.strides[B] } else { 0 })
    }

    /// Runs a solution of [`problem`](Self::problem) on the product's operands. The scalars have the same names.
    pub fn program(&self, placement: &Placement, config: String, solution: Arc<dyn Solution>) -> Program {
        let own = self.layer_pass().names().into_iter().zip(self.roles());
        let ports = Vec::from_iter(own.chain(self.product.post_ops.tensors().map(|(name, _)| name).zip(C + 1..)));
        let origins = &self.product.origins;

        // The innermost step finds each tensor at its origin, and each loop around it moves those on.
        let mut program = Program::new(config);
        let mut step = Step::new(solution.clone());
        for index in placement.looped.iter().rev() {
            for &(name, tensor) in &ports {
                step = step.strided_tensor(
                    name,
                    Place::operand(name),
                    index.strides[tensor] * origins[tensor].dtype.size(),
                );
            }
            let mut inner = Program::default();
            inner.push(step.repeat(index.length));
            step = Step::new(Arc::new(inner));
        }
        program.push(ports.iter().fold(step, |step, &(name, tensor)| step.tensor(name, origins[tensor].place())));
        if self.packs_w(placement) { program.packed_by(solution) } else { program }
    }
}
