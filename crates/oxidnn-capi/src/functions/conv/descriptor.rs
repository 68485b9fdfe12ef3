//! Convolution descriptors.

use std::sync::LazyLock;

use oxidnn::{Conv, ConvOptions};
use serde::{Deserialize, Serialize};

use crate::functions::prelude::*;

static DEFAULT_FIND_MODE: LazyLock<ConvolutionFindMode> =
    LazyLock::new(|| match &*std::env::var("MIOPEN_FIND_MODE").unwrap_or_default().to_uppercase() {
        "1" | "NORMAL" => ConvolutionFindMode::Normal,
        "2" | "FAST" => ConvolutionFindMode::Fast,
        "3" | "HYBRID" => ConvolutionFindMode::Hybrid,
        _ => ConvolutionFindMode::DynamicHybrid,
    });

#[derive(Clone, Copy, Hash, Serialize, Deserialize)]
pub struct ConvolutionDescriptor {
    /// The spatial axes, for which the arrays hold values.
    axes: usize,
    padding: [usize; 3],
    stride: [usize; 3],
    dilation: [usize; 3],
    output_padding: [usize; 3],
    groups: usize,
    transposed: bool,
    /// By [`ConvolutionAttrib`].
    attributes: [i32; 4],
    pub(super) find_mode: ConvolutionFindMode,
    /// Saved only if it is set, and the first release passes over it, so the format's version stays.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(super) allow_winograd: bool,
}

objects! { ConvolutionDescriptor: "miopenConvolutionDescriptor" }

fn per_axis(values: &[usize]) -> [usize; 3] {
    std::array::from_fn(|axis| values.get(axis).copied().unwrap_or(0))
}

fn checked_axes(axes: usize) -> Result<usize> {
    require((1..=3).contains(&axes), "the number of spatial axes", "from 1 to 3", axes).map(|()| axes)
}

impl ConvolutionDescriptor {
    fn new(mode: ConvolutionMode, [padding, stride, dilation]: [&[usize]; 3]) -> Result<Self> {
        let positive = !stride.contains(&0) && !dilation.contains(&0);
        require(positive, "the stride and the dilation", "at least 1", format_args!("{stride:?} and {dilation:?}"))?;
        Ok(Self {
            axes: padding.len(),
            padding: per_axis(padding),
            stride: per_axis(stride),
            dilation: per_axis(dilation),
            output_padding: [0; 3],
            groups: 1,
            transposed: mode == ConvolutionMode::Transpose,
            attributes: [-1, 0, F8RoundingMode::Stochastic as i32, MathType::Pedantic as i32],
            find_mode: *DEFAULT_FIND_MODE,
            allow_winograd: false,
        })
    }

    /// The options for an input like `x`.
    pub fn options(&self, x: &TensorDesc) -> Result<ConvOptions> {
        let axes = checked_axes(self.axes)?;
        require(x.rank() == axes + 2, "the rank of x", axes + 2, x.rank())?;
        let options = ConvOptions::new().padding(&self.padding[..axes]).stride(&self.stride[..axes]);
        let options = options.dilation(&self.dilation[..axes]).groups(self.groups).transposed(self.transposed);
        let options = if self.transposed { options.output_padding(&self.output_padding[..axes]) } else { options };
        let options = options.allow_winograd(self.allow_winograd);
        Ok(options.allow_tf32(self.attributes[ConvolutionAttrib::MATH_TYPE as usize] == MathType::Default as i32))
    }

    fn mode(&self) -> ConvolutionMode {
        if self.transposed { ConvolutionMode::Transpose } else { ConvolutionMode::Convolution }
    }

    /// As in MIOpen, a filter in a vector layout makes the channels count vectors.
    fn output_shape(&self, x: Formatted, w: Formatted) -> Result<Vec<usize>> {
        let x = x.logical("x")?;
        let mut shape = Conv::new(&x, &w.logical("w")?, &self.options(&x)?)?.output_desc().shape().to_vec();
        shape[1] /= w.format.layout.map_or(1, |layout| layout.length());
        Ok(shape)
    }

    fn set_output_padding(&mut self, values: &[usize]) -> Result {
        require(values.len() == self.axes, "the number of spatial axes", self.axes, values.len())?;
        self.output_padding = per_axis(values);
        Ok(())
    }
}

exported! {
    /// Makes a descriptor of a 2-D convolution with a stride of 1 and no padding.
    fn miopenCreateConvolutionDescriptor(desc: Out<Ptr<ConvolutionDescriptor>>) {
        desc.create(ConvolutionDescriptor::new(ConvolutionMode::Convolution, [&[0; 2], &[1; 2], &[1; 2]])?)
    }

    /// Frees it.
    fn miopenDestroyConvolutionDescriptor(desc: Option<Owned<ConvolutionDescriptor>>) {
        Ok(())
    }

    /// Sets a 2-D convolution, and resets the groups, the output padding, the attributes and the find mode.
    fn miopenInitConvolutionDescriptor(
        desc: &mut ConvolutionDescriptor, mode: ConvolutionMode, pad_h: Count, pad_w: Count, stride_h: Count,
        stride_w: Count, dilation_h: Count, dilation_w: Count,
    ) {
        *desc = ConvolutionDescriptor::new(mode, [&[pad_h, pad_w], &[stride_h, stride_w], &[dilation_h, dilation_w]])?;
        Ok(())
    }

    /// Likewise over one to three spatial axes.
    fn miopenInitConvolutionNdDescriptor(
        desc: &mut ConvolutionDescriptor, axes: Count, padding: Array<Count>, stride: Array<Count>,
        dilation: Array<Count>, mode: ConvolutionMode,
    ) {
        checked_axes(axes)?;
        *desc = ConvolutionDescriptor::new(mode, [&padding.read(axes)?, &stride.read(axes)?, &dilation.read(axes)?])?;
        Ok(())
    }

    /// The number of spatial axes.
    fn miopenGetConvolutionSpatialDim(desc: &ConvolutionDescriptor, axes: Out<i32>) {
        axes.set(int(desc.axes)?)
    }

    /// What was set, for two axes.
    fn miopenGetConvolutionDescriptor(
        desc: &ConvolutionDescriptor, mode: Out<ConvolutionMode>, pad_h: Out<i32>, pad_w: Out<i32>, stride_h: Out<i32>,
        stride_w: Out<i32>, dilation_h: Out<i32>, dilation_w: Out<i32>,
    ) {
        require(desc.axes == 2, "the number of spatial axes", 2, desc.axes)?;
        let sizes = [&desc.padding[..2], &desc.stride[..2], &desc.dilation[..2]].concat();
        set_ints([pad_h, pad_w, stride_h, stride_w, dilation_h, dilation_w], &sizes)?;
        mode.set(desc.mode())
    }

    /// What was set, for up to so many axes. Any pointer may be null.
    fn miopenGetConvolutionNdDescriptor(
        desc: &ConvolutionDescriptor, most_axes: Count, axes: Option<Out<i32>>, padding: Option<Out<i32>>,
        stride: Option<Out<i32>>, dilation: Option<Out<i32>>, mode: Option<Out<ConvolutionMode>>,
    ) {
        for (out, sizes) in [(padding, desc.padding), (stride, desc.stride), (dilation, desc.dilation)] {
            out.set_all(ints(&sizes[..desc.axes.min(most_axes)])?)?;
        }
        axes.set(int(desc.axes)?)?;
        mode.set(desc.mode())
    }

    /// Splits the channels into groups.
    fn miopenSetConvolutionGroupCount(desc: &mut ConvolutionDescriptor, groups: Count) {
        require(groups > 0, "groups", "at least 1", groups).map(|()| desc.groups = groups)
    }

    /// Their number.
    fn miopenGetConvolutionGroupCount(desc: &ConvolutionDescriptor, groups: Out<i32>) {
        groups.set(int(desc.groups)?)
    }

    /// Lengthens a transposed 2-D convolution's output at the far end.
    fn miopenSetTransposeConvOutputPadding(desc: &mut ConvolutionDescriptor, extra_h: Count, extra_w: Count) {
        desc.set_output_padding(&[extra_h, extra_w])
    }

    /// Likewise for any number of axes.
    fn miopenSetTransposeConvNdOutputPadding(desc: &mut ConvolutionDescriptor, axes: Count, extra: Array<Count>) {
        desc.set_output_padding(&extra.read(checked_axes(axes)?)?)
    }

    /// The lengths of y, for two spatial axes. With a filter in a vector layout, c counts vectors.
    fn miopenGetConvolutionForwardOutputDim(
        desc: &ConvolutionDescriptor, x_desc: AnyTensor, w_desc: AnyTensor, n: Out<i32>, c: Out<i32>, h: Out<i32>,
        w: Out<i32>,
    ) {
        set_ints([n, c, h, w], &desc.output_shape(x_desc, w_desc)?)
    }

    /// The rank and the lengths of y.
    fn miopenGetConvolutionNdForwardOutputDim(
        desc: &ConvolutionDescriptor, x_desc: AnyTensor, w_desc: AnyTensor, rank: Out<i32>, lengths: Out<i32>,
    ) {
        let shape = desc.output_shape(x_desc, w_desc)?;
        lengths.set_all(ints(&shape)?)?;
        rank.set(int(shape.len())?)
    }

    /// Only the math type has an effect: every solver is deterministic.
    fn miopenSetConvolutionAttribute(desc: &mut ConvolutionDescriptor, attribute: ConvolutionAttrib, value: i32) {
        let least = if attribute == ConvolutionAttrib::FP16_ALT_IMPL { -1 } else { 0 };
        require((least..=1).contains(&value), format_args!("{attribute:?}"), format_args!("from {least} to 1"), value)?;
        desc.attributes[attribute as usize] = value;
        Ok(())
    }

    /// What was set.
    fn miopenGetConvolutionAttribute(desc: &ConvolutionDescriptor, attribute: ConvolutionAttrib, value: Out<i32>) {
        value.set(desc.attributes[attribute as usize])
    }

    /// Lets the library choose Winograd's method on a CPU. It is faster for 3x3 filters, but zeros do not come out exact
    /// and a NaN spreads to the outputs around it. Initialising the descriptor turns it off.
    fn oxidnnSetConvolutionAllowWinograd(desc: &mut ConvolutionDescriptor, allow: bool) {
        desc.allow_winograd = allow;
        Ok(())
    }

    /// In the normal and the hybrid mode Find times the solutions. In the others it does so only on request.
    fn miopenSetConvolutionFindMode(desc: &mut ConvolutionDescriptor, mode: ConvolutionFindMode) {
        desc.find_mode = mode;
        Ok(())
    }

    /// That mode, which starts as MIOPEN_FIND_MODE says.
    fn miopenGetConvolutionFindMode(desc: &ConvolutionDescriptor, mode: Out<ConvolutionFindMode>) {
        mode.set(desc.find_mode)
    }

    /// miopenSetConvolutionFindMode, under the name that MIGraphX calls.
    fn miopenHiddenSetConvolutionFindMode(desc: &mut ConvolutionDescriptor, mode: i32) {
        desc.find_mode = ConvolutionFindMode::try_from(mode as u32).map_err(|_| bad("mode", "a find mode", mode))?;
        Ok(())
    }

    /// Likewise for miopenGetConvolutionFindMode.
    fn miopenHiddenGetConvolutionFindMode(desc: &ConvolutionDescriptor, mode: Out<i32>) {
        mode.set(desc.find_mode as i32)
    }
}
