//! Tensor descriptors.

use oxidnn::{Cast, Format, Layout, VectorLayout};

use super::prelude::*;

/// A tensor as a run takes it, which for a vector layout is `[N, C/v, H, W, v]`, and its format.
#[derive(Clone, Copy)]
pub struct Formatted {
    pub desc: TensorDesc,
    pub format: Format,
}

impl Formatted {
    /// For an op other than convolution, on which a cast type has no effect.
    pub fn without_cast(self, name: &str) -> Result<TensorDesc> {
        match self.format.layout {
            Some(layout) => Err(not_implemented(format_args!("{name} in {layout} outside a plain convolution"))),
            None => Ok(self.desc),
        }
    }

    /// For a convolution that is fused with other ops.
    pub fn plain(self, name: &str) -> Result<TensorDesc> {
        match self.format.cast {
            Some(cast) => Err(not_implemented(format_args!("a cast of {name} to {cast} in a fusion"))),
            None => self.without_cast(name),
        }
    }

    /// The tensor with all its channels on one axis.
    pub fn logical(self, name: &str) -> Result<TensorDesc> {
        Ok(self.format.logical(name, &self.desc)?)
    }

    /// The lengths and the strides as MIOpen reports them: a vector layout's count vectors, in the order of its name.
    fn reported(self) -> [Vec<usize>; 2] {
        let in_order = |sizes: &[usize]| match self.format.layout {
            Some(layout) => layout.order().map(|axis| sizes[axis]).into(),
            None => sizes.to_vec(),
        };
        [in_order(self.desc.shape()), in_order(self.desc.strides())]
    }
}

/// `None` until it is set.
pub struct TensorDescriptor(Option<Formatted>);

objects! { TensorDescriptor: "miopenTensorDescriptor" }

impl TensorDescriptor {
    /// This clears the cast type too.
    pub fn set(&mut self, desc: oxidnn::Result<TensorDesc>) -> Result {
        self.0 = Some(Formatted { desc: desc?, format: Format::default() });
        Ok(())
    }

    pub fn get(&self) -> Option<Formatted> {
        self.0
    }

    fn describe(&mut self, data_type: DataType, lengths: &[usize], strides: Option<Vec<usize>>) -> Result {
        require(!lengths.is_empty(), "a tensor's rank", "at least 1", 0)?;
        let dtype = data_type.dtype()?;
        self.set(strides.map_or_else(|| TensorDesc::new(dtype, lengths), |it| TensorDesc::strided(dtype, lengths, &it)))
    }
}

/// A descriptor that has been set, in a plain layout. The body gets its `TensorDesc`.
pub struct Tensor;
/// One that may also be null or not set.
pub struct MaybeTensor;
/// One that has been set, in any format. The body gets it as [`Formatted`].
pub struct AnyTensor;

impl Param for MaybeTensor {
    type Raw = Ptr<TensorDescriptor>;
    type Value = Option<TensorDesc>;

    #[cfg(test)]
    fn c_type() -> String {
        Self::Raw::c_type()
    }

    unsafe fn from_c(raw: Self::Raw, name: &'static str) -> Result<Self::Value> {
        // SAFETY: the caller's promise.
        let descriptor = unsafe { Option::<&TensorDescriptor>::from_c(raw, name) }?;
        descriptor.and_then(TensorDescriptor::get).map(|tensor| tensor.without_cast(name)).transpose()
    }
}

impl Param for AnyTensor {
    type Raw = Ptr<TensorDescriptor>;
    type Value = Formatted;

    #[cfg(test)]
    fn c_type() -> String {
        Self::Raw::c_type()
    }

    unsafe fn from_c(raw: Self::Raw, name: &'static str) -> Result<Formatted> {
        // SAFETY: the caller's promise.
        unsafe { <&TensorDescriptor>::from_c(raw, name) }?.0.ok_or_else(|| bad(name, "set", "a new descriptor"))
    }
}

impl Param for Tensor {
    type Raw = Ptr<TensorDescriptor>;
    type Value = TensorDesc;

    #[cfg(test)]
    fn c_type() -> String {
        Self::Raw::c_type()
    }

    unsafe fn from_c(raw: Self::Raw, name: &'static str) -> Result<TensorDesc> {
        // SAFETY: the caller's promise.
        unsafe { AnyTensor::from_c(raw, name) }?.without_cast(name)
    }
}

/// Refuses a rank before that many lengths are read.
fn checked_rank(rank: usize) -> Result<usize> {
    require(rank <= 8, "a tensor's rank", "at most 8", rank).map(|()| rank)
}

exported! {
    /// Makes a descriptor, which must be set before it is used.
    fn miopenCreateTensorDescriptor(desc: Out<Ptr<TensorDescriptor>>) {
        desc.create(TensorDescriptor(None))
    }

    /// Frees it.
    fn miopenDestroyTensorDescriptor(desc: Option<Owned<TensorDescriptor>>) {
        Ok(())
    }

    /// Describes a packed NCHW tensor.
    fn miopenSet4dTensorDescriptor(
        desc: &mut TensorDescriptor, data_type: DataType, n: Count, c: Count, h: Count, w: Count,
    ) {
        desc.describe(data_type, &[n, c, h, w], None)
    }

    /// Describes a tensor of rank 4. Strides count elements.
    fn miopenSet4dTensorDescriptorEx(
        desc: &mut TensorDescriptor, data_type: DataType, n: Count, c: Count, h: Count, w: Count,
        n_stride: Count, c_stride: Count, h_stride: Count, w_stride: Count,
    ) {
        desc.describe(data_type, &[n, c, h, w], Some(vec![n_stride, c_stride, h_stride, w_stride]))
    }

    /// Describes a packed tensor. The lengths are in N, C, (D,) H, W order whatever the layout. Only convolutions take the
    /// vector layouts.
    fn miopenSetNdTensorDescriptorWithLayout(
        desc: &mut TensorDescriptor, data_type: DataType, layout: TensorLayout, lengths: Array<Count>, rank: Count,
    ) {
        let layout_rank = if matches!(layout, TensorLayout::NCDHW | TensorLayout::NDHWC) { 5 } else { 4 };
        require(rank == layout_rank, format_args!("the rank of an {layout:?} tensor"), layout_rank, rank)?;
        let dtype = data_type.dtype()?;
        let lengths = lengths.read(rank)?;
        let vectors = match layout {
            TensorLayout::NCHW | TensorLayout::NCDHW => return desc.set(TensorDesc::new(dtype, &lengths)),
            TensorLayout::NHWC | TensorLayout::NDHWC => {
                return desc.set(TensorDesc::packed(dtype, &lengths, Layout::ChannelsLast));
            }
            TensorLayout::CHWN => return desc.set(TensorDesc::ordered(dtype, &lengths, &[1, 2, 3, 0])),
            TensorLayout::NCHWc4 => VectorLayout::Nchw4,
            TensorLayout::NCHWc8 => VectorLayout::Nchw8,
            TensorLayout::CHWNc4 => VectorLayout::Chwn4,
            TensorLayout::CHWNc8 => VectorLayout::Chwn8,
        };
        let format = Format { layout: Some(vectors), cast: None };
        desc.0 = Some(Formatted { desc: format.stored("a tensor", &TensorDesc::new(dtype, &lengths)?)?, format });
        Ok(())
    }

    /// Makes a convolution round the tensor's values to this type before it multiplies them: to the nearest, whatever the
    /// rounding mode is. It has no effect on an output, or in other ops. Describing the tensor again clears it.
    fn miopenSetTensorCastType(desc: &mut TensorDescriptor, cast_type: DataType) {
        let tensor = desc.0.as_mut().ok_or_else(|| bad("desc", "set", "a new descriptor"))?;
        tensor.format.cast = match cast_type {
            _ if cast_type == DataType::of(&tensor.desc) => None,
            DataType::Float => None,
            DataType::Half => Some(Cast::F16),
            DataType::BFloat16 => Some(Cast::BF16),
            DataType::Float8 => Some(Cast::Fp8),
            DataType::BFloat8 => Some(Cast::Bf8),
            _ => return Err(bad("cast_type", "a float of at most 32 bits", format_args!("{cast_type:?}"))),
        };
        Ok(())
    }

    /// Describes a tensor of rank 1 to 8. Null strides mean packed and row-major.
    fn miopenSetTensorDescriptor(
        desc: &mut TensorDescriptor, data_type: DataType, rank: Count, lengths: Array<Count>,
        strides: Option<Array<Count>>,
    ) {
        desc.describe(data_type, &lengths.read(checked_rank(rank)?)?, strides.map(|it| it.read(rank)).transpose()?)
    }

    /// Likewise, with 64-bit sizes.
    fn miopenSetTensorDescriptorV2(
        desc: &mut TensorDescriptor, data_type: DataType, rank: Count, lengths: Array<usize>,
        strides: Option<Array<usize>>,
    ) {
        desc.describe(data_type, &lengths.read(checked_rank(rank)?)?, strides.map(|it| it.read(rank)).transpose()?)
    }

    /// The type, the lengths and the strides of a tensor of rank 4.
    fn miopenGet4dTensorDescriptor(
        desc: AnyTensor, data_type: Out<DataType>, n: Out<i32>, c: Out<i32>, h: Out<i32>, w: Out<i32>,
        n_stride: Out<i32>, c_stride: Out<i32>, h_stride: Out<i32>, w_stride: Out<i32>,
    ) {
        let [lengths, strides] = desc.reported();
        require(lengths.len() == 4, "the tensor's rank", 4, lengths.len())?;
        set_ints([n, c, h, w, n_stride, c_stride, h_stride, w_stride], &[lengths, strides].concat())?;
        data_type.set(DataType::of(&desc.desc))
    }

    /// The rank, which is 0 until the descriptor is set.
    fn miopenGetTensorDescriptorSize(desc: &TensorDescriptor, rank: Out<i32>) {
        rank.set(int(desc.0.map_or(0, |tensor| tensor.reported()[0].len()))?)
    }

    /// The type, the lengths and the strides. Any pointer may be null. A vector layout has the channels over the vector's
    /// length, and CHWNc has its axes in that order.
    fn miopenGetTensorDescriptor(
        desc: AnyTensor, data_type: Option<Out<DataType>>, lengths: Option<Out<i32>>, strides: Option<Out<i32>>,
    ) {
        let reported = desc.reported();
        let sizes = (ints(&reported[0])?, ints(&reported[1])?);
        lengths.set_all(sizes.0)?;
        strides.set_all(sizes.1)?;
        data_type.set(DataType::of(&desc.desc))
    }

    /// The bytes from the start of the first element to the end of the last.
    fn miopenGetTensorNumBytes(desc: AnyTensor, bytes: Out<usize>) {
        bytes.set(desc.desc.span_bytes())
    }
}
