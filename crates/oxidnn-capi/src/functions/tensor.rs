//! Tensor descriptors.

use oxidnn::Layout;

use super::prelude::*;

/// `None` until it is set.
pub struct TensorDescriptor(pub Option<TensorDesc>);

objects! { TensorDescriptor: "miopenTensorDescriptor" }

impl TensorDescriptor {
    pub fn set(&mut self, desc: oxidnn::Result<TensorDesc>) -> Result {
        self.0 = Some(desc?);
        Ok(())
    }

    fn describe(&mut self, data_type: DataType, lengths: &[usize], strides: Option<Vec<usize>>) -> Result {
        require(!lengths.is_empty(), "a tensor's rank", "at least 1", 0)?;
        let dtype = data_type.dtype()?;
        self.set(strides.map_or_else(|| TensorDesc::new(dtype, lengths), |it| TensorDesc::strided(dtype, lengths, &it)))
    }
}

/// A descriptor that has been set. The body gets its `TensorDesc`.
pub struct Tensor;
/// One that may also be null or not set.
pub struct MaybeTensor;

impl Param for MaybeTensor {
    type Raw = Ptr<TensorDescriptor>;
    type Value = Option<TensorDesc>;

    #[cfg(test)]
    fn c_type() -> String {
        Self::Raw::c_type()
    }

    unsafe fn from_c(raw: Self::Raw, name: &'static str) -> Result<Self::Value> {
        // SAFETY: the caller's promise.
        Ok(unsafe { Option::<&TensorDescriptor>::from_c(raw, name) }?.and_then(|descriptor| descriptor.0))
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
        unsafe { <&TensorDescriptor>::from_c(raw, name) }?.0.ok_or_else(|| bad(name, "set", "a new descriptor"))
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

    /// Describes a packed tensor. The lengths are in N, C, (D,) H, W order whatever the layout.
    fn miopenSetNdTensorDescriptorWithLayout(
        desc: &mut TensorDescriptor, data_type: DataType, layout: TensorLayout, lengths: Array<Count>, rank: Count,
    ) {
        let (order, layout_rank) = match layout {
            TensorLayout::NCHW => (Layout::ChannelsFirst, 4),
            TensorLayout::NHWC => (Layout::ChannelsLast, 4),
            TensorLayout::NCDHW => (Layout::ChannelsFirst, 5),
            TensorLayout::NDHWC => (Layout::ChannelsLast, 5),
            _ => return Err(not_implemented(format_args!("the layout {layout:?}"))),
        };
        require(rank == layout_rank, format_args!("the rank of an {layout:?} tensor"), layout_rank, rank)?;
        desc.set(TensorDesc::packed(data_type.dtype()?, &lengths.read(rank)?, order))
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
        desc: Tensor, data_type: Out<DataType>, n: Out<i32>, c: Out<i32>, h: Out<i32>, w: Out<i32>,
        n_stride: Out<i32>, c_stride: Out<i32>, h_stride: Out<i32>, w_stride: Out<i32>,
    ) {
        require(desc.rank() == 4, "the tensor's rank", 4, desc.rank())?;
        set_ints([n, c, h, w, n_stride, c_stride, h_stride, w_stride], &[desc.shape(), desc.strides()].concat())?;
        data_type.set(DataType::of(&desc))
    }

    /// The rank, which is 0 until the descriptor is set.
    fn miopenGetTensorDescriptorSize(desc: &TensorDescriptor, rank: Out<i32>) {
        rank.set(int(desc.0.map_or(0, |desc| desc.rank()))?)
    }

    /// The type, the lengths and the strides. Any pointer may be null.
    fn miopenGetTensorDescriptor(
        desc: Tensor, data_type: Option<Out<DataType>>, lengths: Option<Out<i32>>, strides: Option<Out<i32>>,
    ) {
        let sizes = (ints(desc.shape())?, ints(desc.strides())?);
        lengths.set_all(sizes.0)?;
        strides.set_all(sizes.1)?;
        data_type.set(DataType::of(&desc))
    }

    /// The bytes from the start of the first element to the end of the last.
    fn miopenGetTensorNumBytes(desc: Tensor, bytes: Out<usize>) {
        bytes.set(desc.span_bytes())
    }
}
